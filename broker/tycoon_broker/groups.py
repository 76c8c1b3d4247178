"""Waiting jobs that are alike, and their verdict on each host.

A group looks only at hosts that have changed since it last did, and of those only at the ones whose change
could alter the verdict. Its choices are those of a scan of every host.
"""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, KeysView
from contextlib import closing
from typing import NamedTuple

from tycoon_broker.books import Books, Family, Hold, HostBook
from tycoon_broker.matching import Matcher, Shape
from tycoon_broker.prospects import Prospect, least_bid, prospect
from tycoon_broker.rooms import distance, room_at
from tycoon_core.market import reaches
from tycoon_core.messages.advice import SchedulerCounts

Spot = tuple[HostBook, Hold | None]


class Kind(NamedTuple):
    """All that placement looks at. If the first job of a kind must wait, all must.

    `bidder` is equal for jobs that always bid the same. An array or a gang is a kind of its own.
    """

    shape: Shape
    bidder: Hashable
    prefer: str = ""
    family: Family | None = None
    most_together: int = 0
    array: int | None = None
    nodes: int = 1

    def is_crowded(self, books: Books, value: str, more: int = 0) -> bool:
        return self.family is not None and books.crowds[self.family, value] + more >= self.most_together

    def crowds(self, books: Books, book: HostBook) -> bool:
        """Whether one more at this host would break the spread limit."""
        return self.family is not None and self.is_crowded(books, book.labels[self.family.label])


