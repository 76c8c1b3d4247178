"""What a bank's or a broker's headers tell: the time, and where all the heads are, as SERVICE=URL pairs."""

from collections.abc import Iterable, Mapping

from tycoon_core.tokens import BANK, BROKER

HEADER = "Tycoon-Heads"
SERVICES = (BROKER, BANK)
STANDBY = "standby"
"""The code of a refusal by a process that hears from the leader, and below, by one that no longer does."""
TAKING_OVER = "taking_over"


def spell(heads: Iterable[Mapping[str, str]]) -> str:
    return " ".join(f"{service}={head[service]}" for head in heads for service in SERVICES)


def urls_of(service: str, text: str) -> list[str]:
    pairs = (word.partition("=") for word in text.split())
    return [url for name, _, url in pairs if name == service]


def told_time(headers: Mapping[str, str]) -> float | None:
    """In Unix seconds. A caller whose clock is far off makes tokens that look expired, and needs it."""
    from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

    try:
        return parsedate_to_datetime(headers["Date"]).timestamp()
    except (KeyError, ValueError, OverflowError):
        return None
