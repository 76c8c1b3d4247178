"""Numbers, sizes and times, in the forms in which programs pass them."""

import time
from datetime import datetime, timedelta
from typing import TypeVar

from tycoon_core.errors import InvalidInput
from tycoon_core.moments import parse_moment
from tycoon_core.units import parse_duration, parse_size

N = TypeVar("N")
Duration = float | str | timedelta
Moment = float | str | timedelta | datetime

_UNIX_TIME_S = 1e9
"""A deadline below this counts seconds from now."""
_LEAST_BARE_BYTES = 1 << 20
"""A smaller number was meant in another unit."""


def plain(number: N) -> N:
    """The Python number in a NumPy or PyTorch scalar."""
    return number.item() if hasattr(number, "item") else number


def size_bytes(option: str, size: int | str | None) -> int | None:
    if isinstance(size, str):
        return parse_size(size)
    if isinstance(count := plain(size), int | float) and 0 < count < _LEAST_BARE_BYTES:
        raise InvalidInput(
            f"{option}={count!r} counts bytes, and no program runs in less than 1 MiB.",
            f'Give a unit, as in {option}="4G" or "512M".',
        )
    return count


def moment(when: Moment) -> float:
    """In Unix seconds."""
    if isinstance(when, datetime):
        return when.timestamp()
    if isinstance(when, str):
        return parse_moment(when, time.time())
    return at if (at := seconds(when)) >= _UNIX_TIME_S else time.time() + at


def seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return parse_duration(duration) if isinstance(duration, str) else plain(duration)
