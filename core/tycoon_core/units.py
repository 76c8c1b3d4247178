"""Sizes, durations and numbers as people type and read them. A quantity never gets a guessed unit."""

import re

from tycoon_core.errors import InvalidInput

# Compiled on first use, which most commands never make.
_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZE = rf"({_NUMBER})\s*(?:([kmgt])(?:i?b?)|b)"
_DURATION_PART = rf"({_NUMBER})\s*([a-z]+)\s*"
_CLOCK = r"(?:(\d{1,6})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)"
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SECONDS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_number(text: str, what: str) -> float:
    """Read a number. Whether it is in range is for the message that carries it to say."""
    try:
        return float(text)
    except ValueError:
        raise InvalidInput(
            f"The {what} must be a number, not {text!r}.",
            "Write it like 1500 or 0.25, with no comma or unit.",
        ) from None


def parse_size(text: str) -> int:
    """Bytes in `24G`, `24GB`, `24 GiB` or `24g`. All mean 24 * 1024**3, as memory is sold."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match:
        raise InvalidInput(f"{text!r} is not a size with a unit.", "Write it like 512M or 24G.")
    return round(float(match[1]) * (1 << 10 * "bkmgt".index(match[2] or "b")))


def parse_duration(text: str) -> float:
    """Seconds in `90m`, `1h30m`, `2 days`, `01:30:00` or `2-00:00:00`."""
    cleaned = text.strip().lower()
    if clock := re.fullmatch(_CLOCK, cleaned):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    parts = re.findall(_DURATION_PART, cleaned)
    if not parts or re.sub(_DURATION_PART, "", cleaned) or any(unit not in _SECONDS for _, unit in parts):
        raise InvalidInput(f"{text!r} is not a duration with a unit.", "Write it like 60s, 90m, 1h30m or 2d.")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def format_size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{size_bytes / 1024**power:.4g} {_SIZE_UNITS[power]}"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    left, parts = round(seconds), []
    for unit in "dhms":
        count, left = divmod(left, _SECONDS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)


def format_cores(cores: float) -> str:
    return f"{cores:g} core{'' if cores == 1 else 's'}"
