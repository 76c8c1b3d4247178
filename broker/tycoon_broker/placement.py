"""Which waiting job goes to which host, without asking any question twice.

Jobs that are alike form a group, which remembers its verdict on each host. A pass looks only at hosts that
have changed since, and of those only at the ones whose change could alter the verdict. Its placements are
those of a scan of every host.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tycoon_broker.books import Books, Family, HostBook
from tycoon_broker.matching import Matcher, Shape
from tycoon_broker.prospects import Prospect, least_bid, prospect, reaches
from tycoon_core.messages.advice import SchedulerCounts

_IDLE_GROUPS = 64
"""Groups are kept for a while after their last job, since the next one is often alike."""


class Kind(NamedTuple):
    """All that placement looks at. If the first job of a kind must wait, all must.

    `bidder` is equal for jobs that always bid the same. An array is a kind of its own.
    """

    shape: Shape
    bidder: Hashable
    prefer: str = ""
    family: Family | None = None
    most_together: int = 0
    array: int | None = None

    def is_crowded(self, books: Books, value: str) -> bool:
        return self.family is not None and books.crowds[self.family, value] >= self.most_together

    def crowds(self, books: Books, book: HostBook) -> bool:
        """Whether one more at this host would break the spread limit."""
        return self.family is not None and self.is_crowded(books, book.labels[self.family.label])


class Group:
    """Waiting jobs in order of arrival. Each open host that suits them is in one of three collections."""

    def __init__(self, kind: Kind, books: Books, matcher: Matcher, counts: SchedulerCounts) -> None:
        self.kind = kind
        self.jobs: OrderedDict[int, None] = OrderedDict()
        self._books, self._matcher, self._counts = books, matcher, counts
        self._matches = matcher.matches(kind.shape)
        self._seen = 0
        self._bid = 0.0
        self._fits: dict[str, Prospect] = {}
        self._full: dict[str, float] = {}
        """For each, a bid below which it stays full."""
        self._crowded: dict[str, str] = {}
        """For each, its value of the label to spread by."""
        self._ranking: list[Prospect] = []
        self._cheapest_full = math.inf
        self._crowds: dict[str, set[str]] = {}

    def best_host(self, bid_micros: float) -> HostBook | None:
        before, self._bid = self._bid, bid_micros
        stale = self._reopened_by_bid(before) if bid_micros != before else set()
        if self._seen != self._books.clock:
            stale.update(self._reopened_by_changes())
        for name in stale:
            self._examine(name)
        while self._ranking:
            best = self._ranking[0]
            if self._fits.get(best.host) is best:
                book = self._books.hosts.get(best.host)
                if book and book.open and not self._is_crowded(book):
                    return book
                del self._fits[best.host]
            heapq.heappop(self._ranking)
        return None

    def _reopened_by_bid(self, before: float) -> set[str]:
        bid, cpus = self._bid, self.kind.shape.cpus
        # A host where both bids buy all the job's CPUs has the same price for both.
        stale = {
            name
            for name, fit in self._fits.items()
            if fit.cores < cpus or min(bid, before) <= fit.price_micros * cpus
        }
        if reaches(bid, self._cheapest_full):
            stale.update(name for name, least in self._full.items() if reaches(bid, least))
            rest = (least for name, least in self._full.items() if name not in stale)
            self._cheapest_full = min(rest, default=math.inf)
        return stale

    def _reopened_by_changes(self) -> Iterator[str]:
        suited, seen, counts = self._matcher.update(self._matches).cores, self._seen, self._counts
        self._seen = self._books.clock
        for book in self._books.changed_since(seen):
            name = book.name
            if name not in suited:
                self._forget(name)
                counts.skipped_mismatch += 1
            elif book.renewed_at > seen:
                yield name
            elif name in self._crowded or (
                name in self._full and book.eased_at <= seen and not book.demands_of(self.kind.array)
            ):
                counts.skipped_blocked += 1
            else:
                yield name
        for value in [value for value in self._crowds if not self.kind.is_crowded(self._books, value)]:
            yield from self._crowds.pop(value)

    def _forget(self, name: str) -> None:
        for verdicts in (self._fits, self._full, self._crowded):
            verdicts.pop(name, None)

    def _examine(self, name: str) -> None:
        self._forget(name)
        book, kind = self._books.hosts.get(name), self.kind
        if not (book and book.open and name in self._matches.cores) or self._is_crowded(book):
            return
        self._counts.examined += 1
        if not reaches(self._bid, least := least_bid(book, kind.shape.cpus, kind.array)):
            self._full[name], self._cheapest_full = least, min(least, self._cheapest_full)
            return
        self._fits[name] = fit = prospect(book, self._bid, kind.shape.cpus, kind.prefer, kind.array)
        heapq.heappush(self._ranking, fit)
        if len(self._ranking) > 2 * len(self._fits) + 16:  # Most of it is verdicts that have been replaced.
            self._ranking = sorted(self._fits.values())

    def _is_crowded(self, book: HostBook) -> bool:
        """If so, set the host aside until its crowd has thinned."""
        if crowded := self.kind.crowds(self._books, book):
            self._crowded[book.name] = value = book.labels[self.kind.shape.spread_label]
            self._crowds.setdefault(value, set()).add(book.name)
        return crowded


class Queue:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._counts = SchedulerCounts()
        self.matcher = Matcher(books, self._counts)
        self._groups: dict[Kind, Group] = {}
        self._idle: OrderedDict[Kind, Group] = OrderedDict()
        self._group_of: dict[int, Group] = {}

    @property
    def counts(self) -> SchedulerCounts:
        self._counts.groups, self._counts.waiting_jobs = len(self._groups), len(self._group_of)
        return self._counts

    def put(self, job_id: int, kind: Kind) -> None:
        if (group := self._group_of.get(job_id)) and group.kind == kind:
            return
        self.discard(job_id)
        if kind not in self._groups:
            idle = self._idle.pop(kind, None)
            self._groups[kind] = idle or Group(kind, self._books, self.matcher, self._counts)
        group = self._group_of[job_id] = self._groups[kind]
        group.jobs[job_id] = None

    def discard(self, job_id: int) -> None:
        if group := self._group_of.pop(job_id, None):
            del group.jobs[job_id]
            if not group.jobs:
                self._idle[group.kind] = self._groups.pop(group.kind)
                if len(self._idle) > _IDLE_GROUPS:
                    self._idle.popitem(last=False)

    def place(self, bid_of: Callable[[int], float | None]) -> Iterator[tuple[int, HostBook, float]]:
        """Each job that can start, its host and its bid: highest bid first, then oldest.

        `bid_of` gives None for a job that may not start a task now. Before it asks for the next, the caller
        puts the job on the host's book, and discards it unless it has more tasks.
        """
        self._counts.passes += 1
        line: list[tuple[float, int, Group]] = []

        def line_up(group: Group) -> None:
            if group.jobs and (bid := bid_of(job_id := next(iter(group.jobs)))) is not None:
                heapq.heappush(line, (-bid, job_id, group))

        for group in self._groups.values():
            line_up(group)
        while line:
            negated_bid, job_id, group = heapq.heappop(line)
            if book := group.best_host(-negated_bid):
                self._counts.placed += 1
                yield job_id, book, -negated_bid
                line_up(group)
