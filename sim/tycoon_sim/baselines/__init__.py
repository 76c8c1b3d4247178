"""The schedulers that the market is compared with. Each is a `Policy`."""

from collections.abc import Callable

from tycoon_sim.baselines.engine import Engine
from tycoon_sim.baselines.rules import Capacity, Fair, Fifo, FreePriorities, OwnOrder
from tycoon_sim.model import Outcome, Workload


def fifo(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    return Engine(workload, Fifo(workload)).run(progress)


def fair(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    return Engine(workload, Fair(workload)).run(progress)


def capacity(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    return Engine(workload, Capacity(workload)).run(progress)


def own_order(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    return Engine(workload, OwnOrder(workload)).run(progress)


def free_priorities(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    return Engine(workload, FreePriorities(workload)).run(progress)
