"""Replays one scenario under each policy and seed, and sums up the figures."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean, stdev
from typing import NamedTuple

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.market import URGENCIES
from tycoon_sim import baselines, market, traces
from tycoon_sim.metrics import measure
from tycoon_sim.model import WORTH, Policy
from tycoon_sim.parallel import Progress, run_all
from tycoon_sim.workload import URGENCY_PERCENTS, Scenario, capacity, prepare


class Contender(NamedTuple):
    replay: Policy
    about: str


POLICIES: Mapping[str, Contender] = {
    "market": Contender(market.replay, "Tycoon's own auction, placement and pacing. Users state an urgency."),
    "fifo": Contender(baselines.fifo, "First come, first served, with EASY backfill."),
    "fair": Contender(baselines.fair, "Users get equal shares, and a user's jobs share equally."),
    "capacity": Contender(
        baselines.capacity, "Elastic queues with guarantees, oldest job first, user limits."
    ),
    "own-order": Contender(baselines.own_order, "Fair share, with each user's most urgent job first."),
    "free-priorities": Contender(
        baselines.free_priorities, "Priority costs nothing, so all claim the highest."
    ),
}
DEFAULT_SEEDS = 3
MAX_SEEDS = 100
MAX_PROCESSES = 256


class Figure(msgspec.Struct):
    mean: float
    spread: float | None
    """The standard deviation over seeds, if there are several."""
    runs: list[float]
    times_market: float | None = None


class Comparison(msgspec.Struct):
    trace: str
    format: str
    jobs: int
    users: int
    hosts: int
    cores: float
    mem_bytes: float
    gpus: float
    load: float | None
    seeds: list[int]
    notes: list[str]
    skipped: list[traces.Skipped]
    policies: dict[str, dict[str, Figure]]
    """Each policy's figures: those of `Metrics`, `replay_s`, and such as `low_mean_s` for each urgency."""


def simulate(
    trace: str | os.PathLike[str] | None = None,
    nodes: str | os.PathLike[str] | None = None,
    *,
    policies: Sequence[str] = tuple(POLICIES),
    seeds: int = DEFAULT_SEEDS,
    seed: int = 1,
    load: float | None = None,
    jobs: int | None = None,
    hosts: int | None = None,
    pool: traces.Pool | None = None,
    processes: int | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> Comparison:
    """Compare `policies` on a trace, or on a generated one, over `seeds` seeds that count up from `seed`.

    `progress` is told which part of all the replays is done.
    """
    if unknown := [name for name in policies if name not in POLICIES] if policies else [""]:
        raise InvalidInput(f"{unknown[0]!r} is not a policy.", f"Choose from {', '.join(POLICIES)}.")
    for what, count, most in ("seeds", seeds, MAX_SEEDS), ("processes", processes, MAX_PROCESSES):
        if count is not None and not 1 <= count <= most:
            raise InvalidInput(f"The number of {what} must be between 1 and {most}.")
    source = traces.generate(seed, jobs, pool) if trace is None else traces.read(trace, nodes, pool)
    scenario = prepare(source, load=load, hosts=hosts, jobs=jobs)
    names, drawn = [name for name in POLICIES if name in policies], [*range(seed, seed + seeds)]
    tasks = [partial(_replay, scenario, POLICIES[name].replay, each) for name in names for each in drawn]
    runs = run_all(
        tasks,
        processes or len(os.sched_getaffinity(0)),
        lambda ended: progress(ended / (len(tasks) * len(scenario.jobs))),
    )
    results = {name: _sum_up(runs[at * seeds : (at + 1) * seeds]) for at, name in enumerate(names)}
    for figures in results.values():
        for name, base in results.get("market", {}).items():
            if name in figures and base.mean:
                figures[name].times_market = figures[name].mean / base.mean
    return Comparison(
        source.name,
        source.format,
        len(scenario.jobs),
        len({job.user for job in scenario.draw(seed).jobs}),
        len(scenario.hosts),
        *capacity(scenario.hosts),
        scenario.load,
        drawn,
        [_urgency_note(), *scenario.notes],
        [*scenario.skipped],
        results,
    )


def _urgency_note() -> str:
    percents, worths = "/".join(map(str, URGENCY_PERCENTS)), "/".join(map(str, WORTH.values()))
    return f"Urgencies are drawn from the seed: {'/'.join(URGENCIES)} at {percents}%, weighing {worths}."


def _replay(scenario: Scenario, policy: Policy, seed: int, progress: Progress) -> dict[str, float]:
    workload, began = scenario.draw(seed), time.process_time()
    outcomes = policy(workload, progress)
    replay_s = time.process_time() - began
    progress(len(outcomes))
    figures = msgspec.to_builtins(measure(workload, outcomes)) | {"replay_s": replay_s}
    for urgency, delays in figures.pop("by_urgency").items():
        figures |= {f"{urgency}_{name}": value for name, value in delays.items()}
    return {name: value for name, value in figures.items() if value is not None}


def _sum_up(runs: Sequence[Mapping[str, float]]) -> dict[str, Figure]:
    """A seed that lacks a figure, as when it drew no critical job, does not count towards it."""
    values = {name: [run[name] for run in runs if name in run] for run in runs for name in run}
    return {
        name: Figure(fmean(all_), stdev(all_) if all_[1:] else None, all_) for name, all_ in values.items()
    }
