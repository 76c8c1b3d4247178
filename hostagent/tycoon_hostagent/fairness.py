"""Corrections from measured use. The kernel only approximates what it is told, so each job carries a lag:
the CPU time that it is owed (or, if negative, has had too much of) next to the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

_AHEAD_CORE_S = 0.1


class Turn(NamedTuple):
    """A job as duty cycling sees it, in cores and core-seconds."""

    target: float
    demand: float
    lag: float


def is_rationed(target: float, demand: float) -> bool:
    return target < demand - 1e-6


def lag_changes(entitled: Sequence[float], used: Sequence[float]) -> list[float]:
    """Entitlements are scaled to what was used in all: CPU lost to other programs is nobody's fault."""
    total = sum(entitled)
    scale = sum(use for due, use in zip(entitled, used, strict=True) if due) / total if total else 0.0
    return [due * scale - use if due else 0.0 for due, use in zip(entitled, used, strict=True)]


def clamp(value: float, limit: float) -> float:
    return max(-limit, min(limit, value))


def choose_runners(capacity: float, jobs: Sequence[Turn]) -> list[bool]:
    """Who runs for the next slice, when all that can be done to a job is to stop it.

    Jobs that get all they want always run, and those furthest behind fill the rest. A job that is well
    ahead may not crowd the cores, since the kernel would then divide them by threads rather than by bids.
    """
    running = [not is_rationed(job.target, job.demand) for job in jobs]
    free = capacity - sum(job.demand for job, runs in zip(jobs, running, strict=True) if runs)
    waiting = [i for i, runs in enumerate(running) if not runs and jobs[i].target]
    for i in sorted(waiting, key=lambda i: -jobs[i].lag):
        crowds = jobs[i].demand > free + 0.5 and free < capacity
        if free > 1e-6 and not (crowds and jobs[i].lag < -_AHEAD_CORE_S):
            running[i] = True
            free -= jobs[i].demand
    return running