class Group:
    """Waiting jobs in order of arrival. Each open host that suits them has one of four verdicts."""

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
        self._short: dict[str, tuple[float, float]] = {}
        """For each that has no room for the job's hold, how far it is from that."""
        self._crowded: dict[str, str] = {}
        """For each, its value of the label to spread by."""
        self._ranking: list[Prospect] = []
        self._cheapest_full = math.inf
        self._crowds: dict[str, set[str]] = {}
        self._nearest: tuple[bool, list[str]] = (False, [])
        """Whether it is up to date, and the hosts that are nearest to having room."""

    @property
    def hosts_without_room(self) -> KeysView[str]:
        return self._short.keys()

    @property
    def is_outbid_somewhere(self) -> bool:
        return bool(self._full or self.kind.shape.gpu_mem_bytes)

    def choose(self, bid_micros: float, claims: Callable[[str], list[Shape]]) -> tuple[list[Spot], list[str]]:
        """The best spots, up to one for each rank; and if they are too few, the hosts to wait for."""
        kind, shape, spots, claimed = self.kind, self.kind.shape, list[Spot](), []
        with closing(self.ranked(bid_micros)) as ranked:
            for book in self.within_spread(ranked):
                hold = room_at(book).beside(claims(book.name)).fit(shape, bid_micros) if shape.holds else None
                if shape.holds and hold is None:
                    claimed.append(book.name)
                    continue
                spots.append((book, hold))
                if len(spots) == kind.nodes:
                    return spots, []
        if not shape.holds:
            return spots, []
        names = [*(book.name for book, _ in spots), *claimed, *self._nearest_to_room()]
        awaited = [book.name for book in self.within_spread(map(self._books.hosts.__getitem__, names))]
        # While too few hosts are up for it, a gang has no reason to keep the others idle.
        return spots, awaited[: kind.nodes] if len(awaited) >= kind.nodes else []

    def within_spread(self, books: Iterable[HostBook]) -> Iterator[HostBook]:
        """A gang's ranks are chosen together, so they count against its spread limit at once."""
        taken = Counter[str]()
        for book in books:
            if self.kind.family and self.kind.nodes > 1:
                if self.kind.is_crowded(
                    self._books, value := book.labels[self.kind.family.label], taken[value]
                ):
                    continue
                taken[value] += 1
            yield book

    def _nearest_to_room(self) -> list[str]:
        """A claim moves only to a host that is nearer, so every claim is met in the end."""
        hosts, (fresh, nearest) = self._books.hosts, self._nearest

        def is_open(name: str) -> bool:
            return name in hosts and hosts[name].open

        if not (fresh and all(map(is_open, nearest))):
            before, names = set(nearest[: self.kind.nodes]), list(filter(is_open, self._short))
            names.sort(key=lambda name: (self._short[name], name not in before, name))
            self._nearest = True, names if self.kind.family else names[: self.kind.nodes]
        return self._nearest[1]

    def _note_distance(self, name: str, away: tuple[float, float] | None) -> None:
        """The nearest hosts are sought afresh only if this could change them."""
        fresh, nearest = self._nearest
        if fresh and (name in nearest or (away and self._is_among_nearest(away))):
            self._nearest = False, nearest
        if away:
            self._short[name] = away
        else:
            del self._short[name]

    def _is_among_nearest(self, away: tuple[float, float]) -> bool:
        nearest = self._nearest[1]
        return bool(self.kind.family) or len(nearest) < self.kind.nodes or away < self._short[nearest[-1]]

    def ranked(self, bid_micros: float) -> Generator[HostBook, None, None]:
        """The hosts where the job could start, best first. Close it before anything changes."""
        before, self._bid = self._bid, bid_micros
        stale = self._reopened_by_bid(before) if bid_micros != before else set()
        if self._seen != self._books.clock:
            stale.update(self._reopened_by_changes())
        for name in stale:
            self._examine(name)
        passed = []
        try:
            while self._ranking:
                best = self._ranking[0]
                if self._fits.get(best.host) is best:
                    book = self._books.hosts.get(best.host)
                    if book and book.open and not self._is_crowded(book):
                        yield book
                        passed.append(best)
                    else:
                        del self._fits[best.host]
                heapq.heappop(self._ranking)
        finally:
            for fit in passed:
                heapq.heappush(self._ranking, fit)

    def _reopened_by_bid(self, before: float) -> set[str]:
        bid, shape = self._bid, self.kind.shape
        # A host where both bids buy all the job's CPUs has the same price for both.
        stale = {
            name
            for name, fit in self._fits.items()
            if shape.gpu_mem_bytes
            or fit.cores < shape.cpus
            or min(bid, before) <= fit.price_micros * shape.cpus
        }
        if bid < before:
            hosts = self._books.hosts
            stale.update(n for n in self._short if n in hosts and not reaches(bid, hosts[n].entry_micros))
        if reaches(bid, self._cheapest_full):
            stale.update(name for name, least in self._full.items() if reaches(bid, least))
            rest = (least for name, least in self._full.items() if name not in stale)
            self._cheapest_full = min(rest, default=math.inf)
        return stale

    def _reopened_by_changes(self) -> Iterator[str]:
        suited, seen, counts = self._matcher.update(self._matches).cores, self._seen, self._counts
        self._seen = self._books.clock
        for book in self._books.changed_since(seen):
            if book.name not in suited:
                self._forget(book.name)
                counts.skipped_mismatch += 1
            elif book.renewed_at <= seen and self._is_still_blocked(book, seen):
                counts.skipped_blocked += 1
            else:
                yield book.name
        # A host can become crowded by what starts at another.
        for name in self._short.keys() & suited.keys() if self.kind.family else ():
            if self.kind.crowds(self._books, self._books.hosts[name]):
                yield name
        for value in [value for value in self._crowds if not self.kind.is_crowded(self._books, value)]:
            yield from self._crowds.pop(value)

    def _is_still_blocked(self, book: HostBook, seen: int) -> bool:
        if book.name in self._short:
            return book.holds_at <= seen and reaches(self._bid, book.entry_micros)
        if book.name in self._full:
            holds_moved = self.kind.shape.holds and book.holds_at > seen
            return book.eased_at <= seen and not (holds_moved or book.demands_of(self.kind.array))
        return book.name in self._crowded

    def _forget(self, name: str) -> None:
        for verdicts in (self._fits, self._full, self._crowded):
            verdicts.pop(name, None)
        if name in self._short:
            self._note_distance(name, None)

    def _examine(self, name: str) -> None:
        self._forget(name)
        book, kind, shape = self._books.hosts.get(name), self.kind, self.kind.shape
        if not (book and book.open and name in self._matches.cores) or self._is_crowded(book):
            return
        self._counts.examined += 1
        least = least_bid(book, shape, kind.array)
        if shape.holds and reaches(self._bid, book.entry_micros) and not room_at(book).has_room(shape):
            if away := distance(book, shape):
                self._note_distance(name, away)
                return
            least = math.inf
        if not reaches(self._bid, least):
            self._full[name], self._cheapest_full = least, min(least, self._cheapest_full)
            return
        self._fits[name] = fit = prospect(book, self._bid, shape, kind.prefer, kind.array)
        heapq.heappush(self._ranking, fit)
        if len(self._ranking) > 2 * len(self._fits) + 16:  # Most of it is verdicts that have been replaced.
            self._ranking = sorted(self._fits.values())

    def _is_crowded(self, book: HostBook) -> bool:
        """If so, set the host aside until its crowd has thinned."""
        if crowded := self.kind.crowds(self._books, book):
            self._crowded[book.name] = value = book.labels[self.kind.shape.spread_label]
            self._crowds.setdefault(value, set()).add(book.name)
        return crowded
