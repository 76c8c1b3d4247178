"""Each job's pace: its account's, times its part of that, times what the account's habits make of it.

An account's jobs at one urgency share one bid for cores, so that neither more jobs nor wider ones bid more.
What a job holds is bid for by its size, so that equal urgencies queue for it in order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from tycoon_broker import pacing
from tycoon_broker.books import Books
from tycoon_broker.habits import Habit, Habits, Purchase, Work
from tycoon_broker.jobs import LiveJob
from tycoon_broker.matching import Shape
from tycoon_core.market import URGENCIES, URGENCY_STEP, Urgency
from tycoon_core.messages.settlement import Standing

_SHORTEST_S, _LONGEST_S = 60, 7 * 86400
"""A job that states no time counts as the longest, so that stating one never costs anything."""


class Appetite(NamedTuple):
    """`width` tasks could run at once. Its bid for what they hold does not cover the `loose_cores`."""

    owner: str
    urgency: Urgency | None
    job: int
    width: int
    held_size: float
    loose_cores: float
    work: Work


def appetite(
    owner: str,
    urgency: Urgency | None,
    shape: Shape,
    width: int,
    tasks: int,
    left_s: float | None,
    job: int = 0,
) -> Appetite:
    """`tasks` are yet to end, each with up to `left_s` to go."""
    size, held = shape.size, shape.held_size
    work = Work(size * tasks, min(max(left_s, _SHORTEST_S), _LONGEST_S) if left_s else _LONGEST_S)
    return Appetite(owner, urgency, job, width, held, (size - held) * width, work)


class _Sharers:
    def __init__(self) -> None:
        self.cores: dict[int, float] = {}
        self.total = 0.0


class Paces:
    def __init__(self, books: Books, standing: Callable[[str], Standing], habits: dict[str, Habit]) -> None:
        self._books, self._standing = books, standing
        self.habits = Habits(habits)
        self._sharers: defaultdict[tuple[str, Urgency | None], _Sharers] = defaultdict(_Sharers)
        self._place_of: dict[int, _Sharers] = {}
        self.noted: dict[int, Appetite] = {}
        """Of each job that is at a host, as last noted."""
        self.unsettled: dict[_Sharers, None] = {}
        """Those that a job has joined or left."""

    def units(self, wants: Appetite) -> float:
        """How many times its account's pace the job bids, before habits."""
        sharers, loose = self._sharers[wants.owner, wants.urgency], wants.loose_cores
        others = max(0.0, sharers.total - sharers.cores.get(wants.job, 0))
        return wants.held_size * wants.width + loose / max(1, loose + others)

    def of(self, wants: Appetite) -> int:
        owner, size = wants.owner, self._books.size
        habits = self.habits.for_urgency(owner, size) * self.habits.for_work(owner, wants.work, size)
        return pacing.pace_micros(self._standing(owner), self.units(wants) * habits)

    def note(self, wants: Appetite, busy: float) -> None:
        """A running job, and the part of its cores that it tries to use."""
        sharers = self._sharers[wants.owner, wants.urgency]
        if self._place_of.get(wants.job) is not sharers:
            self.forget(wants.job)
            self._place_of[wants.job] = sharers
            self.unsettled[sharers] = None
        self.noted[wants.job] = wants
        cores = wants.loose_cores * busy * (wants.urgency is not None)
        sharers.total += cores - sharers.cores.get(wants.job, 0)
        sharers.cores[wants.job] = cores

    def forget(self, job_id: int) -> None:
        if sharers := self._place_of.pop(job_id, None):
            del self.noted[job_id]
            cores = sharers.cores.pop(job_id)
            sharers.total = sharers.total - cores if sharers.cores else 0.0
            self.unsettled[sharers] = None

    def jobs_of(self, owner: str) -> Iterator[int]:
        """Those that are at hosts."""
        for urgency in (None, *URGENCIES):
            yield from self._sharers[owner, urgency].cores

    def take_unsettled(self) -> Iterable[Collection[int]]:
        unsettled, self.unsettled = self.unsettled, {}
        return (sharers.cores.keys() for sharers in unsettled if sharers.total)


def purchase(job: LiveJob, wants: Appetite) -> Purchase | None:
    """What a paced job is paying for now."""
    terms, size = job.record.terms, 0.0
    for attempt in job.attempts.values():
        if (status := attempt.status).paying_micros:
            size += max(status.paid_cores, wants.held_size * bool(status.rent_micros or status.paid_gpus))
    if not size or terms.bid.urgency is None:
        return None
    levels: float = URGENCIES.index(terms.bid.urgency) - 1
    if terms.bid.goal:
        levels = max(-1, math.log((terms.rate_micros + 1) / (terms.pace_micros + 1), URGENCY_STEP))
    return Purchase(terms.owner, size, levels, wants.work)
