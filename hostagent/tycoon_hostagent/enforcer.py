"""Puts changed terms into force: the auction clears, the change is stored, and the broker is told.

A change that comes alone is in force at once. Those that come in crowds share the work.
"""

import asyncio
import time

from tycoon_hostagent.floor import Floor
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.roll import Roll
from tycoon_hostagent.state import StateFile

_LULL_TURNS = 20
"""Of the event loop. A timer would leave it idle for a whole millisecond."""
_LONGEST_GATHERING_S = 0.01


class Enforcer:
    def __init__(self, state: StateFile, roll: Roll, floor: Floor) -> None:
        self._state, self._roll, self._floor = state, roll, floor
        self._changed: dict[HostJob, bool] = {}
        """For each, whether the broker waits to hear of it."""
        self._has_changes, self._in_force = asyncio.Event(), asyncio.Event()

    def note(self, job: HostJob, *, by_broker: bool = True) -> None:
        self._changed[job] = by_broker or self._changed.get(job, False)
        self._has_changes.set()

    async def wait(self) -> None:
        """Until what has just been noted is in force."""
        await self._in_force.wait()

    async def run(self) -> None:
        while await self._has_changes.wait():
            is_crowd = len(self._changed) > 1
            changed = {job: by_broker for job, by_broker in self._changed.items() if self._roll.get(job.key)}
            self._has_changes.clear()
            self._changed.clear()
            self._floor.clear()
            self._state.save(*(job.state for job in changed))
            if due := [job for job, by_broker in changed.items() if by_broker or not is_crowd]:
                self._roll.report(due)
            if len(due) < len(changed):
                self._floor.report_at_next_tick()
            self._in_force.set()
            self._in_force.clear()
            if is_crowd:
                await self._gather()

    async def _gather(self) -> None:
        """Let the next crowd form, for as long as it grows."""
        deadline, size, lulls = time.monotonic() + _LONGEST_GATHERING_S, 0, 0
        while lulls < _LULL_TURNS and time.monotonic() < deadline:
            await asyncio.sleep(0)
            lulls = 0 if size < (size := len(self._changed)) else lulls + 1
