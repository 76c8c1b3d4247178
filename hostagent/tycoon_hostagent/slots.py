"""Slots made ahead of need, each with a process waiting in it, and their removal after use."""

import asyncio
import secrets
from collections import deque
from signal import SIGKILL
from typing import NamedTuple

from tycoon_hostagent.keeper.protocol import Prepare
from tycoon_hostagent.parts import Parts

_SPARES = 2
_PARENTS = "parents"
"""The slot where spares sleep once they have started their jobs."""
_REFILL_DELAY_S, _LAST_TAKEN_DELAY_S = 0.02, 0.005
"""Long enough that forking the next spare does not compete with the job that has just taken one."""


class Slot(NamedTuple):
    place: Prepare
    progress_path: str


class Slots:
    def __init__(self, parts: Parts) -> None:
        self._progress, self._driver, self._keeper = parts.progress, parts.driver, parts.keeper
        self._cpus, self._process_cap = parts.cpus, parts.process_cap
        self._exit_files = self._driver.create(_PARENTS)
        self._spares: deque[Slot] = deque()
        self._refill: asyncio.TimerHandle | None = None

    def take(self) -> Slot:
        if self._spares or not self._refill:
            self._cancel_refill()
            delay_s = _REFILL_DELAY_S if len(self._spares) > 1 else _LAST_TAKEN_DELAY_S
            self._refill = asyncio.get_running_loop().call_later(delay_s, self.fill)
        return self._spares.popleft() if self._spares else self._make()

    def fill(self) -> None:
        self._cancel_refill()
        while len(self._spares) < _SPARES:
            self._spares.append(self._make())
            self._keeper.send(self._spares[-1].place)

    def abandon_spares(self) -> None:
        """Their processes went with the keeper's connection."""
        self._cancel_refill()
        self._spares.clear()

    def _cancel_refill(self) -> None:
        if self._refill:
            self._refill.cancel()
        self._refill = None

    def unused(self, job_slots: set[str]) -> set[str]:
        return set(self._driver.slots()) - job_slots - {_PARENTS}

    async def close(self, job_slots: set[str]) -> None:
        for slot in self.unused(job_slots) | (set() if job_slots else {_PARENTS}):
            await self.destroy(slot)
        if not job_slots:
            self._progress.remove_all()

    def _make(self) -> Slot:
        slot = f"slot-{secrets.token_hex(6)}"
        entry_files = self._driver.create(slot)
        place = Prepare(slot, entry_files, self._exit_files, self._cpus, self._driver.thaw_files(slot))
        self._process_cap.admit(slot)
        return Slot(place, self._progress.create(slot))

    async def vacate(self, slot: str) -> None:
        """Wait until no process is left in the slot."""
        pause_s = 0.001
        while self._driver.pids(slot):
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.05)

    async def destroy(self, slot: str) -> None:
        """Kill what is in the slot, again and again in case it forks, until the slot can be removed."""
        pause_s = 0.001
        while not self._driver.remove(slot):
            self._driver.signal(slot, SIGKILL)
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, 1)
        self._progress.remove(slot)
        self._process_cap.release(slot)
