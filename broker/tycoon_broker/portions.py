"""How an array's one bid and one budget are divided among its running tasks."""

import math
from collections.abc import Mapping, Sequence

from tycoon.best_response import best_response
from tycoon_broker.books import HostBook
from tycoon_core import market
from tycoon_core.money import HOUR_S

_EXACT_TASKS = 16
_SLACK = 0.1
"""The part of a larger array's bid that may lie unused, so that one task more or less changes no other's."""
EVEN_PART = 0.5
"""This much is divided evenly, so that no task that has started is left to starve."""
_LEAST_RANK_PART = 0.01
_LEAST_ALLOWANCE_S = 5


def sharers(tasks: int) -> int:
    """Among how many to divide a bid, to see if that many could run. Rounded up, so it seldom changes."""
    step = 1 << max(0, tasks.bit_length() - _EXACT_TASKS.bit_length() + 1)
    return -(-tasks // step) * step


def is_balanced(tasks: int, used: float, available: float) -> bool:
    return available * (1 - (_SLACK if tasks > _EXACT_TASKS else 1e-9)) <= used <= available * (1 + 1e-9)


def divide_bid(
    job: int, bid_micros: float, tasks: Mapping[HostBook, int], available: float
) -> dict[str, float]:
    """The portion of the bid for each task at each host. Together they come to no more than `available`."""
    total = sum(tasks.values())
    even = available / total * (1 - _SLACK / 2 if total > _EXACT_TASKS else 1)
    if len(tasks) == 1 or not bid_micros or not even:
        return {book.name: even for book in tasks}
    task_micros = bid_micros * even
    floors = [task_micros * EVEN_PART * count for count in tasks.values()]
    worth, rivals, most = zip(*map(_contest, tasks, [job] * len(tasks), floors), strict=True)
    budget = task_micros * total - sum(floors)
    extras = best_response(budget, worth, rivals, most)
    unspent = max(0.0, budget - sum(extras)) / total
    return {
        book.name: ((floor + extra) / count + unspent) / bid_micros
        for (book, count), floor, extra in zip(tasks.items(), floors, extras, strict=True)
    }


def even_out(
    job: int, bid_micros: float, books: Sequence[HostBook], cpus: float, available: float
) -> dict[str, float]:
    """The portions of a gang's bid that buy every rank the same share, since the slowest sets the pace."""
    budget, markets = bid_micros * available, [(book.offer.cores, *book.rivals(job)) for book in books]
    floor = budget * _LEAST_RANK_PART / len(books)

    def bids_for(cores: float) -> list[float]:
        return [max(floor, market.bid_for(*each, cores)) for each in markets]

    low, high = (cpus, cpus) if sum(bids_for(cpus)) <= budget else (0.0, cpus)
    while high - low > cpus / 2000:
        middle = (low + high) / 2
        low, high = (middle, high) if sum(bids_for(middle)) <= budget else (low, middle)
    bids = bids_for(low)
    return {book.name: bid * available / sum(bids) for book, bid in zip(books, bids, strict=True)}


def _contest(book: HostBook, job: int, floor_micros: float) -> tuple[float, float, float]:
    """A host as best response sees it, once `floor_micros` is bid there: worth, rivals and limit."""
    bids, caps = book.rivals(job)
    # A rival that has all it wants bids, in effect, only what it pays.
    rivals = sum(min(bid, book.price_micros * cap) for bid, cap in zip(bids, caps, strict=True))
    most = market.bid_for(book.offer.cores, bids, caps, min(sum(book.demands_of(job)), book.offer.cores))
    against = rivals + floor_micros
    return book.offer.cores * rivals / against, against, max(0.0, most - floor_micros)


def allowance(unallowed_micros: float, task_rate_micros: float, width: int) -> int:
    """One attempt's next part of the budget: up to an hour of its bid, leaving some for the rest."""
    share = min(task_rate_micros, unallowed_micros / (width + 1))
    return math.ceil(min(unallowed_micros, max(share, task_rate_micros * _LEAST_ALLOWANCE_S / HOUR_S)))
