"""A made-up cluster of one-card hosts in three kinds, and jobs that gain unequally from the faster ones."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from tycoon_sim.traces.generated import user_weights

KINDS = {"fast": 0.25, "medium": 0.25, "slow": 0.5}
"""Each kind's part of the hosts."""
_TRAITS = {(1, 2, 4): 40, (1, 1.5, 2.5): 30, (1, 1.1, 1.2): 30}
"""Slowdowns on the three kinds, and the percentage of jobs that have them."""
_USERS = 20
_MEDIAN_S = 1200
_WITH_DEADLINE = 0.5
_SLACK = (1.5, 5)
"""A deadline leaves so many times the job's true time on a fast host."""


class Job(NamedTuple):
    """It takes `run_s` on a fast host. Schedulers see only `estimate_s`."""

    user: str
    submit_s: float
    run_s: float
    estimate_s: float
    slowdowns: Mapping[str, float]
    deadline_s: float | None


class Score(NamedTuple):
    """`delay_s` is that of best-effort jobs, beyond their time on a fast host."""

    missed: float
    delay_s: float


def kinds_of(hosts: int) -> list[str]:
    return [kind for kind, part in KINDS.items() for _ in range(round(hosts * part))]


def generate(seed: int, hosts: int, count: int, load: float, error: tuple[float, float]) -> list[Job]:
    """Each estimate is the truth times a factor within `error`. At a `load` of 1, hosts that took the jobs
    as they came would just keep up.
    """
    draw, errors, now_s, jobs = random.Random(seed), random.Random(f"errors {seed}"), 0.0, []
    for _ in range(count):
        [user], [trait] = (
            draw.choices(range(_USERS), user_weights(_USERS)),
            draw.choices([*_TRAITS], [*_TRAITS.values()]),
        )
        run_s = min(draw.lognormvariate(math.log(_MEDIAN_S), 0.7), 8 * _MEDIAN_S)
        slack = draw.uniform(*_SLACK) if draw.random() < _WITH_DEADLINE else None
        slowdowns = dict(zip(KINDS, trait, strict=True))
        jobs.append(Job(f"user{user}", now_s, run_s, run_s * errors.uniform(*error), slowdowns, slack))
        now_s += draw.expovariate(1)
    per_s = sum(
        hosts * part / fmean(job.run_s * job.slowdowns[kind] for job in jobs) for kind, part in KINDS.items()
    )
    scale = count / (per_s * load * now_s)
    return [
        job._replace(
            submit_s=(at_s := job.submit_s * scale),
            deadline_s=job.deadline_s and at_s + job.deadline_s * job.run_s,
        )
        for job in jobs
    ]


def score(jobs: Sequence[Job], ends_s: Sequence[float]) -> Score:
    pairs = list(zip(jobs, ends_s, strict=True))
    return Score(
        fmean(end_s > job.deadline_s for job, end_s in pairs if job.deadline_s),
        fmean(end_s - job.submit_s - job.run_s for job, end_s in pairs if not job.deadline_s),
    )
