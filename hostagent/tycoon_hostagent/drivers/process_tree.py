"""Finds a job's processes without a cgroup.

Orphans become the keeper's children. One is the job's if it was seen in the job before, is in the job's
session, or carries the job's marks in its environment and runs as the job's user.
"""

import time
from collections.abc import Mapping

from tycoon_hostagent import procfs

_FRESH_S = 0.02


class Orphans:
    """The keeper's children that hold no job. All jobs share one listing, which can be long."""

    def __init__(self, keeper_pid: int) -> None:
        self.keeper_pid = keeper_pid
        self._holders: set[int] = set()
        self._pids: set[int] = set()
        self._listed_at = 0.0

    def enlist(self, leader: procfs.Process) -> bool:
        """Whether the keeper holds this job: through its spare or, once that is gone, directly."""
        line = filter(None, (procfs.process(leader.parent), procfs.process(leader.pid)))
        held = {process.pid for process in line if process.parent == self.keeper_pid}
        self._holders |= held
        return bool(held)

    def pids(self, *, fresh: bool) -> set[int]:
        if fresh or time.monotonic() - self._listed_at > _FRESH_S:
            children = set(procfs.children(self.keeper_pid))
            self._holders &= children
            self._pids, self._listed_at = children - self._holders, time.monotonic()
        return self._pids


class ProcessTree:
    def __init__(self, marks: Mapping[bytes, bytes], leader: int, orphans: Orphans | None) -> None:
        """Without a keeper, only the marks show that `leader` is still the job's."""
        self._marks = {name + b"=" + value for name, value in marks.items()}
        self._leader = leader
        self._orphans = orphans
        self._members: dict[int, int] = {}
        self._strangers: set[int] = set()
        self._cpu_ns = self._departed_ns = self._missing_ns = 0
        self._uid: int | None = None
        process = procfs.process(leader)
        if process and (orphans.enlist(process) if orphans else self._marked(leader)):
            self._members[leader], self._uid = process.started, procfs.real_uid(leader)

    def _marked(self, pid: int) -> bool:
        """Anyone can set the marks, to have their process charged to another's job."""
        has_marks = self._marks.issubset(procfs.read(f"/proc/{pid}/environ").split(b"\0"))
        return has_marks and self._uid in (None, procfs.real_uid(pid))

    def scan(self, *, fresh: bool = False) -> list[procfs.Process]:
        """`fresh` also finds a process that was orphaned a moment ago."""
        known = {
            pid: process
            for pid, started in self._members.items()
            if (process := procfs.process(pid)) and process.started == started
        }
        orphans = self._orphans.pids(fresh=fresh) if self._orphans else set()
        self._strangers &= orphans
        for pid in orphans - known.keys() - self._strangers:
            if (process := procfs.process(pid)) and (process.session == self._leader or self._marked(pid)):
                known[pid] = process
            else:
                self._strangers.add(pid)
        processes = [
            process for pid in procfs.descend(known) if (process := known.get(pid) or procfs.process(pid))
        ]
        self._members = {process.pid: process.started for process in processes}
        self._count(sum(process.cpu_ns for process in processes))
        return processes

    def _count(self, present_ns: int) -> None:
        # A child's time passes to the parent that waits for it, and can be missed for one scan on the
        # way. Time that stays missing left with a process that nobody in the job waited for.
        missing_ns = max(0, self._cpu_ns - self._departed_ns - present_ns)
        departed_ns = min(missing_ns, self._missing_ns)
        self._departed_ns += departed_ns
        self._missing_ns = missing_ns - departed_ns
        self._cpu_ns = max(self._cpu_ns, self._departed_ns + present_ns)

    @property
    def cpu_ns(self) -> int:
        """As of the last scan."""
        return self._cpu_ns

    @property
    def pids(self) -> list[int]:
        """As of the last scan."""
        return list(self._members)
