"""Notices when the wall clock leaps ahead, so that skipped time is not taken for time that passed."""

import math

_NOTICEABLE_S = 5


class Leaps:
    """It knows only the latest, and places that just before it was noticed. So call `note` often."""

    def __init__(self) -> None:
        self._ahead_s = math.nan
        self._from = self._to = 0.0

    def note(self, now: float, timer_s: float) -> None:
        """`timer_s` is from a timer that never jumps."""
        leap_s, self._ahead_s = now - timer_s - self._ahead_s, now - timer_s
        if abs(leap_s) > _NOTICEABLE_S:
            self._from, self._to = now - max(0, leap_s), now

    def passed_s(self, start: float, end: float) -> float:
        skipped_s = max(0, min(end, self._to) - max(start, self._from))
        return max(0.0, end - start - skipped_s)
