"""What a bid would buy at one host. The broker predicts each auction with the host's own rule.

An array is one bidder there: its tasks' bids and demands add up.
"""

from typing import NamedTuple

from tycoon_broker.books import HostBook
from tycoon_broker.matching import Shape
from tycoon_broker.rooms import room_at
from tycoon_core import market
from tycoon_core.selectors import parse_preferences

IRRESISTIBLE_MICROS = 1e18
_IDLE_TASK = 0.25
"""The part of its CPUs that a sleeping task counts for, which bounds how many an array can have at a host."""


class Prospect(NamedTuple):
    """Prospects sort best first: by what the share is worth, then by price, then so that whole cards stay
    free together, then the least busy host. A job that shares a card goes first by `packing`.
    """

    packing: tuple[float, bool]
    negated_worth: float
    price_micros: float
    free_cards: int
    load: float
    host: str
    cores: float
    card_share: float
    card_price_micros: float

    def is_bought_by(self, bid_micros: float, shape: Shape) -> bool:
        """Of a best prospect: whether this bid gets the same. All that buy all the CPUs pay one price."""
        is_whole = self.cores >= shape.cpus and not shape.gpu_mem_bytes
        return is_whole and bid_micros > self.price_micros * shape.cpus


def least_bid(book: HostBook, shape: Shape, array: int | None = None) -> float:
    """What a job, or each of an array's tasks, must bid for one more to start here, if there is room."""
    least = _least_for_cores(book, shape.cpus, array)
    if shape.gpu_mem_bytes and (room := room_at(book)).has_room(shape):
        return max(least, room.least_bid(shape))
    return least


def _least_for_cores(book: HostBook, cpus: float, array: int | None) -> float:
    """An array adds a task if it can win room for that.

    Beside a rival it is enough that it wins all that its tasks here can use: it then runs one more than it
    has room for, so that its unmet demand shows in the price.
    """
    if not (own := book.demands_of(array)):
        return book.entry_micros
    bids, caps = book.rivals(array)
    held = sum(max(wanted, cpus * _IDLE_TASK) for wanted in own)
    contested = any(bid and cap for bid, cap in zip(bids, caps, strict=True))
    needed = held if contested else held + cpus * _IDLE_TASK
    return market.bid_for(book.offer.cores, bids, caps, needed) / (len(own) + 1)


def preference(book: HostBook, prefer: str) -> float:
    """What a core here is worth to the job: each preference that is met adds its weight, in percent."""
    met = (
        weight
        for weight, requirements in parse_preferences(prefer)
        if all(requirement.matches(book.labels) for requirement in requirements)
    )
    return 1 + sum(met) / 100


def best_prospect(book: HostBook, shape: Shape, prefer: str, array: int | None) -> Prospect:
    """What no bid could better. Plain jobs that differ only in what they hold or require share it."""
    if array is not None or shape.gpu_mem_bytes:
        return prospect(book, IRRESISTIBLE_MICROS, shape, prefer, array)
    if (key := (Prospect, shape.cpus, prefer)) not in book.memo:
        book.memo[key] = prospect(book, IRRESISTIBLE_MICROS, shape, prefer)
    best: Prospect = book.memo[key]
    return best


def prospect(
    book: HostBook, bid_micros: float, shape: Shape, prefer: str = "", array: int | None = None
) -> Prospect:
    own, (bids, caps), liking = book.demands_of(array), book.rivals(array), preference(book, prefer)
    wanted = sum(own) + shape.cpus
    price, shares = market.clear(book.offer.cores, [*bids, bid_micros * (len(own) + 1)], [*caps, wanted])
    cores, packing, free_cards = shares[-1] * shape.cpus / wanted, (0.0, False), 0
    card_share, card_price = 1.0, 0.0
    if book.offer.cards:
        free_cards = len((room := room_at(book)).free_cards)
        if shape.gpu_mem_bytes and (card := room.card_to_share(shape, bid_micros)):
            card_price, (*_, card_share) = card.buys(bid_micros)
            packing = (-liking, not card.bids)
    worth, load = round(cores * card_share * liking, 6), (sum(caps) + wanted) / book.offer.cores
    return Prospect(packing, -worth, price, free_cards, load, book.name, cores, card_share, card_price)
