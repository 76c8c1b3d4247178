"""What the agent asks of a driver. Every method is safe to repeat, and safe on a slot that is gone."""

import abc
from collections.abc import Mapping
from typing import ClassVar, Protocol

from tycoon_core.errors import InvalidInput
from tycoon_hostagent import procfs
from tycoon_hostagent.demand import DemandWatch


class Unsupported(InvalidInput):
    code = "driver_unsupported"


class Share(Protocol):
    """`cores` is what the job should get of the `demand` it has; `weight` is in proportion to the others'."""

    cores: float
    demand: float
    weight: float


class Driver(abc.ABC):
    """A slot holds all the processes of one job. It is made ahead of need, so it has a name of its own."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self.roots: list[str] = []
        """Where the slots live. A restarted agent passes these back to find them again."""
        self._watches: dict[str, DemandWatch] = {}

    @abc.abstractmethod
    def create(self, slot: str) -> list[str]:
        """Make a slot. A process enters it by writing `0` to each of the returned files."""

    @abc.abstractmethod
    def adopt(self, slot: str, marks: Mapping[bytes, bytes], pid: int, keeper_pid: int | None) -> None:
        """Learn a job's first process. `marks` are variables that only its processes have.

        Without a keeper to vouch for it, the pid may have been reused.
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

    @abc.abstractmethod
    def close(self) -> None:
        """Leave running jobs unhindered, and remove whatever no job needs."""

    def demand(self, slot: str, used_ns: int, elapsed_s: float) -> float:
        """Cores that the job has tried to use since the last call."""
        return self._watches.setdefault(slot, DemandWatch()).sample(self.threads(slot), used_ns, elapsed_s)

    def signal(self, slot: str, signal: int) -> None:
        procfs.signal_all(self.pids(slot), signal)

    def remove(self, slot: str) -> bool:
        """Remove the slot if it is empty, and say whether it is gone."""
        self._watches.pop(slot, None)
        return True
