"""What a bid would buy at one host. The broker predicts each auction with the host's own rule.

An array is one bidder there: its tasks' bids and demands add up.
"""

from typing import NamedTuple

from tycoon_broker.books import HostBook
from tycoon_core import market
from tycoon_core.selectors import parse_preferences

_IDLE_TASK = 0.25
"""The part of its CPUs that a sleeping task counts for, which bounds how many an array can have at a host."""
_ROUNDING = 1e-6


class Prospect(NamedTuple):
    """Prospects sort best first: by what the cores are worth, then the cheapest, then the least busy host."""

    negated_worth: float
    price_micros: float
    load: float
    host: str
    cores: float


def least_bid(book: HostBook, cpus: float, array: int | None = None) -> float:
    """What a job, or each of an array's tasks, must bid for one more to start here.

    An array adds a task if it can win room for that. Beside a rival it is enough that it wins all that its
    tasks here can use: it then runs one more than it has room for, so that its unmet demand shows in the
    price.
    """
    if not (own := book.demands_of(array)):
        return book.entry_micros
    bids, caps = book.rivals(array)
    held = sum(max(wanted, cpus * _IDLE_TASK) for wanted in own)
    contested = any(bid and cap for bid, cap in zip(bids, caps, strict=True))
    needed = held if contested else held + cpus * _IDLE_TASK
    return market.bid_for(book.offer.cores, bids, caps, needed) / (len(own) + 1)


def reaches(bid_micros: float, least_micros: float) -> bool:
    return bid_micros >= least_micros * (1 - _ROUNDING)


def preference(book: HostBook, prefer: str) -> float:
    """What a core here is worth to the job: each preference that is met adds its weight, in percent."""
    met = (
        weight
        for weight, requirements in parse_preferences(prefer)
        if all(requirement.matches(book.labels) for requirement in requirements)
    )
    return 1 + sum(met) / 100


def prospect(
    book: HostBook, bid_micros: float, cpus: float, prefer: str = "", array: int | None = None
) -> Prospect:
    own, (bids, caps) = book.demands_of(array), book.rivals(array)
    wanted = sum(own) + cpus
    price, shares = market.clear(book.offer.cores, [*bids, bid_micros * (len(own) + 1)], [*caps, wanted])
    cores = shares[-1] * cpus / wanted
    worth = round(cores * preference(book, prefer), 6)
    return Prospect(-worth, price, (sum(caps) + wanted) / book.offer.cores, book.name, cores)
