"""The kernel's memory controller, in both cgroup versions. Swap never makes room under a limit."""

import contextlib

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.base import MemoryReading
from tycoon_hostagent.drivers.cgroup import existing, write
from tycoon_hostagent.drivers.counters import read_counters

_CHARGE_SLACK_BYTES = 4 << 20
"""The kernel charges in batches, so a group can be refused memory a little short of its limit."""


def _number(path: str) -> int:
    return int(procfs.read(path) or 0)


class MemoryV1:
    def __init__(self, root: str) -> None:
        self._root = root
        with contextlib.suppress(OSError):  # Always on since Linux 5.11.
            write(f"{root}/memory.use_hierarchy", "1")
        write(f"{root}/memory.swappiness", "0")  # Slots inherit it.

    def limit_all(self, limit_bytes: int) -> None:
        write(f"{self._root}/memory.limit_in_bytes", str(limit_bytes))

    def limit(self, slot: str, limit_bytes: int) -> None:
        write(f"{self._root}/{slot}/memory.limit_in_bytes", str(limit_bytes))
        if with_swap := existing(f"{self._root}/{slot}/memory.memsw.limit_in_bytes"):
            write(with_swap, str(limit_bytes))

    def covers(self, slot: str) -> bool:
        return bool(existing(f"{self._root}/{slot}"))

    def read(self, slot: str) -> MemoryReading:
        prefix = f"{self._root}/{slot}/memory"
        most_bytes = _number(f"{prefix}.max_usage_in_bytes")
        stat = read_counters(f"{prefix}.stat")
        kills = read_counters(self.kills_file(slot))[b"oom_kill"]
        reached_bytes = _number(f"{prefix}.max_usage_in_bytes") if kills else 0
        return MemoryReading(
            held_bytes=stat[b"total_rss"] + stat[b"total_shmem"],
            cache_bytes=stat[b"total_cache"]
            - stat[b"total_shmem"]
            + _number(f"{prefix}.kmem.usage_in_bytes"),
            most_bytes=most_bytes,
            lost_process=kills > 0,
            hit_limit=reached_bytes + _CHARGE_SLACK_BYTES >= stat[b"hierarchical_memory_limit"],
            shared_bytes=stat[b"total_shmem"],
        )

    def kills_file(self, slot: str) -> str:
        return f"{self._root}/{slot}/memory.oom_control"

    def all_shared_bytes(self) -> int:
        return read_counters(f"{self._root}/memory.stat")[b"total_shmem"]


class MemoryV2:
    """A slot is marked as covered by `memory.oom.group`, which also has the kernel kill it as a whole."""

    def __init__(self, root: str) -> None:
        self._root = root
        if swap := existing(f"{root}/memory.swap.max"):
            write(swap, "0")

    def cover(self, slot: str) -> None:
        write(f"{self._root}/{slot}/memory.oom.group", "1")

    def limit_all(self, limit_bytes: int) -> None:
        write(f"{self._root}/memory.max", str(limit_bytes))

    def limit(self, slot: str, limit_bytes: int) -> None:
        write(f"{self._root}/{slot}/memory.max", str(limit_bytes))

    def covers(self, slot: str) -> bool:
        return _number(f"{self._root}/{slot}/memory.oom.group") == 1

    def read(self, slot: str) -> MemoryReading:
        prefix = f"{self._root}/{slot}/memory"
        most_bytes = _number(f"{prefix}.peak")  # Since Linux 5.19.
        stat, events = read_counters(f"{prefix}.stat"), read_counters(self.kills_file(slot))
        return MemoryReading(
            held_bytes=stat[b"anon"] + stat[b"shmem"],
            cache_bytes=stat[b"file"] - stat[b"shmem"] + stat[b"slab_reclaimable"],
            most_bytes=most_bytes,
            lost_process=events[b"oom_kill"] > 0,
            hit_limit=events[b"oom"] > 0,
            shared_bytes=stat[b"shmem"],
        )

    def kills_file(self, slot: str) -> str:
        return f"{self._root}/{slot}/memory.events"

    def all_shared_bytes(self) -> int:
        return read_counters(f"{self._root}/memory.stat")[b"shmem"]
