"""Waiting jobs that are alike, and the verdicts on each host that they share whatever they bid.

A host is looked at again only if it has changed, and in a way that could alter the verdict. A job starts
exactly when a scan of every host would start it, and goes where that would send it, with one exception:
if its bid buys only part of its cores, a shortlist of the cheapest hosts is compared rather than all.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, takewhile
from typing import NamedTuple

from tycoon_broker.books import Books, Family, Hold, HostBook
from tycoon_broker.matching import Matcher, Shape
from tycoon_broker.prospects import Prospect, best_prospect, least_bid, prospect
from tycoon_broker.ranking import Ranking
from tycoon_broker.rooms import distance, room_at
from tycoon_core.market import reaches
from tycoon_core.messages.advice import SchedulerCounts

SHORTLIST = 12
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


class Verdicts:
    """For all kinds that differ only in their bidder. A suited host is crowded, lacks room, or asks a bid."""

    def __init__(self, kind: Kind, books: Books, matcher: Matcher, counts: SchedulerCounts) -> None:
        self.kind, self.books, self._matcher, self._counts = kind, books, matcher, counts
        self._matches = matcher.matches(kind.shape)
        self._seen = 0
        self._top_bid = 0.0
        self._asking = Ranking[str, tuple[float, str]]()
        """The least bid that starts a job. One above the top bid may since have risen."""
        self._best = Ranking[str, Prospect]()
        """What no bid could better, at the hosts that the top bid reaches."""
        self.without_room = Ranking[str, tuple[tuple[float, float], str]]()
        """How far each is from having it."""
        self._crowded: set[str] = set()
        self._crowds: dict[str, set[str]] = {}
        """The crowded hosts by their value of the label to spread by."""

    def outbids(self, bid_micros: float) -> bool:
        """Whether there is a host with room where a fall in others' bids could let this one in."""
        dearest = self._asking.ordered[-1][0] if self._asking.ordered else 0
        return bool(self.kind.shape.gpu_mem_bytes) or not reaches(bid_micros, dearest)

    def admits(self, name: str) -> bool:
        """A verdict is not revised when its host closes, or is crowded by what starts at another."""
        book = self.books.hosts.get(name)
        return bool(book and book.open and not self.kind.crowds(self.books, book))

    def ranked(self, bid_micros: float) -> Generator[HostBook, None, None]:
        """The hosts where a job could start, best first. Close it before anything changes."""
        self._update(bid_micros)
        lapsed: list[str] = []

        def admitted(names: Iterable[str]) -> Iterator[str]:
            for name in names:
                if self.admits(name):
                    yield name
                else:
                    lapsed.append(name)

        asking, best = self._asking.of, self._best.of
        best_first = (fit.host for fit in self._best.ordered if reaches(bid_micros, asking[fit.host][0]))
        pairs = zip(admitted(self._reached_by(bid_micros)), admitted(best_first), strict=False)
        try:
            for fit in self._compare(((name, best[other]) for name, other in pairs), bid_micros):
                yield self.books.hosts[fit.host]
        finally:
            for name in lapsed:
                self._examine(name)

    def _compare(self, pairs: Iterable[tuple[str, Prospect]], bid_micros: float) -> Iterator[Prospect]:
        """Each pair has the host that is next cheapest to enter, and the next of the best prospects."""
        kind, shortlist, seen = self.kind, list[Prospect](), set[str]()
        for cheap, best in pairs:
            is_bought = best.is_bought_by(bid_micros, kind.shape)
            for name in {best.host} - seen if is_bought else {cheap, best.host} - seen:
                seen.add(name)
                fit = best if is_bought else prospect(self.books.hosts[name], bid_micros, *self._wants)
                heapq.heappush(shortlist, fit)
            while len(shortlist) > SHORTLIST or (is_bought and shortlist and shortlist[0] <= best):
                yield heapq.heappop(shortlist)
        yield from sorted(shortlist)

    @property
    def _wants(self) -> tuple[Shape, str, int | None]:
        return self.kind.shape, self.kind.prefer, self.kind.array

    def _reached_by(self, bid_micros: float) -> Iterator[str]:
        return (name for _, name in takewhile(lambda ask: reaches(bid_micros, ask[0]), self._asking.ordered))

    def _update(self, bid_micros: float) -> None:
        stale = set(self._reopened()) if self._seen != self.books.clock else set()
        if bid_micros > self._top_bid:
            self._top_bid = bid_micros
            if len(self._best.of) < len(self._asking.of):
                stale.update(name for name in self._reached_by(bid_micros) if name not in self._best.of)
        for name in stale:
            self._examine(name)

    def _reopened(self) -> Iterator[str]:
        suited, seen, counts = self._matcher.update(self._matches).cores, self._seen, self._counts
        self._seen = self.books.clock
        for book in self.books.changed_since(seen):
            if book.name not in suited:
                self._forget(book.name)
                counts.skipped_mismatch += 1
            elif book.renewed_at <= seen and self._is_still_blocked(book, seen):
                counts.skipped_blocked += 1
            else:
                yield book.name
        for value in [value for value in self._crowds if not self.kind.is_crowded(self.books, value)]:
            yield from self._crowds.pop(value)

    def _is_still_blocked(self, book: HostBook, seen: int) -> bool:
        if book.name in self.without_room.of:
            return book.holds_at <= seen
        if book.name in self._asking.of and book.name not in self._best.of:
            holds_moved = self.kind.shape.holds and book.holds_at > seen
            return book.eased_at <= seen and not (holds_moved or book.demands_of(self.kind.array))
        return book.name in self._crowded

    def _forget(self, name: str) -> None:
        self._crowded.discard(name)
        self._asking.discard(name)
        self._best.discard(name)
        self.without_room.discard(name)

    def _examine(self, name: str) -> None:
        self._forget(name)
        book, kind, shape = self.books.hosts.get(name), self.kind, self.kind.shape
        if not (book and book.open and name in self._matches.cores):
            return
        if kind.crowds(self.books, book):
            self._crowded.add(name)
            self._crowds.setdefault(book.labels[shape.spread_label], set()).add(name)
            return
        self._counts.examined += 1
        if shape.holds and not room_at(book).has_room(shape):
            if away := distance(book, shape):
                self.without_room.put(name, (away, name))
            return
        self._asking.put(name, (least := least_bid(book, shape, kind.array), name))
        if reaches(self._top_bid, least):
            self._best.put(name, best_prospect(book, *self._wants))


