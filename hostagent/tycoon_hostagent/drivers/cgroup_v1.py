"""cgroup v1: `cpu.shares` enforces and `cpuacct` meters. Other controllers help where the agent may use them.

Controllers may share a hierarchy or not, and the agent's group may differ in each. So a root is known by the
files in it, and a restarted agent keeps the roots that it is given.
"""

import contextlib
import os
from collections.abc import Collection, Sequence

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.base import Unsupported
from tycoon_hostagent.drivers.cgroup import CgroupDriver, existing, own_group, write
from tycoon_hostagent.drivers.device_filter import Device, deny_v1
from tycoon_hostagent.drivers.memory_groups import MemoryV1

_TELLTALES = {
    "cpu": "cpu.shares",
    "cpuacct": "cpuacct.usage",
    "memory": "memory.limit_in_bytes",
    "pids": "pids.max",
    "freezer": "freezer.state",
    "devices": "devices.deny",
}


class CgroupV1(CgroupDriver):
    name = "cgroup-v1"
    weight_file = "cpu.shares"
    weight_range = (2, 262144)
    # A thread that moves itself through `tasks` skips the global lock that makes `cgroup.procs` slow.
    entry_file = threads_file = "tasks"
    thaw_word = "THAWED"

    def __init__(self, group: str, earlier_roots: Sequence[str], cores: int, cards: bool = False) -> None:
        self._root_of = {controller: str(own_group(controller) / group) for controller in ("cpu", "cpuacct")}
        for controller in ("memory", "pids", *(("freezer", "devices") if cards else ())):
            with contextlib.suppress(Unsupported):
                if os.access(parent := own_group(controller), os.W_OK):
                    self._root_of[controller] = str(parent / group)
        for controller, telltale in _TELLTALES.items():
            for root in earlier_roots:
                if existing(f"{root}/{telltale}"):
                    self._root_of[controller] = root
        super().__init__(list(dict.fromkeys(self._root_of.values())))
        if memory_root := self._root_of.get("memory"):
            self.memory = MemoryV1(memory_root)
        self.pids_root = self._root_of.get("pids")
        self._thaw_inherited(cards=cards)

    def _file(self, controller: str, slot: str) -> str | None:
        """None also for a slot that was made before the agent used this controller."""
        root = self._root_of.get(controller)
        return root and existing(f"{root}/{slot}/{_TELLTALES[controller]}")

    def cpu_ns(self, slot: str) -> int:
        return int(procfs.read(f"{self._root_of['cpuacct']}/{slot}/cpuacct.usage") or 0)

    def _deny(self, slot: str, devices: Collection[Device]) -> bool:
        return "devices" in self._root_of and deny_v1(f"{self._root_of['devices']}/{slot}", devices)

    def _freezer(self, slot: str) -> str | None:
        return self._file("freezer", slot)

    def _freeze(self, slot: str) -> bool:
        if not (freezer := self._freezer(slot)):
            return super()._freeze(slot)
        write(freezer, "FROZEN")
        return procfs.read(freezer) == b"FROZEN\n"
