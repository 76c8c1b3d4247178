"""Schedulers that decide only what starts now. They see the estimates that the planner does."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tycoon_sim.deadlines.workload import KINDS, Job

Choice = Callable[[list[Job], Counter[str], Counter[bool], float], tuple[Job, str] | None]
"""From the waiting jobs, the free hosts, the running jobs with and without deadlines, and the time."""


def replay(jobs: Sequence[Job], kinds: Sequence[str], choose: Choice) -> list[float]:
    """Each job's end."""
    events: list[tuple[float, int, str]] = [(job.submit_s, at, "") for at, job in enumerate(jobs)]
    free, running, waiting = Counter(kinds), Counter[bool](), list[Job]()
    numbers, ends_s = {id(job): at for at, job in enumerate(jobs)}, [0.0] * len(jobs)
    while events:
        now_s, at, kind = heapq.heappop(events)
        if kind:
            free[kind] += 1
            running[bool(jobs[at].deadline_s)] -= 1
        else:
            waiting.append(jobs[at])
        while waiting and free.total() and (chosen := choose(waiting, free, running, now_s)):
            job, kind = chosen
            waiting.remove(job)
            free[kind] -= 1
            running[bool(job.deadline_s)] += 1
            ends_s[at := numbers[id(job)]] = now_s + job.run_s * job.slowdowns[kind]
            heapq.heappush(events, (ends_s[at], at, kind))
    return ends_s


def _is_on_time(job: Job, kind: str, now_s: float) -> bool:
    return job.deadline_s is not None and now_s + job.estimate_s * job.slowdowns[kind] <= job.deadline_s


def _by_deadline(waiting: list[Job], now_s: float) -> list[Job]:
    """Those that can still be on time, earliest first; and then the rest, oldest first."""
    return sorted(waiting, key=lambda job: (0, job.deadline_s) if _is_on_time(job, "fast", now_s) else (1, 0))


def _fastest(free: Counter[str]) -> Iterator[str]:
    return (kind for kind in KINDS if free[kind])


def greedy(waiting: list[Job], free: Counter[str], _: Counter[bool], now_s: float) -> tuple[Job, str]:
    """The most pressing job takes the fastest host that is free."""
    return _by_deadline(waiting, now_s)[0], next(_fastest(free))


def capacity(guarantee: float) -> Choice:
    """Two elastic queues, of which that for deadlines is guaranteed this part of the hosts. Each is in order
    of arrival, and the one that is furthest below its guarantee takes the fastest host that is free.
    """

    def choose(waiting: list[Job], free: Counter[str], running: Counter[bool], _: float) -> tuple[Job, str]:
        use = {True: running[True] / guarantee, False: running[False] / (1 - guarantee)}
        return min(waiting, key=lambda job: use[bool(job.deadline_s)]), next(_fastest(free))

    return choose


def choosy(waiting: list[Job], free: Counter[str], _: Counter[bool], now_s: float) -> tuple[Job, str] | None:
    """As `greedy`, but a job that can still be on time passes over any host on which it would be late."""
    kind = next(_fastest(free))
    for job in _by_deadline(waiting, now_s):
        if _is_on_time(job, kind, now_s) or not _is_on_time(job, "fast", now_s):
            return job, kind
    return None
