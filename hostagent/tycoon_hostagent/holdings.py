"""A job's memory and cards on this host: setting them up, watching them, and what the job owes for them.

Cores, a card's time and rent are priced apart, but a job has one bid, and pays no more than that for all
three.
"""

from dataclasses import dataclass

from tycoon_core.money import HOUR_S
from tycoon_core.units import format_size
from tycoon_hostagent.drivers.base import Driver
from tycoon_hostagent.gpu import Gpus, GpuUse
from tycoon_hostagent.memory import MemoryGuard
from tycoon_hostagent.state import JobState, Outcome

_CARRIED_S = 1
"""Bills come unevenly, so this much of a bid that went unused can pay for the next."""


@dataclass
class Tally:
    """Rent as it accrues, and the room that the bid leaves for all charges."""

    rent_micros: float = 0.0
    _bid_micros: float = 0.0
    _at: float | None = None
    _due_micros: float = 0.0
    _room_micros: float = 0.0

    def advance(self, now: float, bid_micros: float, rent_micros: float | None = None) -> None:
        """Count the time up to now at the old rates. Rent counts as the bid, if that has fallen below it."""
        hours = (now - (self._at or now)) / HOUR_S
        self._due_micros += self.rent_micros * hours
        self._room_micros += max(self._bid_micros, self.rent_micros) * hours
        self._at, self._bid_micros = now, bid_micros
        self.rent_micros = self.rent_micros if rent_micros is None else rent_micros

    def collect(self, for_use_micros: int) -> tuple[int, int]:
        """The rent that is due, and as much of the charge for use as the bid has room for beside it."""
        rent = int(self._due_micros)
        self._due_micros -= rent
        use = max(0, min(for_use_micros, int(self._room_micros) - rent))
        self._room_micros = min(self._room_micros - rent - use, self._bid_micros * _CARRIED_S / HOUR_S + 1)
        return rent, use


class Holdings:
    def __init__(self, driver: Driver, memory: MemoryGuard, gpus: Gpus) -> None:
        self._driver = driver
        self.memory = memory
        self.gpus = gpus

    def take(self, state: JobState) -> None:
        """For a job about to be launched, or one that an earlier agent left running."""
        terms = state.terms
        self.memory.admit(state.slot, terms.mem_bytes if state.is_confined else None)
        if terms.cards:
            self.gpus.admit(state.slot, terms.cards, terms.gpu_mem_bytes, terms.array)

    def close_other_cards(self, state: JobState) -> None:
        if others := self.gpus.other_devices(state.terms.cards):
            self._driver.deny_devices(state.slot, others)

    def let_go(self, state: JobState) -> None:
        self.memory.release(state.slot)
        self.gpus.release(state.slot)

    def meter_cards(self, state: JobState) -> tuple[GpuUse, Outcome | None]:
        """Also returns how the job must end, if it must."""
        use, status = self.gpus.meter(state.slot), state.status
        status.paid_gpus, status.measured_gpus, status.gpu_idle_s = (
            use.paid_share,
            use.measured_share,
            use.idle_s,
        )
        status.gpu_mem_used_bytes = use.mem_bytes
        status.gpu_mem_peak_bytes = max(status.gpu_mem_peak_bytes, use.peak_bytes)
        if not use.over_memory:
            return use, None
        limit, peak = format_size(state.terms.gpu_mem_bytes or 0), format_size(status.gpu_mem_peak_bytes)
        detail = f"It went over its GPU memory limit of {limit}, with a peak of {peak}."
        return use, Outcome("failed", "out_of_gpu_memory", detail)

    def meter_memory(self, state: JobState) -> Outcome | None:
        use, status = self.memory.look(state.slot), state.status
        status.mem_used_bytes, status.mem_peak_bytes = (
            use.now_bytes,
            max(status.mem_peak_bytes, use.peak_bytes),
        )
        if use.killed is None:
            return None
        peak = format_size(status.mem_peak_bytes)
        if use.killed == "limit":
            detail = (
                f"It went over its memory limit of {format_size(state.terms.mem_bytes or 0)}, "
                f"with a peak of {peak}."
            )
        else:
            detail = f"The host ran out of memory, when the job had a peak of {peak}.{self._hint(state)}"
        return Outcome("failed", "out_of_memory", detail)

    def _hint(self, state: JobState) -> str:
        if self.memory.left_bytes and (state.terms.mem_bytes or self.memory.lacking_bytes):
            left = format_size(self.memory.left_bytes)
            return f" Ended jobs have left {left} in memory, such as files in /dev/shm: have those deleted."
        return "" if state.terms.mem_bytes else " A job that states its --mem is safe within that."
