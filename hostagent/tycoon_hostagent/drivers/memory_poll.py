"""A job's memory without a memory controller: what its processes hold, with each shared page counted once.

Like the controller, it counts anonymous and shared memory, swapped or not, and no page cache. Unlike it, it
sees a file in /dev/shm only as far as a process has mapped it.
"""

import time
from collections.abc import Sequence

from tycoon_hostagent.drivers.counters import read_counters

_REST_FACTOR = 20
"""Dividing shared pages walks every page table, so a job gets at most this fraction of the agent's time."""


class MemoryPoll:
    def __init__(self) -> None:
        self._divided_bytes = self._most_bytes = 0
        self._due_at = 0.0

    def held_bytes(self, pids: Sequence[int]) -> int:
        statuses = {pid: read_counters(f"/proc/{pid}/status") for pid in pids}
        undivided = {pid: s[b"RssAnon"] + s[b"RssShmem"] + s[b"VmSwap"] for pid, s in statuses.items()}
        if len(pids) < 2:
            self._divided_bytes = sum(undivided.values())
        elif (started := time.monotonic()) >= self._due_at:
            parents = {pid: status[b"PPid"] for pid, status in statuses.items()}
            self._divided_bytes = _divide(undivided, parents)
            if self._divided_bytes > self._most_bytes:  # An exit between two reads counts pages twice.
                self._divided_bytes = min(self._divided_bytes, _divide(undivided, parents))
            self._due_at = started + (time.monotonic() - started) * _REST_FACTOR
        self._most_bytes = max(self._most_bytes, self._divided_bytes)
        return min(self._divided_bytes, sum(undivided.values()))


def _divide(undivided: dict[int, int], parents: dict[int, int]) -> int:
    rollups = {pid: read_counters(f"/proc/{pid}/smaps_rollup") for pid in undivided}
    total = 0
    for pid, rollup in rollups.items():
        if not rollup:  # It has ended, or hides its pages; its status tells which.
            total += undivided[pid] if read_counters(f"/proc/{pid}/status")[b"RssAnon"] else 0
        elif rollup != rollups.get(parents[pid]):  # Between vfork and exec, a child shows its parent's pages.
            # Before Linux 5.3 there is only the sum, which includes mapped files.
            held = rollup[b"Pss_Anon"] + rollup[b"Pss_Shmem"] if b"Pss_Anon" in rollup else rollup[b"Pss"]
            total += min(held + rollup[b"SwapPss"], undivided[pid])
    return total
