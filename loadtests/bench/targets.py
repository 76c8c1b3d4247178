"""The targets, each as a figure worked out from one row's trials. One that lacks a trial has no figure."""

import operator
import statistics
from collections.abc import Callable
from typing import NamedTuple

from .rows import LOADS

TASK_RUNNERS = ("ray", "dask", "hyperqueue")
AT_LEAST, AT_MOST, UNDER = "at least", "at most", "under"
HOLDS = {AT_LEAST: operator.ge, AT_MOST: operator.le, UNDER: operator.lt}


def p99(samples):
    return statistics.quantiles(samples, n=100, method="inclusive")[-1]


class Figures:
    """A row's medians, by contender and series. Without a name, that is the contender's first series."""

    def __init__(self, trials):
        self._trials = trials

    def samples(self, contender="tycoon", name=None):
        series = self._trials[contender]["series"]
        return series[name or next(iter(series))]["samples"]

    def __call__(self, contender="tycoon", name=None):
        return statistics.median(self.samples(contender, name))

    def above_floor(self, contender="tycoon"):
        return self(contender) - self(contender, "floor")

    def over_floor(self, name=None):
        return self("tycoon", name) / self("tycoon", "floor")


class Target(NamedTuple):
    row: str
    what: str
    relation: str
    bound: float
    work_out: Callable
    unit: str = "x"

    def figure(self, rows):
        try:
            return self.work_out(Figures(rows[self.row]))
        except (KeyError, statistics.StatisticsError):
            return None

    def is_met(self, figure):
        return HOLDS[self.relation](figure, self.bound)


def ours(name):
    return lambda of: of("tycoon", name)


def over_floor(name, factor=1):
    return lambda of: factor * of.over_floor(name)


TARGETS = [
    Target("urgent", "Urgent start: sooner than `srun`", AT_LEAST, 4, lambda of: of("slurm") / of()),
    Target(
        "start",
        "Idle start: time above the floor, against the best of Ray, Dask and HyperQueue",
        AT_MOST,
        0.5,
        lambda of: of.above_floor() / min(map(of.above_floor, TASK_RUNNERS)),
    ),
    Target(
        "array", "Array: against the best of those", AT_LEAST, 2, lambda of: of() / max(map(of, TASK_RUNNERS))
    ),
    Target("map", "`Executor.map`: against Dask", AT_LEAST, 2, lambda of: of() / of("dask")),
    Target("bid", "Bid: sooner than Slurm suspends a job", AT_LEAST, 10, lambda of: of("slurm") / of()),
    Target("bid", "Bid: p99 against the median", AT_MOST, 5, lambda of: p99(of.samples()) / of()),
    Target(
        "rest-bids", "REST bids: against a bare handler", AT_LEAST, 25, over_floor("at the host", 100), "%"
    ),
    Target("transfers", "Transfers: against a loop of scripts", AT_LEAST, 2, over_floor("single")),
    Target("transfers", "Batched transfers: against that loop", AT_LEAST, 5, over_floor("batched")),
    *(
        Target("commands", f"`tycoon {name}`: against `python -c pass`", AT_MOST, 6, over_floor(name))
        for name in ("submit", "bid", "show")
    ),
    Target("idle", "Idle memory: against Dask", UNDER, 1, lambda of: of() / of("dask")),
    Target("idle", "Idle CPU, of one core", UNDER, 0.5, ours("CPU"), "%"),
    Target("idle", "Memory for each running job", UNDER, 2, ours("memory for each job"), " MiB"),
    *(
        Target("speed", f"CPU-bound: {what} against bare, {load}", AT_LEAST, 99, ours(f"{what}, {load}"), "%")
        for load in LOADS
        for what in ("work", "CPU time")
    ),
]
