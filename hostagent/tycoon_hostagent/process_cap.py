"""Keeps one job from using up the host's processes. Threads count too, as they do to the kernel.

Where there is a pids controller, the kernel refuses a job new processes, also while no agent runs, and the
job lives on. Elsewhere nothing can refuse them, so a job that is found over the cap has to end.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.base import Driver, Unsupported
from tycoon_hostagent.drivers.cgroup import own_group, write
from tycoon_hostagent.drivers.counters import read_counters
from tycoon_hostagent.state import Outcome

_MACHINE_LIMITS = Path("/proc/sys/kernel/pid_max"), Path("/proc/sys/kernel/threads-max")
_LINUX_MOST = 1 << 22
_SETTING = "An administrator sets the cap with `tycoon up --max-processes`."


class ProcessCap:
    def __init__(self, driver: Driver, wanted: int) -> None:
        """`wanted` is 0 for no cap. Otherwise no job gets more than half of what the host has."""
        self._driver = driver
        machine = min(_limits(_MACHINE_LIMITS), default=_LINUX_MOST)
        self._most = min(wanted, min([machine, *_own_limits()]) // 2)
        self.most_for_user = machine * 3 // 4 if wanted and not driver.pids_root else 0
        """For RLIMIT_NPROC, which leaves others some room until the next look. It counts by Unix user."""
        self._counted: dict[str, int] = {}

    def admit(self, slot: str) -> None:
        if self._most and not self._tell_kernel(slot):
            self._counted[slot] = self._most

    def resume(self, slot: str) -> None:
        """A job that is over the cap already may have started under a higher one."""
        if self._most and not self._kernel_cap(slot):
            present = len(self._driver.threads(slot))
            self._counted[slot] = self._most + present * (present > self._most)

    def release(self, slot: str) -> None:
        self._counted.pop(slot, None)

    def refusal(self, slot: str) -> str | None:
        """What to tell the owner of a job that the kernel has refused a process."""
        root = self._driver.pids_root
        if root and read_counters(f"{root}/{slot}/pids.events")[b"max"]:
            cap = f"the cap of {most}" if (most := self._kernel_cap(slot)) else "the host's limit on"
            return f"It was refused new processes or threads, under {cap} processes. {_SETTING}"
        return None

    def excess(self, slot: str) -> Outcome | None:
        if (most := self._counted.get(slot)) and (present := len(self._driver.threads(slot))) > most:
            detail = f"It had {present} processes and threads, over the cap of {most} processes. {_SETTING}"
            return Outcome("failed", "too_many_processes", detail)
        return None

    def _tell_kernel(self, slot: str) -> bool:
        if root := self._driver.pids_root:
            with contextlib.suppress(OSError):
                write(f"{root}/{slot}/pids.max", str(self._most))
                return True
        return False

    def _kernel_cap(self, slot: str) -> int:
        root = self._driver.pids_root
        return min(_limits([Path(root, slot, "pids.max")] if root else []), default=0)


def _limits(files: Iterable[Path]) -> list[int]:
    texts = (procfs.read(str(file)).strip() for file in files)
    return [int(text) for text in texts if text.isdigit()]


def _own_limits() -> list[int]:
    """Such as systemd's TasksMax, which the agent and all its jobs share."""
    limits = []
    for controller in ("pids", None):
        with contextlib.suppress(Unsupported):
            own = own_group(controller)
            limits += _limits(group / "pids.max" for group in (own, *own.parents))
    return limits
