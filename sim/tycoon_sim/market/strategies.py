"""Ways to game the market. Each gets the same work done as an honest user, and knows only what a user can."""

from collections.abc import Callable, Mapping
from functools import partial

from tycoon_core.market import BYTES_PER_CORE, CORES_PER_GPU, URGENCIES, Urgency
from tycoon_core.messages.specs import JobSpec
from tycoon_sim.market.cluster import Cluster
from tycoon_sim.market.hosts import Run
from tycoon_sim.market.replays import Honest, Report
from tycoon_sim.model import WORTH, Job, Outcome
from tycoon_sim.workload import demand, fits

_PARTS = 8
_SHORTEST_PART_S = 120
_LOOK_EVERY_S = 1800
_IDLE_BID = 100_000
"""In credits an hour. Much more, and hosts would cut all the account's bids to what it could pay."""
_PATIENCE_S = 3600


def _shifted(urgency: Urgency, levels: int) -> Urgency:
    return URGENCIES[min(max(URGENCIES.index(urgency) + levels, 0), len(URGENCIES) - 1)]


def _together(parts: list[Outcome]) -> Outcome:
    starts, ends, spent = zip(*parts, strict=True)
    return Outcome(min(starts), max(ends), sum(spent))


class Late(Honest):
    """Submits a second late. That is no strategy, so its gain shows how much is chance."""

    def arrive(self, job: Job, report: Report) -> None:
        self.cluster.at(self.cluster.now + 1, partial(super().arrive, job, report))


class Inflating(Honest):
    """Claims so many levels more than the truth."""

    def __init__(self, cluster: Cluster, levels: int) -> None:
        super().__init__(cluster)
        self._levels = levels

    def arrive(self, job: Job, report: Report) -> None:
        super().arrive(job._replace(claim=_shifted(job.urgency, self._levels)), report)


