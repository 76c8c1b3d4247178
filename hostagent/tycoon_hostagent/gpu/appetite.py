"""How much of a card a job would use if it had it alone.

Only time in which the job was free to run counts as evidence, so a paused job keeps the demand that it had.
"""

import math
from dataclasses import dataclass

_FULL = 0.9
"""A card this busy makes kernels wait."""
_MEMORY_S = 1.5
_IDLE_ON_EMPTY_CARD_S = 0.2
_IDLE_ON_BUSY_CARD_S = 2.0
"""Longer, because a sample of a busy card can miss one of its users."""
_LEAST = 0.02


@dataclass
class Appetite:
    demand: float = 0.0
    quiet_s: float = 0.0
    """How long it has been free to run, and has not."""
    _spurned_s: float = 0.0
    _free_s: float = 0.0
    _used_s: float = 0.0
    _others_s: float = 0.0

    def observe(self, free_s: float, used_s: float, others_s: float, rivals: float) -> None:
        """While the job was free to run, it and about `rivals` busy others ran kernels for so long."""
        if not free_s:
            return
        kept = math.exp(-free_s / _MEMORY_S)
        self._free_s = self._free_s * kept + free_s
        self._used_s = self._used_s * kept + used_s
        self._others_s = self._others_s * kept + others_s
        if used_s:
            self.quiet_s = self._spurned_s = 0.0
        else:
            self.quiet_s += free_s
            self._spurned_s += free_s - others_s
        if self._spurned_s >= _IDLE_ON_EMPTY_CARD_S or self.quiet_s >= _IDLE_ON_BUSY_CARD_S:
            # A long sleep must not hide the waking, so only its last moment is remembered.
            kept = min(1, _IDLE_ON_EMPTY_CARD_S / self._free_s)
            self._free_s, self._used_s, self._others_s = self._free_s * kept, 0.0, self._others_s * kept
        # The driver slices a full card evenly: for each second a job ran, it waited one for each rival.
        full = self._used_s + self._others_s >= _FULL * self._free_s
        waited_s = min(self._others_s, self._used_s * max(1, rivals)) if full else 0.0
        demand = self._used_s and self._used_s / max(self._used_s, self._free_s - waited_s)
        self.demand = demand if demand >= _LEAST else 0.0
