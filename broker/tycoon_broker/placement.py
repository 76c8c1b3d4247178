"""Which waiting job goes to which host. The broker predicts each host's auction with the host's own rule."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tycoon_core import market
from tycoon_core.market import Urgency
from tycoon_core.messages.link import Offer
from tycoon_core.units import format_cores, format_size


@dataclass
class HostBook:
    """A host's auction as last heard: each job's funded bid and the cores it wants."""

    name: str
    offer: Offer
    price_micros: float = 0.0
    bidders: dict[int, tuple[float, float]] = field(default_factory=dict)


class Prospect(NamedTuple):
    host: str
    cores: float
    price_micros: float
    load: float

    @property
    def useful(self) -> bool:
        return self.cores >= market.USEFUL_CORES * (1 - 1e-6)


class Group(NamedTuple):
    """Waiting jobs that are alike in all that placement looks at: if the first must wait, all must."""

    owner: str
    cpus: float
    mem_bytes: int | None
    urgency: Urgency | None
    rate_micros: int
    no_budget: bool
    declined_by: frozenset[str]


def misfit(offer: Offer, cpus: float, mem_bytes: int | None) -> str | None:
    """Why this host could never run such a job."""
    if cpus > offer.cores:
        return f"has {format_cores(offer.cores)}, and the job asks for {cpus:g}"
    if mem_bytes and mem_bytes > offer.mem_bytes:
        return f"has {format_size(offer.mem_bytes)} of memory, and the job asks for {format_size(mem_bytes)}"
    return None


def nearest_miss(books: Iterable[HostBook], cpus: float, mem_bytes: int | None) -> str | None:
    """If there are hosts and none could ever run the job, the closest one and what it lacks."""

    def excess(book: HostBook) -> float:
        return max(cpus / book.offer.cores, (mem_bytes or 0) / book.offer.mem_bytes)

    nearest = min(books, key=excess, default=None)
    lack = nearest and misfit(nearest.offer, cpus, mem_bytes)
    return f"{nearest.name} {lack}" if nearest and lack else None


def prospect(book: HostBook, bid_micros: float, cpus: float) -> Prospect:
    bids, caps = zip(*book.bidders.values(), (bid_micros, cpus), strict=True)
    price, cores = market.clear(book.offer.cores, bids, caps)
    return Prospect(book.name, cores[-1], price, sum(caps) / book.offer.cores)


def best_prospect(
    books: Iterable[HostBook], bid_micros: float, cpus: float, mem_bytes: int | None
) -> Prospect | None:
    """Where the bid buys most; among equals, the cheapest and then the least busy host."""
    prospects = (
        prospect(book, bid_micros, cpus) for book in books if not misfit(book.offer, cpus, mem_bytes)
    )
    return min(
        prospects, key=lambda each: (-round(each.cores, 6), each.price_micros, each.load), default=None
    )


class Queue:
    """Waiting jobs, by group and then in order of arrival."""

    def __init__(self) -> None:
        self._groups: dict[Group, OrderedDict[int, None]] = {}
        self._group_of: dict[int, Group] = {}

    def put(self, job_id: int, group: Group) -> None:
        if self._group_of.get(job_id) != group:
            self.discard(job_id)
            self._groups.setdefault(group, OrderedDict())[job_id] = None
            self._group_of[job_id] = group

    def discard(self, job_id: int) -> None:
        if group := self._group_of.pop(job_id, None):
            del self._groups[group][job_id]
            if not self._groups[group]:
                del self._groups[group]

    def place(
        self, books: list[HostBook], bid_of: Callable[[Group], float]
    ) -> Iterator[tuple[int, HostBook]]:
        """Move every job that can win a useful slice onto a host's book: highest bid first, then oldest."""
        by_name = {book.name: book for book in books}
        line = [(-bid_of(group), next(iter(jobs)), group) for group, jobs in self._groups.items()]
        heapq.heapify(line)
        while line:
            negated_bid, job_id, group = heapq.heappop(line)
            willing = (book for book in books if book.name not in group.declined_by)
            best = best_prospect(willing, -negated_bid, group.cpus, group.mem_bytes)
            if best is None or not best.useful:
                continue
            self.discard(job_id)
            by_name[best.host].bidders[job_id] = (-negated_bid, group.cpus)
            yield job_id, by_name[best.host]
            if jobs := self._groups.get(group):
                heapq.heappush(line, (negated_bid, next(iter(jobs)), group))
