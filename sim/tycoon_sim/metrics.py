"""What a replay is judged by. A job's delay is its end less its submission less its time at full speed."""

import math
from collections.abc import Sequence
from statistics import fmean

import msgspec

from tycoon_core.market import URGENCIES, Urgency, job_size
from tycoon_sim.model import WORTH, Job, Outcome, Workload
from tycoon_sim.workload import capacity, demand, work

URGENT: tuple[Urgency, ...] = ("high", "critical")


class Delays(msgspec.Struct):
    """Of the jobs at one urgency. A wait is the time before a job starts at any speed."""

    mean_s: float
    p95_s: float
    wait_s: float


class Metrics(msgspec.Struct):
    """Rates are parts of the whole cluster, from the first submission to the last end."""

    weighted_delay_s: float
    """Weighted by `WORTH`."""
    size_weighted_delay_s: float
    """Weighted by `WORTH` times the job's work: its size times its time at full speed."""
    mean_delay_s: float
    by_urgency: dict[Urgency, Delays]
    urgent_wait_s: float | None
    utilisation: float
    """Of the cores."""
    gpu_allocation: float | None
    gpu_allocation_contended: float | None
    """While a job waited for a card."""


def delay_s(job: Job, outcome: Outcome) -> float:
    return max(0.0, outcome.end_s - job.submit_s - job.run_s)


def measure(workload: Workload, outcomes: Sequence[Outcome]) -> Metrics:
    jobs = workload.jobs
    delays = [delay_s(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]
    waits = [outcome.start_s - job.submit_s for job, outcome in zip(jobs, outcomes, strict=True)]
    by_urgency = {}
    for urgency in URGENCIES:
        if chosen := [at for at, job in enumerate(jobs) if job.urgency == urgency]:
            ranked = sorted(delays[at] for at in chosen)
            p95_s = ranked[math.ceil(0.95 * len(ranked)) - 1]
            by_urgency[urgency] = Delays(fmean(ranked), p95_s, fmean(waits[at] for at in chosen))
    urgent = [wait for job, wait in zip(jobs, waits, strict=True) if job.urgency in URGENT]
    sizes = [job_size(job.cpus, job.mem_bytes, job.gpus) * job.run_s * WORTH[job.urgency] for job in jobs]
    cores, _, gpus = capacity(workload.hosts)
    span_s = max(outcome.end_s for outcome in outcomes)
    card_s, contended_card_s, contended_s = _card_time(jobs, outcomes)
    return Metrics(
        weighted_delay_s=fmean(delays, [WORTH[job.urgency] for job in jobs]),
        size_weighted_delay_s=fmean(delays, sizes),
        mean_delay_s=fmean(delays),
        by_urgency=by_urgency,
        urgent_wait_s=fmean(urgent) if urgent else None,
        utilisation=work(jobs)[0] / (cores * span_s),
        gpu_allocation=card_s / (gpus * span_s) if gpus else None,
        gpu_allocation_contended=contended_card_s / (gpus * contended_s) if contended_s else None,
    )


def _card_time(jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> tuple[float, float, float]:
    """Card-seconds held in all, those held while a job waited for a card, and for how long one did."""
    steps: list[tuple[float, float, int]] = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        if cards := demand(job)[2]:
            steps += (job.submit_s, 0, 1), (outcome.start_s, cards, -1), (outcome.end_s, -cards, 0)
    card_s = contended_card_s = contended_s = held = last_s = 0.0
    waiting = 0
    for now_s, more_held, more_waiting in sorted(steps):
        card_s += held * (now_s - last_s)
        if waiting > 0:
            contended_card_s += held * (now_s - last_s)
            contended_s += now_s - last_s
        last_s, held, waiting = now_s, held + more_held, waiting + more_waiting
    return card_s, contended_card_s, contended_s
