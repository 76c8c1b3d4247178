"""The broker's own decision code, with no socket, disk or clock, and what an honest user submits to it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import msgspec

from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.planner import Planner
from tycoon_broker.records import Records
from tycoon_broker.roster import Roster
from tycoon_broker.solver.problem import LIMIT_S, WINDOW
from tycoon_broker.solver.solving import solve
from tycoon_core.messages.settlement import Standing
from tycoon_core.messages.specs import JobSpec
from tycoon_core.service.store import Store
from tycoon_sim.market.hosts import CARD_BYTES, MODEL_LABEL
from tycoon_sim.model import Host, Job


class NoStore:
    """Keeps nothing, and holds follow-ups back until `sync`, as a disk would."""

    def __init__(self) -> None:
        self._follow_ups: deque[Callable[[], None]] = deque()
        self.then = self._follow_ups.append

    def write(self, *words: object) -> None:
        pass

    def sync(self) -> None:
        while self._follow_ups:
            self._follow_ups.popleft()()


def plan_now(planner: Planner, window: float = WINDOW, limit_s: float = LIMIT_S) -> float:
    """One cycle, in no simulated time. Returns the seconds spent in the solver."""
    snapshot = planner.snapshot()
    deque(snapshot.steps(planner.waiting()), maxlen=0)
    snapshot.problem.window, snapshot.problem.limit_s = window, limit_s
    plan = solve(snapshot.problem, time.monotonic)
    deque(planner.apply(snapshot, plan), maxlen=0)
    return plan.solver_s


class Broker:
    def __init__(self, standing: Callable[[str], Standing], clock: Callable[[], float]) -> None:
        self.store = NoStore()
        self.records = Records(cast(Store, self.store))
        self.life = Lifecycle(self.records, standing, clock)
        self.roster = Roster(self.life, clock)
        self.dispatcher = Dispatcher(self.life, self.roster)
        self.planner = Planner(self.life)

    def pass_time(self, seconds: float) -> None:
        """Stands for all the ticks of a stretch in which no rent has changed.

        A single tick takes a long gap for a clock that jumped, so the going prices are given the gap here.
        """
        prices = self.records.going_prices
        after = msgspec.structs.replace(prices)
        after.observe((job for job in self.life.watched.values() if job.shape.holds), seconds)
        self.dispatcher.on_tick()
        for field, price in msgspec.structs.asdict(after).items():
            setattr(prices, field, price)


class Specs:
    """Card models are numbered, since a trace's names for them need not be valid labels."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        models = sorted({host.gpu_model for host in hosts})
        self.models = {model: f"model{number}" for number, model in enumerate(models)}

    def of(self, job: Job) -> JobSpec:
        spec = JobSpec(command=["job"], urgency=job.claim or job.urgency)
        # Set after the checks, whose ranges are for one machine: a trace's host may be a whole cluster.
        spec.cpus, spec.time_s, spec.mem_bytes = job.cpus, job.limit_s, job.mem_bytes or None
        if job.gpu_part < 1:
            spec.gpu_mem_bytes = max(1, int(job.gpu_part * CARD_BYTES))
        else:
            spec.gpus = job.gpus
        if spec.cards and job.gpu_models:
            models = sorted(self.models[model] for model in job.gpu_models & self.models.keys())
            spec.require = f"{MODEL_LABEL} in ({','.join(models)})"
        return spec
