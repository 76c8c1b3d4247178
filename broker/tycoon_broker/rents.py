"""The price of holding memory and cards, and what a bid for them counts for.

A holder pays the bid of the best job that it keeps waiting, up to its own. A protected holder cannot be made
to leave, so its bid counts only as far as its account could keep it up, and cannot be taken back afterwards.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from tycoon_broker.books import Books, HostBook
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.matching import Shape
from tycoon_broker.placement import Waiter
from tycoon_broker.rooms import room_at
from tycoon_core.market import URGENCY_STEP
from tycoon_core.messages.settlement import Standing
from tycoon_core.messages.terms import Bid
from tycoon_core.money import HOUR_S, MICROS

_UNKNOWN_HOLD_S = 2 * HOUR_S
_PREEMPTIBLE_HOLD_S = 600
_LEAST_BID_MICROS = 10 * MICROS
"""An account that could not keep up even this much gets no protected hold, however idle the cluster is."""
_NEGLIGIBLE_MICROS = MICROS / 100
_MOST_ARREARS_H = 48
_MEMORY_S = 6 * HOUR_S


class RentRoll:
    """What holders pay an hour: by account, and beside their sizes for memory and then for cards."""

    def __init__(self) -> None:
        self.by_account_micros = Counter[str]()
        self.paid_micros, self.sizes = [0.0, 0.0], [0.0, 0.0]
        self.tenants: set[tuple[str, str]] = set()
        """Each host with each account that pays there."""

    def add(self, job: LiveJob) -> None:
        shape, owner = job.shape, job.record.terms.owner
        self.sizes[bool(shape.gpus)] += shape.size * len(job.attempts)
        for attempt in job.attempts.values():
            if attempt.rent_micros:
                self.by_account_micros[owner] += attempt.rent_micros
                self.paid_micros[bool(shape.gpus)] += attempt.rent_micros
                self.tenants.add((attempt.host, owner))


class GoingPrices(msgspec.Struct):
    """What holders have lately paid an hour for each unit of size. Idle time counts as nothing."""

    cards_micros: float = 0.0
    memory_micros: float = 0.0

    def of(self, shape: Shape) -> float:
        price = self.cards_micros if shape.gpus else self.memory_micros
        return price * shape.size if price >= _NEGLIGIBLE_MICROS else 0.0

    def observe(self, holders: Iterable[LiveJob], elapsed_s: float) -> None:
        roll = RentRoll()
        for job in holders:
            roll.add(job)
        self.follow(roll, elapsed_s)

    def follow(self, roll: RentRoll, elapsed_s: float) -> None:
        paid, sizes, weight = roll.paid_micros, roll.sizes, 1 - math.exp(-elapsed_s / _MEMORY_S)
        self.memory_micros += (paid[0] / (sizes[0] or 1) - self.memory_micros) * weight
        self.cards_micros += (paid[1] / (sizes[1] or 1) - self.cards_micros) * weight


class Application(NamedTuple):
    """A job that asks to hold something. `portion` is the part of its bid that the next task would have."""

    owner: str
    shape: Shape
    bid: Bid
    rate_micros: float
    portion: float
    time_s: float | None
    preemptible: bool
    rent_micros: int = 0
    """What this job pays already, which is no reason for its own bid to count for less."""


class Standings:
    """What the rules need to know beyond balances: the going prices, and what each account pays and owes."""

    def __init__(self, books: Books, going: GoingPrices) -> None:
        self._books = books
        self.going = going
        self.roll = RentRoll()

    def weigh(self, ask: Application, standing: Standing) -> tuple[float, str | None]:
        """What the whole job's bid counts for, and the reason if it may not begin a hold at all."""
        hold_s = _PREEMPTIBLE_HOLD_S if ask.preemptible else ask.time_s or _UNKNOWN_HOLD_S
        means = standing.balance_micros * HOUR_S / hold_s + standing.income_micros
        rate, going = ask.rate_micros, 0.0 if ask.preemptible else self.going.of(ask.shape)
        least = min(rate, _LEAST_BID_MICROS, means)
        other_rents = max(0, self.roll.by_account_micros[ask.owner] - ask.rent_micros)
        counted = min(rate, max(least, means - other_rents))
        if self._books.arrears[ask.owner]:
            return counted, "arrears"
        if not ask.preemptible and means < max(going, min(rate, _LEAST_BID_MICROS)):
            return counted, "unaffordable"
        too_low = not ask.bid.urgency and rate * ask.portion < going * (1 - 1e-6)
        return counted, "below_going_price" if too_low else None

    def holding_pace(self, job: LiveJob, pace_micros: int) -> int:
        """A protected holder at `low` bids the going price, as far as `normal` would.

        It is raised only once it holds, so that it queues by its own urgency. It is raised no further, or
        the going price could never fall while anyone waited.
        """
        bid = job.record.terms.bid
        if bid.urgency != "low" or not (job.attempts and job.shape.holds) or job.is_preemptible:
            return pace_micros
        going = self.going.of(job.shape) * len(job.attempts)
        return max(pace_micros, round(min(going, pace_micros) * URGENCY_STEP))


def owes_enough(books: Books, owner: str, standing: Callable[[str], Standing]) -> bool:
    """Rent pauses here, or one long hold could shut its account out of an idle cluster for months."""
    owed = books.arrears.get(owner, 0)
    return owed > 0 and owed >= standing(owner).income_micros * _MOST_ARREARS_H


def most_micros(job: LiveJob, attempt: Attempt) -> float:
    """The most rent: its bid, or if it is protected and that is more, the bid with which its hold began.

    For an urgency that falls with the pace, so that it cannot ruin its account.
    """
    terms, then = job.record.terms, attempt.opening_pace_micros
    promised = attempt.opening_micros * (min(1, terms.pace_micros / then) if then else 1)
    bid = max(terms.rate_micros * (not job.has_spent_budget), promised * (not job.is_preemptible))
    return bid * job.hosts[attempt.host].portion


def best_bidders(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Highest first. Of those that differ only in their bid, the rest could set no rent."""
    best: dict[object, Waiter] = {}
    for waiter in sorted(waiters, key=lambda waiter: -waiter.ask.bid_micros):
        best.setdefault((waiter.group.kind._replace(bidder=None), waiter.ask.is_owed), waiter)
    return list(best.values())


def kept_waiting(book: HostBook, bidders: Iterable[Waiter]) -> dict[int, float]:
    """For each holder there that keeps one of the best bidders waiting, by its key, the best such bid."""
    bids: dict[int, float] = {}
    holds = [(key, stake.job, stake.hold) for key, stake in book.stakes.items() if stake.hold]
    for waiter in bidders:
        if len(bids) == len(holds):
            break
        if waiter.is_kept_from(book.name):
            memory, cards = room_at(book).lacks(waiter.group.kind.shape)
            for key, job_id, hold in holds:
                if job_id != waiter.job and ((memory and hold.mem_bytes) or (cards and hold.cards)):
                    bids.setdefault(key, waiter.ask.bid_micros)
    return bids
