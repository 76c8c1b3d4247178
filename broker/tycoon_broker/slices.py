"""Long work on the event loop, cut up so that requests get through."""

import asyncio
import time
from collections.abc import Iterator

_SLICE_S = 0.0003
"""The longest stretch without a break, give or take a step."""
_REST = 9
"""Work that repeats rests at least this many times as long as it has run."""


async def in_slices(steps: Iterator[None]) -> float:
    """Returns the seconds that it ran."""
    resumed, ran_s = time.monotonic(), 0.0
    for _ in steps:
        if (slice_s := time.monotonic() - resumed) > _SLICE_S:
            await asyncio.sleep(0.001)  # Not 0: a request takes several turns of the loop.
            resumed, ran_s = time.monotonic(), ran_s + slice_s
    return ran_s + time.monotonic() - resumed


async def sparingly(steps: Iterator[None], period_s: float = 0) -> None:
    """Take the steps, and rest until the period is over. A round that is costly makes the period longer."""
    began = time.monotonic()
    period_s = max(period_s, await in_slices(steps) * (1 + _REST))
    await asyncio.sleep(period_s - (time.monotonic() - began))
