"""Which preemptible holders make way for a job that outbids them. No protected job is ever chosen.

It is damped as Hadoop's is: a dead zone, a least time to run, and a limit on each round.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tycoon_broker.books import Books, HostBook
from tycoon_broker.matching import Shape
from tycoon_broker.placement import Waiter
from tycoon_broker.rooms import Room

ROUND_S = 2
GRACE_S = 15
LEAST_RUN_S = 10
_DEAD_ZONE = 1.1
_PART_PER_ROUND = 0.1


class Candidate(NamedTuple):
    """They sort as they are chosen: the lowest bid for each unit, then the one with least to lose."""

    unit_bid_micros: float
    run_s: float
    key: int


def choose(
    books: Books,
    waiters: Sequence[Waiter],
    candidates: Mapping[str, list[Candidate]],
    stopping: Mapping[str, set[int]],
) -> Iterator[tuple[HostBook, int]]:
    """One round's victims. `stopping` holds the attempts at each host that are already on their way out."""
    left = math.ceil(sum(map(len, candidates.values())) * _PART_PER_ROUND)
    leaving = defaultdict(set, {host: set(keys) for host, keys in stopping.items()})
    claims: defaultdict[str, list[Shape]] = defaultdict(list)
    for waiter in waiters:
        group, shape = waiter.group, waiter.group.kind.shape
        hosts = [books.hosts[name] for name in sorted(candidates.keys() | leaving.keys())]
        hosts = [book for book in hosts if book.open and book.name in group.hosts_without_room]
        # Each further task of an array bids less, so only its next is known to outbid anyone.
        for _ in range(len(group.jobs)):
            plans = []
            for book in hosts:
                victims = _victims(
                    book, waiter, candidates.get(book.name, []), leaving[book.name], claims[book.name]
                )
                if victims is not None:
                    plans.append((max(victims, default=()), len(victims), book.name, victims))
            if left <= 0 or len(plans) < waiter.hosts_lacking:
                break
            for *_, host, victims in sorted(plans)[: waiter.hosts_lacking]:
                claims[host].append(shape)
                leaving[host].update(victim.key for victim in victims)
                left -= len(victims)
                yield from ((books.hosts[host], victim.key) for victim in victims)


def _victims(
    book: HostBook, waiter: Waiter, candidates: list[Candidate], leaving: set[int], claims: list[Shape]
) -> list[Candidate] | None:
    """The cheapest whose going would make room, none of them needless; None if there are not enough."""
    shape = waiter.group.kind.shape

    def makes_room(victims: list[Candidate]) -> bool:
        return Room(book, leaving | {victim.key for victim in victims}).beside(claims).has_room(shape)

    victims = sorted(
        each
        for each in candidates
        if each.key not in leaving
        and each.run_s >= LEAST_RUN_S
        and each.unit_bid_micros * _DEAD_ZONE < waiter.bid_micros / shape.size
        and book.stakes[each.key].job != waiter.job
    )
    if not makes_room(victims):
        return None
    for dearest in victims[::-1]:
        if makes_room(rest := [victim for victim in victims if victim is not dearest]):
            victims = rest
    return victims
