"""What the agent asks of a driver. Every method is safe to repeat, and safe on a slot that is gone."""

import abc
import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from typing import ClassVar, NamedTuple, Protocol

from tycoon_core.errors import InvalidInput
from tycoon_hostagent import procfs
from tycoon_hostagent.demand import DemandWatch

_FIRST_RETRY_S, _LAST_RETRY_S = 0.005, 1


class Unsupported(InvalidInput):
    code = "driver_unsupported"


class Share(Protocol):
    """`cores` is what the job should get of the `demand` it has; `weight` is in proportion to the others'."""

    cores: float
    demand: float
    weight: float


class MemoryReading(NamedTuple):
    held_bytes: int
    """What the kernel cannot drop: anonymous and shared memory."""
    cache_bytes: int = 0
    most_bytes: int = 0
    """The kernel's own peak, cache included."""
    lost_process: bool = False
    """The kernel has killed a process of the slot for lack of memory."""
    hit_limit: bool = False
    shared_bytes: int = 0
    """The part of `held_bytes` that can outlive the slot, as files in /dev/shm do."""


class MemoryGroups(Protocol):
    """A memory controller. The kernel may refuse a limit, with OSError."""

    def limit_all(self, limit_bytes: int) -> None: ...

    def limit(self, slot: str, limit_bytes: int) -> None: ...

    def covers(self, slot: str) -> bool:
        """False for a slot that was made before the agent used the controller."""

    def read(self, slot: str) -> MemoryReading: ...

    def kills_file(self, slot: str) -> str:
        """It changes when the kernel kills a process of the slot for lack of memory."""

    def all_shared_bytes(self) -> int:
        """The shared memory that counts towards the limit of all jobs, that of removed slots included."""


class Driver(abc.ABC):
    """A slot holds all the processes of one job. It is made ahead of need, so it has a name of its own."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self.roots: list[str] = []
        """Where the slots live. A restarted agent passes these back to find them again."""
        self.memory: MemoryGroups | None = None
        self.pids_root: str | None = None
        """The one of the roots whose slots have the pids controller."""
        self._watches: dict[str, DemandWatch] = {}
        self._paused: set[str] = set()
        self._dying: set[str] = set()
        self._retries: dict[str, asyncio.TimerHandle] = {}

    @abc.abstractmethod
    def create(self, slot: str) -> list[str]:
        """Make a slot. A process enters it by writing `0` to each of the returned files."""

    @abc.abstractmethod
    def adopt(self, slot: str, marks: Mapping[bytes, bytes], pid: int, keeper_pid: int | None) -> None:
        """Learn a job's first process. `marks` are variables that only its processes have.

        Without a keeper to vouch for it, the pid may have been reused. It is 0 if it has been.
        """

    @abc.abstractmethod
    def slots(self) -> list[str]: ...

    @abc.abstractmethod
    def apply(self, shares: Mapping[str, Share]) -> None: ...

    @abc.abstractmethod
    def cpu_ns(self, slot: str) -> int:
        """CPU time of all the slot's processes, past and present."""

    @abc.abstractmethod
    def pids(self, slot: str) -> list[int]: ...

    @abc.abstractmethod
    def threads(self, slot: str) -> list[int]: ...

    def close(self) -> None:
        """Leave running jobs unhindered, and remove whatever no job needs."""
        for slot in list(self._paused):
            self.pause(slot, False)

    def pause(self, slot: str, paused: bool) -> None:
        """Stop or resume all of a slot's processes. One that has been told to end is not paused again."""
        if paused and slot not in self._paused and slot not in self._dying:
            self._paused.add(slot)
            self._insist(slot)
        elif not paused and slot in self._paused:
            self._paused.remove(slot)
            self._stop_insisting(slot)
            self._thaw(slot)

    def _stop_insisting(self, slot: str) -> None:
        if retry := self._retries.pop(slot, None):
            retry.cancel()

    def _insist(self, slot: str, retry_s: float = _FIRST_RETRY_S) -> None:
        self._stop_insisting(slot)
        if not self._freeze(slot) and retry_s < _LAST_RETRY_S:
            with contextlib.suppress(RuntimeError):  # Outside an event loop, one attempt has to do.
                loop = asyncio.get_running_loop()
                self._retries[slot] = loop.call_later(retry_s, self._insist, slot, retry_s * 2)

    def _freeze(self, slot: str) -> bool:
        """Whether nothing is left to do. A child born as its parent is stopped misses the signal."""
        moving = [p.pid for p in map(procfs.process, self.pids(slot)) if p and p.state not in b"Tt"]
        procfs.signal_all(moving, SIGSTOP)
        return not moving

    def _thaw(self, slot: str) -> None:
        procfs.signal_all(self.pids(slot), SIGCONT)

    def _wake_stopped(self, slot: str) -> None:
        """Undo the signals of an earlier agent, unnoticed by the processes that it left running."""
        stopped = [p.pid for p in map(procfs.process, self.pids(slot)) if p and p.state == b"T"]
        procfs.signal_all(stopped, SIGCONT)

    def thaw_files(self, slot: str) -> dict[str, str]:
        """What to write where to resume the slot without this driver. With none, SIGCONT does it."""
        return {}

    def census_file(self, slot: str) -> str:
        """It holds the number of the slot's processes. Only with a `pids_root`."""
        return f"{self.pids_root}/{slot}/pids.current"

    def witness_files(self, slot: str) -> list[str]:
        """They change when the kernel refuses or kills a process of the slot. Only with a `pids_root`."""
        kills = [self.memory.kills_file(slot)] if self.memory else []
        return [f"{self.pids_root}/{slot}/pids.events", *kills]

    def deny_devices(self, slot: str, paths: Sequence[str]) -> bool:
        """Keep the slot's processes from opening these character devices, and say whether that holds."""
        return False

    def demand(self, slot: str, used_ns: int, elapsed_s: float) -> float:
        """Cores that the job has tried to use since the last call."""
        return self._watches.setdefault(slot, DemandWatch()).sample(self.threads(slot), used_ns, elapsed_s)

    def signal(self, slot: str, signal: int) -> None:
        procfs.signal_all(self.pids(slot), signal)
        if signal in (SIGTERM, SIGKILL):
            self._dying.add(slot)
            self.pause(slot, False)

    def remove(self, slot: str) -> bool:
        """Remove the slot if it is empty, and say whether it is gone."""
        self.pause(slot, False)
        if not self._remove(slot):
            return False
        self._watches.pop(slot, None)
        self._dying.discard(slot)
        return True

    @abc.abstractmethod
    def _remove(self, slot: str) -> bool: ...
