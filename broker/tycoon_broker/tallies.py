"""What the unfinished jobs of each team, and of each user in it, have asked for.

A job counts under every name on its team's path, whether or not that team still exists, so that a change of
the teams needs no recount.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tycoon_broker.books import Books
from tycoon_broker.jobs import LiveJob
from tycoon_broker.matching import Shape
from tycoon_broker.teams import NOTHING, Resources
from tycoon_core.messages.teams import lineage
from tycoon_core.money import HOUR_S

CLUSTER = ""
LOAN_S = HOUR_S
"""A protected job that must end within this may borrow a guarantee, as a preemptible one may."""


@dataclass(slots=True)
class Tally:
    """`kept` is what jobs that would not give it back hold."""

    running: int = 0
    waiting: int = 0
    used: Resources = NOTHING
    kept: Resources = NOTHING


class _Entry(NamedTuple):
    task: Resources
    attempts: int


def gives_back(preemptible: bool, limit_s: float | None) -> bool:
    return preemptible or (limit_s is not None and limit_s <= LOAN_S)


class Tallies:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._tallies: defaultdict[tuple[str, str | None], Tally] = defaultdict(Tally)
        self._entries: dict[int, _Entry] = {}

    def of(self, team: str, user: str | None = None) -> Tally:
        """That of `CLUSTER` is whole only for what is held."""
        return self._tallies[team, user]

    def task(self, shape: Shape) -> Resources:
        """A shared card counts by the job's part of the memory of the largest card."""
        gpus: float = shape.gpus
        if shape.gpu_mem_bytes:
            gpus = shape.gpu_mem_bytes / max([shape.gpu_mem_bytes, *+self._books.card_sizes])
        return Resources(shape.cpus, shape.mem_bytes or 0, gpus)

    def next_start(self, job: LiveJob) -> Resources:
        entry = self._entries.get(job.id)
        task = entry.task if entry and entry.attempts else self.task(job.shape)
        return NOTHING.plus(task, job.record.plan.nodes)

    def note(self, job: LiveJob) -> None:
        """Call when a job arrives or ends, and when an attempt does."""
        terms = job.record.terms
        if not (terms.team or terms.mem_bytes or terms.gpus):
            return
        if before := self._entries.pop(job.id, None):
            self._count(job, before, -1)
        if not job.finished:
            task = before.task if before and before.attempts else self.task(job.shape)
            self._entries[job.id] = entry = _Entry(task, len(job.attempts))
            self._count(job, entry, 1)

    def _count(self, job: LiveJob, entry: _Entry, step: int) -> None:
        terms, times = job.record.terms, entry.attempts * step
        keeps = not gives_back(terms.preemptible, terms.limit_s)
        names = lineage(terms.team) if terms.team else []
        for key in [(CLUSTER, None), *((name, user) for name in names for user in (None, terms.owner))]:
            tally = self._tallies[key]
            if not times:
                tally.waiting += step
                continue
            tally.running += step
            # Starting afresh from nothing keeps fractions from leaving a residue.
            tally.used = tally.used.plus(entry.task, times) if tally.running else NOTHING
            tally.kept = tally.kept.plus(entry.task, times * keeps) if tally.running else NOTHING