class Group:
    """Waiting jobs of one kind, in order of arrival."""

    def __init__(self, kind: Kind, verdicts: Verdicts) -> None:
        self.kind, self._verdicts, self._books = kind, verdicts, verdicts.books
        self.jobs: OrderedDict[int, None] = OrderedDict()
        self.is_outbid_somewhere = False
        """As of the last choice that failed."""
        self._nearest: list[str] = []

    @property
    def first(self) -> int:
        return next(iter(self.jobs))

    def lacks_only_room(self, name: str, bid_micros: float) -> bool:
        """Whether holders there are all that keeps this bid from starting a job at the host."""
        return (
            name in self._verdicts.without_room.of
            and self._verdicts.admits(name)
            and reaches(bid_micros, self._books.hosts[name].entry_micros)
        )

    def choose(self, bid_micros: float, claims: Callable[[str], list[Shape]]) -> tuple[list[Spot], list[str]]:
        """The best spots, up to one for each rank; and if they are too few, the hosts to wait for."""
        kind, shape, spots, claimed = self.kind, self.kind.shape, list[Spot](), []
        with closing(self._verdicts.ranked(bid_micros)) as ranked:
            for book in self.within_spread(ranked):
                hold = room_at(book).beside(claims(book.name)).fit(shape, bid_micros) if shape.holds else None
                if shape.holds and hold is None:
                    claimed.append(book.name)
                    continue
                spots.append((book, hold))
                if len(spots) == kind.nodes:
                    return spots, []
        self.is_outbid_somewhere = self._verdicts.outbids(bid_micros)
        if not shape.holds:
            return spots, []
        names = chain((book.name for book, _ in spots), claimed, self._nearest_to_room(bid_micros))
        books = islice(self.within_spread(map(self._books.hosts.__getitem__, names)), kind.nodes)
        # While too few hosts are up for it, a gang has no reason to keep the others idle.
        return spots, awaited if len(awaited := [book.name for book in books]) == kind.nodes else []

    def within_spread(self, books: Iterable[HostBook]) -> Iterator[HostBook]:
        """A gang's ranks are chosen together, so they count against its spread limit at once."""
        if not (self.kind.family and self.kind.nodes > 1):
            yield from books
            return
        taken = Counter[str]()
        for book in books:
            value = book.labels[self.kind.family.label]
            if not self.kind.is_crowded(self._books, value, taken[value]):
                taken[value] += 1
                yield book

    def _nearest_to_room(self, bid_micros: float) -> Iterator[str]:
        """A claim moves only to a host that is nearer, so every claim is met in the end."""
        hosts, before, self._nearest = self._verdicts.without_room, self._nearest, []
        kept = sorted(hosts.of[name] for name in before if name in hosts.of)
        others = (host for host in hosts.ordered if host[1] not in before)
        for _, name in heapq.merge(kept, others, key=lambda host: host[0]):
            if self.lacks_only_room(name, bid_micros):
                self._nearest.append(name)
                yield name
            elif self._verdicts.admits(name):
                self.is_outbid_somewhere = True
