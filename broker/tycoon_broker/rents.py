"""The price of holding memory and cards, and what a bid for them counts for.

A holder pays the bid of the best job that it keeps waiting, up to its own. A protected holder cannot be made
to leave, so its bid counts only as far as its account could keep it up, and cannot be taken back afterwards.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from tycoon_broker.books import Books
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.matching import Shape
from tycoon_broker.placement import Waiter
from tycoon_broker.rooms import room_at
from tycoon_core.market import URGENCY_STEP
from tycoon_core.messages.link import Bid
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import HOUR_S, MICROS

_UNKNOWN_HOLD_S = 2 * HOUR_S
_PREEMPTIBLE_HOLD_S = 600
_LEAST_BID_MICROS = 10 * MICROS
"""An account that could not keep up even this much gets no protected hold, however idle the cluster is."""
_NEGLIGIBLE_MICROS = MICROS / 100
_MOST_ARREARS_H = 48
_MEMORY_S = 6 * HOUR_S


class GoingPrices(msgspec.Struct):
    """What holders have lately paid an hour for each unit of size. Idle time counts as nothing."""

    cards_micros: float = 0.0
    memory_micros: float = 0.0

    def of(self, shape: Shape) -> float:
        price = self.cards_micros if shape.gpus else self.memory_micros
        return price * shape.size if price >= _NEGLIGIBLE_MICROS else 0.0

    def observe(self, holders: Iterable[LiveJob], elapsed_s: float) -> None:
        paid, sizes = [0.0, 0.0], [0.0, 0.0]
        for job in holders:
            shape = job.shape
            paid[bool(shape.gpus)] += sum(attempt.rent_micros for attempt in job.attempts.values())
            sizes[bool(shape.gpus)] += shape.size * len(job.attempts)
        weight = 1 - math.exp(-elapsed_s / _MEMORY_S)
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
        self.paying_micros: Counter[str] = Counter()

    def weigh(self, ask: Application, standing: Standing) -> tuple[float, str | None]:
        """What the whole job's bid counts for, and the reason if it may not begin a hold at all."""
        hold_s = _PREEMPTIBLE_HOLD_S if ask.preemptible else ask.time_s or _UNKNOWN_HOLD_S
        means = standing.balance_micros * HOUR_S / hold_s + standing.income_micros
        rate, going = ask.rate_micros, 0.0 if ask.preemptible else self.going.of(ask.shape)
        least = min(rate, _LEAST_BID_MICROS, means)
        counted = min(rate, max(least, means - max(0, self.paying_micros[ask.owner] - ask.rent_micros)))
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


def promised_micros(attempt: Attempt, pace_micros: int) -> float:
    """The bid with which a hold began. An urgency falls with the pace, so it cannot ruin its account."""
    then = attempt.opening_pace_micros
    return attempt.opening_micros * (min(1, pace_micros / then) if then else 1)


def kept_waiting(books: Books, waiters: Iterable[Waiter]) -> dict[int, float]:
    """For each holder that keeps another job waiting, by its key, the best such job's bid."""
    bids: dict[int, float] = {}
    settled: set[str] = set()
    seen: defaultdict[object, set[str]] = defaultdict(set)
    for waiter in sorted(waiters, key=lambda waiter: -waiter.ask.bid_micros):
        kind = waiter.group.kind
        alike = seen[kind.shape.held, kind.array]
        alike |= (names := waiter.group.hosts_without_room - settled - alike)
        for name in names:
            if not ((book := books.hosts.get(name)) and book.open):
                continue
            memory, cards = room_at(book).lacks(kind.shape)
            settled.add(name)
            for key, stake in book.stakes.items():
                if not (hold := stake.hold) or key in bids:
                    continue
                if stake.job != waiter.job and ((memory and hold.mem_bytes) or (cards and hold.cards)):
                    bids[key] = waiter.ask.bid_micros
                else:
                    settled.discard(name)
    return bids
