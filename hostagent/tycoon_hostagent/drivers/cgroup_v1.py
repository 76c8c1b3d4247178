"""cgroup v1: `cpu.shares` enforces and `cpuacct` meters, in one hierarchy or two."""

import os
from collections.abc import Sequence

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.cgroup import CgroupDriver, own_group


class CgroupV1(CgroupDriver):
    name = "cgroup-v1"
    weight_file = "cpu.shares"
    weight_range = (2, 262144)
    # A thread that moves itself through `tasks` skips the global lock that makes `cgroup.procs` slow.
    entry_file = threads_file = "tasks"

    def __init__(self, group: str, earlier_roots: Sequence[str], cores: int) -> None:
        roots = list(dict.fromkeys(str(own_group(controller) / group) for controller in ("cpu", "cpuacct")))
        still_there = earlier_roots and os.path.exists(f"{earlier_roots[0]}/{self.weight_file}")
        super().__init__(list(earlier_roots) if still_there else roots)

    def cpu_ns(self, slot: str) -> int:
        return int(procfs.read(f"{self.roots[-1]}/{slot}/cpuacct.usage") or 0)
