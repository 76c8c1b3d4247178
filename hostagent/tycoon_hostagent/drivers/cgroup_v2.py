"""cgroup v2: `cpu.weight` enforces, `cpu.stat` meters and `cgroup.kill` leaves no survivor.

A group that hands a controller to its children may hold no process itself. If the agent is alone in its
group, it steps into a leaf to make room. It never moves anyone else's process.
"""

import contextlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from signal import SIGKILL

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.base import Unsupported
from tycoon_hostagent.drivers.cgroup import CgroupDriver, existing, own_group, write
from tycoon_hostagent.drivers.device_filter import Device, deny_v2
from tycoon_hostagent.drivers.memory_groups import MemoryV2


class CgroupV2(CgroupDriver):
    name = "cgroup-v2"
    weight_file = "cpu.weight"
    weight_range = (1, 10000)
    entry_file = "cgroup.procs"
    threads_file = "cgroup.threads"
    thaw_word = "0"

    def __init__(self, group: str, earlier_roots: Sequence[str], cores: int, cards: bool = False) -> None:
        self._leaf: Path | None = None
        if earlier_roots and self._rejoin(Path(earlier_roots[0])):
            super().__init__(list(earlier_roots))
        else:
            parent = own_group(None)
            self._hand_down_cpu(parent, f"{group}-agent")
            super().__init__([str(parent / group)])
        write(f"{self.roots[0]}/cgroup.subtree_control", "+cpu")
        # What a controller that is not delegated would have limited is polled instead.
        with contextlib.suppress(OSError):
            self._hand_down("memory")
            self.memory = MemoryV2(self.roots[0])
        with contextlib.suppress(OSError):
            self._hand_down("pids")
            self.pids_root = self.roots[0]
        self._thaw_inherited(cards=cards)

    def _rejoin(self, root: Path) -> bool:
        """systemd removes a scope once it is empty, so the agent must be in the one whose groups it uses."""
        with contextlib.suppress(OSError):
            write(f"{root}-agent/cgroup.procs", "0")
            self._leaf = Path(f"{root}-agent")
        return (root / self.weight_file).exists()

    def _hand_down(self, controller: str) -> None:
        for folder in (os.path.dirname(self.roots[0]), self.roots[0]):
            if controller.encode() not in procfs.read(f"{folder}/cgroup.subtree_control").split():
                write(f"{folder}/cgroup.subtree_control", f"+{controller}")

    def _hand_down_cpu(self, parent: Path, leaf_name: str) -> None:
        if "cpu" not in (parent / "cgroup.controllers").read_text().split():
            raise Unsupported(f"the cpu controller is not available in {parent}")
        if not os.access(parent / "cgroup.subtree_control", os.W_OK):
            raise Unsupported(f"{parent} is not delegated to this user")
        # Only the root of the whole hierarchy, which has no cgroup.type, may hold processes as well.
        if (parent / "cgroup.type").exists():
            if procfs.read_ids(f"{parent}/cgroup.procs") != [os.getpid()]:
                raise Unsupported(f"other processes share the group {parent}")
            self._leaf = parent / leaf_name
            self._leaf.mkdir(exist_ok=True)
            write(self._leaf / "cgroup.procs", "0")
        write(parent / "cgroup.subtree_control", "+cpu")

    def create(self, slot: str) -> list[str]:
        entry_files = super().create(slot)
        if isinstance(self.memory, MemoryV2):
            with contextlib.suppress(FileNotFoundError):  # Before Linux 4.19 there is no such file.
                self.memory.cover(slot)
        return entry_files

    def _deny(self, slot: str, devices: Collection[Device]) -> bool:
        return deny_v2(f"{self.roots[0]}/{slot}", devices)

    def cpu_ns(self, slot: str) -> int:
        stat = procfs.read(f"{self.roots[0]}/{slot}/cpu.stat").split()
        return int(stat[stat.index(b"usage_usec") + 1]) * 1000 if stat else 0

    def _freezer(self, slot: str) -> str | None:
        return existing(f"{self.roots[0]}/{slot}/cgroup.freeze")  # Since Linux 5.2.

    def _freeze(self, slot: str) -> bool:
        if not (freezer := self._freezer(slot)):
            return super()._freeze(slot)
        write(freezer, "1")
        return True

    def signal(self, slot: str, signal: int) -> None:
        if signal == SIGKILL:
            with contextlib.suppress(FileNotFoundError):  # Before Linux 5.14 there is no such file.
                write(f"{self.roots[0]}/{slot}/cgroup.kill", "1")
        super().signal(slot, signal)

    def close(self) -> None:
        super().close()
        if self._leaf and not os.path.exists(self.roots[0]):
            with contextlib.suppress(OSError):
                control = self._leaf.parent / "cgroup.subtree_control"
                write(control, " ".join(f"-{name}" for name in control.read_text().split()))
                write(self._leaf.parent / "cgroup.procs", "0")
                self._leaf.rmdir()
