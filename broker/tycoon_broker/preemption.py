"""Which preemptible holders make way for a job that outbids them or is owed the room.

No protected job is ever chosen. It is damped as Hadoop's is: a dead zone, a least time to run, and a limit on
each round.
"""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, takewhile
from typing import NamedTuple

from tycoon_broker.books import Books, HostBook
from tycoon_broker.matching import Shape
from tycoon_broker.placement import Waiter
from tycoon_broker.rooms import Room
from tycoon_core.messages.teams import lineage

ROUND_S = 2
GRACE_S = 15
LEAST_RUN_S = 10
DEAD_ZONE = 1.1
_PART_PER_ROUND = 0.1


class Candidate(NamedTuple):
    """They sort as they are chosen: the lowest bid for each unit, then the one with least to lose."""

    unit_bid_micros: float
    run_s: float
    key: int
    team: str | None = None
    guarantors: tuple[str, ...] = ()
    is_ordered: bool = False
    """Its team has an order of its own, in which no bid passes it."""


class _Plan(NamedTuple):
    dearest: Candidate | tuple[()]
    size: int
    host: str
    victims: list[Candidate]


def choose(
    books: Books,
    waiters: Iterable[Waiter],
    candidates: Mapping[str, list[Candidate]],
    stopping: Mapping[str, set[int]],
) -> Iterator[tuple[HostBook, int]]:
    """One round's victims. `stopping` holds the attempts at each host that are already on their way out."""
    left = math.ceil(sum(map(len, candidates.values())) * _PART_PER_ROUND)
    draft = _Round(books, candidates, stopping)
    for waiter in takewhile(draft.has_victim_for, waiters):
        # Each further task of an array bids less, so only its next is known to outbid anyone.
        for _ in range(len(waiter.group.jobs)):
            if left <= 0:
                return
            if not (plans := draft.plans(waiter)):
                # It keeps its claim, so a lower bidder could not use what was freed there.
                draft.claim(waiter, waiter.awaited)
                break
            draft.claim(waiter, [*(book.name for book in waiter.ready), *(plan.host for plan in plans)])
            for plan in plans:
                draft.leave(plan)
                left -= plan.size
                yield from ((books.hosts[plan.host], victim.key) for victim in plan.victims)


class _Round:
    def __init__(
        self, books: Books, candidates: Mapping[str, list[Candidate]], stopping: Mapping[str, set[int]]
    ) -> None:
        self._books = books
        self._candidates = {
            host: old
            for host, found in candidates.items()
            if (old := sorted(each for each in found if each.run_s >= LEAST_RUN_S))
        }
        self._by_cheapest = sorted(self._candidates, key=lambda host: self._candidates[host][0])
        self._leaving = {host: set(keys) for host, keys in stopping.items()}
        self._claims: defaultdict[str, list[Shape]] = defaultdict(list)
        self._hopeless: defaultdict[object, set[str]] = defaultdict(set)
        """Waiters come best first, so a host that fails one fails all that are like it."""

    def has_victim_for(self, waiter: Waiter) -> bool:
        """If not, nor for any waiter that comes after it."""
        cheapest = (self._candidates[host][0] for host in self._by_cheapest[:1])
        return any(waiter.ask.guarantors or _is_outbid(each, waiter) for each in cheapest)

    def claim(self, waiter: Waiter, hosts: list[str]) -> None:
        for host in hosts:
            self._claims[host].append(waiter.group.kind.shape)

    def leave(self, plan: _Plan) -> None:
        self._leaving.setdefault(plan.host, set()).update(victim.key for victim in plan.victims)

    def plans(self, waiter: Waiter) -> list[_Plan]:
        """The cheapest plan for each host that the job lacks, or none at all."""
        group, hosts, found = waiter.group, self._books.hosts, list[_Plan]()
        hopeless, best = (
            self._hopeless[group.kind.shape.held, group.kind.array, waiter.ask.team],
            list[_Plan](),
        )
        for host in chain(self._leaving, (host for host in self._by_cheapest if host not in self._leaving)):
            if host not in self._leaving:
                cheapest = self._candidates[host][0]
                may_yield = waiter.ask.guarantors or _is_outbid(cheapest, waiter)
                if not may_yield or (best and best[-1].dearest <= cheapest):
                    break
            if host in hopeless or not waiter.is_kept_from(host):
                continue
            if (victims := self._victims(hosts[host], waiter)) is None:
                hopeless.add(host)
                continue
            insort(found, _Plan(max(victims, default=()), len(victims), host, victims))
            books = group.within_spread(chain(waiter.ready, (hosts[plan.host] for plan in found)))
            if len(names := {book.name for book in islice(books, group.kind.nodes)}) == group.kind.nodes:
                best = [plan for plan in found if plan.host in names]
        return best

    def _victims(self, book: HostBook, waiter: Waiter) -> list[Candidate] | None:
        """The cheapest whose going would make room, none of them needless; None if there are not enough."""
        leaving, claims = self._leaving.get(book.name, set()), self._claims[book.name]

        def makes_room(victims: list[Candidate]) -> bool:
            room = Room(book, leaving | {victim.key for victim in victims})
            return room.beside(claims).has_room(waiter.group.kind.shape)

        victims = [
            each
            for each in self._candidates.get(book.name, ())
            if each.key not in leaving and _yields(each, waiter) and book.stakes[each.key].job != waiter.job
        ]
        if not makes_room(victims):
            return None
        for dearest in victims[::-1]:
            if makes_room(rest := [victim for victim in victims if victim is not dearest]):
                victims = rest
        return victims


def _yields(holder: Candidate, waiter: Waiter) -> bool:
    """A guarantee counts only against those outside the team that has it."""
    ask = waiter.ask
    if holder.guarantors and not set(holder.guarantors) <= set(lineage(ask.team or "")):
        return False
    if ask.guarantors and not set(ask.guarantors) <= set(lineage(holder.team or "")):
        return True
    return _is_outbid(holder, waiter) and not (holder.is_ordered and holder.team == ask.team)


def _is_outbid(holder: Candidate, waiter: Waiter) -> bool:
    return holder.unit_bid_micros * DEAD_ZONE < (waiter.ask.unit_micros or 0)
