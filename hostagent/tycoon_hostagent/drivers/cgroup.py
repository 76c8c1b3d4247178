"""What the two cgroup versions share: one flat group for each job, beneath the group the agent started in."""

import abc
import contextlib
import errno
import os
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from signal import SIGKILL
from typing import ClassVar

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.base import Driver, Share, Unsupported
from tycoon_hostagent.drivers.device_filter import Device, find_device


def own_group(controller: str | None, pid: int | str = "self") -> Path:
    """A process's group in the v1 hierarchy of `controller`, or with None in the v2 hierarchy."""
    memberships = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    own = next((Path(path) for _, names, path in memberships if (controller or "") in names.split(",")), None)
    for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        fields = mount.split()
        root, mounted_at, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        matches = kind == "cgroup" and controller in options if controller else kind == "cgroup2"
        if matches and own and own.is_relative_to(root):
            return mounted_at / own.relative_to(root)
    raise Unsupported(f"no cgroup {f'v1 {controller}' if controller else 'v2'} hierarchy is mounted")


def write(path: str | Path, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def existing(path: str) -> str | None:
    return path if os.path.exists(path) else None


class CgroupDriver(Driver):
    """`roots[0]` is in the hierarchy of the cpu controller."""

    weight_file: ClassVar[str]
    weight_range: ClassVar[tuple[int, int]]
    entry_file: ClassVar[str]
    threads_file: ClassVar[str]
    thaw_word: ClassVar[str]

    def __init__(self, roots: list[str]) -> None:
        super().__init__()
        self.roots = roots
        self._weights: dict[str, int] = {}
        self._scaled: dict[str, float] = {}
        self._denied: dict[str, set[Device]] = {}
        for parent in (os.path.dirname(root) for root in roots):  # First, so that a refusal leaves no group.
            if not os.access(parent, os.W_OK):
                raise Unsupported(f"this user cannot make groups in {parent}")
        for root in roots:
            Path(root).mkdir(exist_ok=True)

    def _thaw_inherited(self, *, cards: bool) -> None:
        """An earlier agent may have died together with its keeper."""
        for slot in self.slots():
            if self._freezer(slot):
                self._thaw(slot)
            elif cards:
                self._wake_stopped(slot)

    @abc.abstractmethod
    def _freezer(self, slot: str) -> str | None:
        """The file that freezes the slot, if it has one."""

    def thaw_files(self, slot: str) -> dict[str, str]:
        return {freezer: self.thaw_word} if (freezer := self._freezer(slot)) else {}

    def _thaw(self, slot: str) -> None:
        if freezer := self._freezer(slot):
            write(freezer, self.thaw_word)
        else:
            super()._thaw(slot)

    def deny_devices(self, slot: str, paths: Sequence[str]) -> bool:
        found = [find_device(path) for path in paths]
        new = set(filter(None, found)) - self._denied.get(slot, set())
        try:
            if new and not self._deny(slot, new):
                return False
        except OSError:
            return False
        self._denied.setdefault(slot, set()).update(new)
        return None not in found

    @abc.abstractmethod
    def _deny(self, slot: str, devices: Collection[Device]) -> bool: ...

    def create(self, slot: str) -> list[str]:
        for root in self.roots:
            os.makedirs(f"{root}/{slot}", exist_ok=True)
        # Until it has a job, whatever enters the slot must not be starved by those that have.
        self._set_weight(slot, self.weight_range[1])
        return [f"{root}/{slot}/{self.entry_file}" for root in self.roots]

    def adopt(self, slot: str, marks: Mapping[bytes, bytes], pid: int, keeper_pid: int | None) -> None:
        """The kernel already knows what is in a group."""

    def slots(self) -> list[str]:
        return list({entry.name for root in self.roots for entry in os.scandir(root) if entry.is_dir()})

    def apply(self, shares: Mapping[str, Share]) -> None:
        least, most = self.weight_range
        heaviest = max((share.weight for share in shares.values()), default=0)
        # Only ratios matter to the kernel, so keep the scale that leaves most groups as they are.
        scales = [
            self._scaled[slot] / share.weight
            for slot, share in shares.items()
            if share.weight and self._scaled.get(slot)
        ]
        scale = statistics.median_low(scales or [0])
        if heaviest and not most / 4 <= heaviest * scale <= most:
            scale = most / 2 / heaviest
        self._scaled = {slot: share.weight * scale for slot, share in shares.items()}
        for slot, weight in self._scaled.items():
            self._set_weight(slot, max(least, round(weight)) if heaviest else most)

    def _set_weight(self, slot: str, weight: int) -> None:
        if self._weights.get(slot) != weight:
            with contextlib.suppress(FileNotFoundError):
                write(f"{self.roots[0]}/{slot}/{self.weight_file}", str(weight))
                self._weights[slot] = weight

    def pids(self, slot: str) -> list[int]:
        # A process in another pid namespace shows as 0, which to kill() would mean our own group.
        return [pid for pid in self._members(slot, "cgroup.procs") if pid]

    def threads(self, slot: str) -> list[int]:
        return self._members(slot, self.threads_file)

    def _members(self, slot: str, file: str) -> list[int]:
        members = []
        for group in _with_subgroups(f"{self.roots[0]}/{slot}"):
            with contextlib.suppress(OSError):  # A threaded group lists no processes; its parent does.
                members += procfs.read_ids(f"{group}/{file}")
        return members

    def signal(self, slot: str, signal: int) -> None:
        if signal == SIGKILL:
            self._set_weight(slot, self.weight_range[1])  # A starved process could take minutes to die.
        super().signal(slot, signal)

    def _remove(self, slot: str) -> bool:
        if not all(remove_group(f"{root}/{slot}") for root in reversed(self.roots)):
            return False
        self._weights.pop(slot, None)
        self._denied.pop(slot, None)
        return True

    def close(self) -> None:
        super().close()
        for root in self.roots:
            _remove_leaf(root)


def _with_subgroups(group: str) -> list[str]:
    """Innermost first. A job of the agent's own user can make groups, as a container runtime does."""
    try:
        has_subgroups = os.stat(group).st_nlink > 2
    except FileNotFoundError:
        return []
    return [folder for folder, _, _ in os.walk(group, topdown=False)] if has_subgroups else [group]


def remove_group(path: str) -> bool:
    """Whether it is gone, which takes that no process is left in it."""
    return all(map(_remove_leaf, _with_subgroups(path)))


def _remove_leaf(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EBUSY):
            raise
        return error.errno == errno.ENOENT
    return True
