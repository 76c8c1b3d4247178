"""How old something is, for deciding when it may be deleted.

Age is counted in a service's running time, which comes from the monotonic clock and is carried over restarts.
It never runs faster than real time, so no setting of the wall clock makes anything old. Time spent down or
suspended is not counted, nor is what passed between the last save and a crash: both only keep things longer.
"""

import math
import time
from collections.abc import Callable

_SWEEP_EVERY_S = (0.1, 60.0)


class RunningTime:
    """Stamp a thing with `now_s()` when its retention begins. Store that now and then, to resume from."""

    def __init__(self, stored_s: float = 0.0, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._offset_s = stored_s - monotonic()

    def now_s(self) -> float:
        return self._monotonic() + self._offset_s

    def cutoff_s(self, keep_s: float) -> float:
        """Whatever has a stamp up to this has been kept long enough. A `keep_s` of 0 means for ever."""
        return self.now_s() - keep_s if keep_s else -math.inf


def sweep_every_s(keep_s: float) -> float:
    """Often enough that little outstays `keep_s` by more than a tenth, and seldom enough to cost nothing."""
    shortest_s, longest_s = _SWEEP_EVERY_S
    return min(max(keep_s / 10, shortest_s), longest_s) if keep_s else longest_s
