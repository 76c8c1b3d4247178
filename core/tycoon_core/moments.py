"""Deadlines as people type them. The result lies after `now`, and a time of day is never guessed.

Durations count elapsed seconds; clock times follow the local calendar, so they hold when clocks change.
"""

import re
from datetime import date, datetime, time, timedelta

from tycoon_core.errors import InvalidInput
from tycoon_core.faults import check_length
from tycoon_core.units import parse_duration

MAX_MOMENT_CHARS = 100
MAX_YEARS_AHEAD = 10

_EXAMPLE = "Write it like 90m, 17:00, 5pm, 'tomorrow 9:00', 'friday 17:00' or 2027-03-01T17:00."
_WEEKDAYS = {
    name: number
    for number, day in enumerate(
        ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
    )
    for name in (day[:length] for length in range(3, len(day) + 1))
}
_DAY = rf"(?:\d{{4}}-\d\d-\d\d|today|tomorrow|{'|'.join(_WEEKDAYS)})"
_CLOCK = r"(?:\d\d?(?::\d\d){0,2} ?[ap]m|\d\d?(?::\d\d){1,2}|noon)"
_ISO = r"\d{4}-?\d\d-?\d\d(?:t| (?=\d\d:))\d\d[\d:.,]* ?(?:z|utc|[+-][\d:]+)?"


def parse_moment(text: str, now: float) -> float:
    """Unix seconds for `90m`, `in 2h`, `5pm`, `tomorrow 9:00`, `friday 17:00` or `2027-03-01T17:00Z`."""
    check_length("deadline", text, MAX_MOMENT_CHARS, _EXAMPLE, code="bad_moment")
    try:
        readings = _readings(text, now)
    except (ValueError, OverflowError) as error:
        raise _refusal(text, f"is not a real date and time: {error}") from None
    if not readings:
        raise _refusal(text, "falls in the time that is skipped when clocks go forward", "Choose another.")
    moment = min((reading for reading in readings if reading > now), default=None)
    if moment is None:
        raise _refusal(text, "has already passed", "Give a time in the future.")
    if moment > now + MAX_YEARS_AHEAD * 366 * 86400:
        raise _refusal(text, f"is more than {MAX_YEARS_AHEAD} years away", "Check its year or its unit.")
    return moment


def _refusal(text: str, problem: str, hint: str = _EXAMPLE) -> InvalidInput:
    return InvalidInput(f"The deadline {text!r} {problem}.", hint, code="bad_moment")


def _readings(text: str, now: float) -> list[float]:
    """The moments that the text can stand for, of which the next is meant."""
    words = " ".join(text.lower().split())
    if re.fullmatch(r"(?:in |\+)?[\d.]+", words):
        raise _refusal(text, "has no unit", "Write a duration like 90m or 2h, or a time like 17:00 or 5pm.")
    if re.fullmatch(r"\d+:\d\d:\d\d", words):
        raise _refusal(text, "could be a duration or a time of day", f"Write 'in {words}' or 'at {words}'.")
    if re.fullmatch(_DAY, words):
        raise _refusal(text, "has no time of day", f"Add one, like '{words} 17:00'.")
    if re.fullmatch(_ISO, words):
        moment = datetime.fromisoformat(re.sub(r" (?=[z+-])", "", words.replace("utc", "z")).upper())
        return [moment.timestamp()] if moment.tzinfo else _local(moment)
    if match := (
        re.fullmatch(rf"(?:(?P<day>{_DAY}),? )?(?:at )?(?P<clock>{_CLOCK})", words)
        or re.fullmatch(rf"(?P<clock>{_CLOCK}),? (?:on )?(?P<day>{_DAY})", words)
    ):
        clock = _clock(match["clock"])
        for day in _days(match["day"], date.fromtimestamp(now)):
            wall = datetime.combine(day, clock)
            readings = _local(wall)
            # A skipped time that is still to come is refused, since moving on would make it a day late.
            if max(readings, default=wall.timestamp()) > now:
                break
        return readings
    try:
        return [now + parse_duration(words.removeprefix("in ").removeprefix("+"))]
    except InvalidInput:
        raise _refusal(text, "is not a duration, a time of day or a date with a time") from None


def _clock(text: str) -> time:
    hour, minute, second, *_ = *map(int, re.findall(r"\d+", text.replace("noon", "12"))), 0, 0
    if text.endswith(("am", "pm")):
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, hour must be in 1..12")
        hour = hour % 12 + 12 * text.endswith("pm")
    return time(hour, minute, second)


def _days(name: str | None, today: date) -> list[date]:
    if name is None:
        ahead = [0, 1]
    elif name in _WEEKDAYS:
        soonest = (_WEEKDAYS[name] - today.weekday()) % 7
        ahead = [soonest, soonest + 7]
    elif name in ("today", "tomorrow"):
        ahead = [int(name == "tomorrow")]
    else:
        return [date.fromisoformat(name)]
    return [today + timedelta(days) for days in ahead]


def _local(wall: datetime) -> list[float]:
    """When local clocks show this: twice as they go back, and never as they go forward."""
    first, second = wall.timestamp(), wall.replace(fold=1).timestamp()
    return [first, second] if first <= second else []
