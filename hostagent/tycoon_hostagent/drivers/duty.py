"""Duty cycling: shares by SIGSTOP and SIGCONT, for an agent with no cgroup rights.

Nothing is stopped, and no timer runs, unless some job wants more than its share. A paused slot takes
no part in the turns.
"""

import asyncio
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from signal import SIGCONT, SIGSTOP

from tycoon_hostagent import procfs
from tycoon_hostagent.demand import count_runnable
from tycoon_hostagent.drivers.base import Driver, Share
from tycoon_hostagent.drivers.process_tree import Orphans, ProcessTree
from tycoon_hostagent.fairness import Turn, choose_runners, clamp, is_rationed, lag_changes

_SLICE_S = 0.025
_MAX_LAG_SLICES = 12


@dataclass
class _Slot:
    tree: ProcessTree | None = None
    target: float = 0.0
    demand: float = 0.0
    lag_core_s: float = 0.0
    counted_ns: int | None = None
    stopped: bool = False
    inherited: bool = True
    was_stopped: bool = False
    runnable_counts: list[int] = field(default_factory=list)
    """Taken at the end of each turn, since a stopped thread does not show that it wants a core."""


class DutyCycle(Driver):
    name = "duty-cycle"

    def __init__(self, group: str, earlier_roots: Sequence[str], cores: int, cards: bool = False) -> None:
        super().__init__()
        self._cores = cores
        self._slots: dict[str, _Slot] = {}
        self._orphans: Orphans | None = None
        self._timer: asyncio.TimerHandle | None = None

    def create(self, slot: str) -> list[str]:
        self._slots.setdefault(slot, _Slot(inherited=False))
        return []

    def adopt(self, slot: str, marks: Mapping[bytes, bytes], pid: int, keeper_pid: int | None) -> None:
        state = self._slots.setdefault(slot, _Slot())
        if keeper_pid and not (self._orphans and self._orphans.keeper_pid == keeper_pid):
            self._orphans = Orphans(keeper_pid)
        if state.tree is None:
            state.tree = ProcessTree(marks, pid, self._orphans if keeper_pid else None)
            if slot in self._paused:
                self._insist(slot)
            elif state.inherited:
                self._wake_stopped(slot)

    def slots(self) -> list[str]:
        return list(self._slots)

    def apply(self, shares: Mapping[str, Share]) -> None:
        for slot, share in shares.items():
            state = self._slots.setdefault(slot, _Slot())
            state.target, state.demand = share.cores, share.demand
        if self._timer is None:
            self._take_turns()

    def _take_turns(self) -> None:
        self._timer = None
        excused = self._paused | self._dying
        slots = [slot for name, slot in self._slots.items() if slot.tree and name not in excused]
        if not any(is_rationed(slot.target, slot.demand) for slot in slots):
            self._release_all()
            return
        used = [self._use_since_last_turn(slot) for slot in slots]
        for slot, lag in zip(slots, lag_changes([slot.target for slot in slots], used), strict=True):
            slot.lag_core_s = clamp(slot.lag_core_s + lag, _MAX_LAG_SLICES * _SLICE_S * self._cores / 2)
        runners = choose_runners(
            self._cores, [Turn(slot.target, slot.demand, slot.lag_core_s) for slot in slots]
        )
        # Starting the next before stopping the last leaves no core idle in between.
        for slot, runs in sorted(zip(slots, runners, strict=True), key=lambda pair: not pair[1]):
            self._set_stopped(slot, not runs)
        self._timer = asyncio.get_running_loop().call_later(_SLICE_S, self._take_turns)

    def _use_since_last_turn(self, slot: _Slot) -> float:
        assert slot.tree
        if not slot.stopped and slot.demand:
            slot.tree.scan()
            if is_rationed(slot.target, slot.demand):
                slot.runnable_counts.append(count_runnable(_threads(slot.tree.pids)))
        before, slot.counted_ns = slot.counted_ns, slot.tree.cpu_ns
        return 0.0 if before is None else (slot.counted_ns - before) / 1e9

    def _set_stopped(self, slot: _Slot, stopped: bool) -> None:
        if slot.tree and slot.stopped != stopped:
            slot.stopped, slot.was_stopped = stopped, True
            # Parents stop first and go on last, or a shell with job control would see its children stopped.
            procfs.signal_all(slot.tree.pids[:: 1 if stopped else -1], SIGSTOP if stopped else SIGCONT)

    def _release_all(self) -> None:
        for slot in self._slots.values():
            self._set_stopped(slot, False)
            slot.lag_core_s, slot.counted_ns = 0.0, None

    def _scan(self, slot: str, *, fresh: bool) -> list[procfs.Process]:
        state = self._slots.get(slot)
        if state is None or state.tree is None:
            return []
        processes = state.tree.scan(fresh=fresh)
        if state.stopped:  # A child born just as its parent was stopped has missed the signal.
            procfs.signal_all((process.pid for process in processes if process.state == b"R"), SIGSTOP)
        return processes

    def cpu_ns(self, slot: str) -> int:
        self._scan(slot, fresh=False)
        state = self._slots.get(slot)
        return state.tree.cpu_ns if state and state.tree else 0

    def demand(self, slot: str, used_ns: int, elapsed_s: float) -> float:
        watched = super().demand(slot, used_ns, elapsed_s)
        state = self._slots.get(slot, _Slot())
        counts, state.runnable_counts = state.runnable_counts, []
        was_stopped, state.was_stopped = state.was_stopped or state.stopped, False
        if not was_stopped:
            return watched
        return statistics.fmean(counts) if counts else state.demand

    def pids(self, slot: str) -> list[int]:
        # A zombie with threads still running has only lost its main thread.
        return [
            p.pid for p in self._scan(slot, fresh=True) if p.state != b"Z" or len(procfs.threads(p.pid)) > 1
        ]

    def threads(self, slot: str) -> list[int]:
        state = self._slots.get(slot)
        return _threads(state.tree.pids) if state and state.tree else []

    def signal(self, slot: str, signal: int) -> None:
        super().signal(slot, signal)
        if slot in self._dying and (state := self._slots.get(slot)):
            self._set_stopped(state, False)

    def _freeze(self, slot: str) -> bool:
        if state := self._slots.get(slot):
            state.stopped, state.counted_ns = False, None
        return super()._freeze(slot)

    def _thaw(self, slot: str) -> None:
        super()._thaw(slot)
        if self._timer is None:
            self._take_turns()

    def _remove(self, slot: str) -> bool:
        if self.pids(slot):
            return False
        self._slots.pop(slot, None)
        return True

    def close(self) -> None:
        super().close()
        if self._timer:
            self._timer.cancel()
        self._release_all()


def _threads(pids: list[int]) -> list[int]:
    return [thread for pid in pids for thread in procfs.threads(pid)]
