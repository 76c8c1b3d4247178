"""Finds a job's processes without a cgroup.

Orphans become the keeper's children. One is the job's if it was seen in the job before, is in the job's
session, or carries the job's id in its environment.
"""

from tycoon_hostagent import procfs


class ProcessTree:
    def __init__(self, job: int, leader: int, keeper_pid: int | None) -> None:
        self._mark = f"TYCOON_JOB_ID={job}".encode()
        self._leader = leader
        self._keeper_pid = keeper_pid
        self._members: dict[int, int] = {}
        self._strangers: set[int] = set()
        self._cpu_ns = self._departed_ns = self._missing_ns = 0
        if keeper_pid is None and (process := procfs.process(leader)) and self._marked(leader):
            self._members[leader] = process.started

    def _marked(self, pid: int) -> bool:
        return self._mark in procfs.read(f"/proc/{pid}/environ").split(b"\0")

    def scan(self) -> list[procfs.Process]:
        roots = [
            pid
            for pid, started in self._members.items()
            if (p := procfs.process(pid)) and p.started == started
        ]
        kept = procfs.children(self._keeper_pid) if self._keeper_pid else []
        self._strangers.intersection_update(kept)
        for pid in kept:
            if pid not in self._members and pid not in self._strangers and (process := procfs.process(pid)):
                if self._leader in (pid, process.session) or self._marked(pid):
                    roots.append(pid)
                else:
                    self._strangers.add(pid)
        processes = [process for pid in procfs.descend(roots) if (process := procfs.process(pid))]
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
