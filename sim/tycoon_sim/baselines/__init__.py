"""The schedulers that the market is compared with. Each is a `Policy`."""

from collections.abc import Callable

from tycoon_sim.baselines.engine import Engine
from tycoon_sim.baselines.rules import Capacity, Fair, Fifo, FreePriorities, OwnOrder
from tycoon_sim.model import Outcome, Workload


def fifo(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    """First come, first served, with EASY backfill."""
    return Engine(workload, Fifo(workload)).run(progress)


def fair(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    """Weighted max-min between users, whose own jobs share equally."""
    return Engine(workload, Fair(workload)).run(progress)


def capacity(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    """Elastic queues with guarantees, each first come, first served within a limit for each user."""
    return Engine(workload, Capacity(workload)).run(progress)


def own_order(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    """Fair share in which each user runs their most urgent job first, and then the least stated work."""
    return Engine(workload, OwnOrder(workload)).run(progress)


def free_priorities(workload: Workload, progress: Callable[[int], None]) -> list[Outcome]:
    """Priorities that cost nothing, so that every job has the highest."""
    return Engine(workload, FreePriorities(workload)).run(progress)