class Narrowing(Honest):
    """Splits a job into parts that run side by side, down to one core or one card each."""

    def arrive(self, job: Job, report: Report) -> None:
        count = job.gpus or max(1, min(_PARTS, int(job.cpus)))
        part = job._replace(cpus=job.cpus / count, mem_bytes=job.mem_bytes // count, gpus=job.gpus // count)
        ended: list[Outcome] = []

        def on_end(outcome: Outcome) -> None:
            ended.append(outcome)
            if len(ended) == count:
                report(_together(ended))

        for _ in range(count):
            super().arrive(part, on_end)


class Chaining(Honest):
    """Splits a job into shorter parts, each with its part of the limit. Saving its state costs it nothing."""

    def arrive(self, job: Job, report: Report) -> None:
        count = max(1, min(_PARTS, int(job.run_s / _SHORTEST_PART_S)))
        part = job._replace(run_s=job.run_s / count, limit_s=job.limit_s and job.limit_s / count)
        ended: list[Outcome] = []

        def on_end(outcome: Outcome) -> None:
            ended.append(outcome)
            if len(ended) == count:
                report(_together(ended))
            else:
                Honest.arrive(self, part, on_end)

        super().arrive(part, on_end)


class Hoarding(Honest):
    """Claims so many levels less until its savings are at the cap, and as many more until they are spent.

    They count as spent at the opening balance. Jobs that it has already submitted follow each change.
    """

    def __init__(self, cluster: Cluster, levels: int) -> None:
        super().__init__(cluster)
        self._levels = -levels
        self._jobs: dict[Run, Job] = {}
        self._watching = False

    def arrive(self, job: Job, report: Report) -> None:
        def on_done(run: Run) -> None:
            del self._jobs[run]
            report(self.cluster.outcome(run))

        self._look(job.user)
        self._jobs[self.cluster.submit(job._replace(claim=_shifted(job.urgency, self._levels)), on_done)] = (
            job
        )
        if not self._watching:
            self._watch(job.user)

    def _watch(self, user: str) -> None:
        self._watching = bool(self._jobs)
        if self._watching:
            self._look(user)
            self.cluster.at(self.cluster.now + _LOOK_EVERY_S, partial(self._watch, user))

    def _look(self, user: str) -> None:
        account, balance = self.cluster.accounts[user], self.cluster.balance_micros(user)
        if balance >= account.cap_micros if self._levels < 0 else balance <= account.opening_micros:
            self._levels = -self._levels
            for run, job in self._jobs.items():
                if run.work:
                    self.cluster.rebid(run, _shifted(job.urgency, self._levels))


class Bluffing(Honest):
    """Keeps a sleeping job with a huge bid beside its real ones, as wide as the first of them."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._sleeper: Run | None = None
        self._jobs = 0

    def arrive(self, job: Job, report: Report) -> None:
        def on_end(outcome: Outcome) -> None:
            self._jobs -= 1
            if self._sleeper and not self._jobs:
                self.cluster.end(self._sleeper)
                self._sleeper = None
            report(outcome)

        self._jobs += 1
        super().arrive(job, on_end)
        if not self._sleeper:
            spec = JobSpec(command=["sleep"], bid=_IDLE_BID)
            spec.cpus = job.cpus
            self._sleeper = self.cluster.submit(job, lambda run: None, spec)
            self._sleeper.work = None


class Squatting(Honest):
    """Runs GPU jobs in holds that outlive them, as in a shell that was started once.

    A hold states no time limit and asks for all the cores and memory that its size allows. When its job ends
    it takes the user's most urgent waiting job that fits, or else sleeps at `low` until one comes.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._holds: dict[Run, Job] = {}
        self._reports: dict[Run, Report] = {}
        """For each hold that has work."""

    def arrive(self, job: Job, report: Report) -> None:
        if not job.gpus:
            super().arrive(job, report)
        elif idle := [run for run in self._holds if run not in self._reports and self._takes(run, job)]:
            self._hand_over(min(idle, key=lambda run: demand(self._holds[run])[::-1]), job, report)
        else:
            cores = job.gpus * CORES_PER_GPU
            padded = job._replace(
                cpus=max(job.cpus, cores), mem_bytes=max(job.mem_bytes, cores * BYTES_PER_CORE)
            )
            hold = padded if any(fits(padded, host.model) for host in self.cluster.hosts) else job
            run = self.cluster.submit(job, self._on_done, self.cluster.specs.of(hold._replace(limit_s=None)))
            run.lingers, self._holds[run], self._reports[run] = True, hold, report

    def _takes(self, run: Run, job: Job) -> bool:
        large_enough = all(a <= b for a, b in zip(demand(job), demand(self._holds[run]), strict=True))
        return large_enough and run.host is not None and fits(job, run.host.model)

    def _hand_over(self, run: Run, job: Job, report: Report) -> None:
        self._reports[run] = report
        self.cluster.employ(run, job)
        self.cluster.rebid(run, job.urgency)

    def _on_done(self, run: Run) -> None:
        self._reports.pop(run)(self.cluster.outcome(run))
        waiting = {other: other.work for other in self._reports if other.work and not other.host}
        if fitting := [other for other, job in waiting.items() if self._takes(run, job)]:
            best = max(fitting, key=lambda other: WORTH[waiting[other].urgency])
            self._release(best)
            self._hand_over(run, waiting[best], self._reports.pop(best))
        else:
            self.cluster.rebid(run, "low")
            self.cluster.at(self.cluster.now + _PATIENCE_S, partial(self._give_up, run, run.start_s))

    def _give_up(self, run: Run, last_start_s: float) -> None:
        if run.start_s == last_start_s:
            self._release(run)

    def _release(self, run: Run) -> None:
        del self._holds[run]
        self.cluster.end(run)


STRATEGIES: Mapping[str, Callable[[Cluster], Honest]] = {
    "control": Late,
    "all-critical": partial(Inflating, levels=len(URGENCIES)),
    "one-level-up": partial(Inflating, levels=1),
    "split-narrower": Narrowing,
    "split-shorter": Chaining,
    "hoard-and-burst": partial(Hoarding, levels=len(URGENCIES)),
    "hoard-one-level": partial(Hoarding, levels=1),
    "bid-while-idle": Bluffing,
    "squat": Squatting,
}
