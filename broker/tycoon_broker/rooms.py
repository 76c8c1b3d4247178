"""What is left of a host's memory and cards, and which of it a job would get. Nothing is ever sold twice."""

import copy
import math
from bisect import bisect_left
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field
from typing import Self

from tycoon_broker.books import Hold, HostBook, Stake
from tycoon_broker.matching import Shape
from tycoon_core import market
from tycoon_core.messages.cards import CardOffer


@dataclass
class CardRoom:
    """A card that nobody holds whole, with the bid and the demand of each job that shares it."""

    offer: CardOffer
    free_bytes: int
    bids: list[float] = field(default_factory=list)
    caps: list[float] = field(default_factory=list)

    @property
    def entry_micros(self) -> float:
        return market.bid_for(1, self.bids, self.caps, market.USEFUL_CORES)

    def buys(self, bid_micros: float) -> market.Clearing:
        """The price, and last of the shares that of a newcomer who could use the whole card."""
        return market.clear(1, [*self.bids, bid_micros], [*self.caps, 1])


class Room:
    def __init__(self, book: HostBook, leaving: Collection[int] = ()) -> None:
        """As if the attempts in `leaving` had ended. `room_at` gives the room as it is."""
        self.mem_bytes = book.offer.mem_bytes - book.lacking_bytes
        cards = {
            card.uuid: CardRoom(card, card.mem_bytes) for card in book.offer.cards if book.sells(card.uuid)
        }
        for key, stake in book.stakes.items():
            if stake.hold is None or key in leaving:
                continue
            self.mem_bytes -= stake.hold.mem_bytes
            for uuid in cards.keys() & stake.hold.cards:
                if stake.hold.gpu_mem_bytes is None:
                    del cards[uuid]
                else:
                    cards[uuid].free_bytes -= stake.hold.gpu_mem_bytes
                    cards[uuid].bids.append(stake.bid_micros)
                    cards[uuid].caps.append(float(stake.uses_card))
        # Smallest first, so that large cards are left for the jobs that need them.
        self.cards = sorted(cards.values(), key=lambda card: (card.offer.mem_bytes, card.offer.index))
        if book.ghosts:  # Attempts that were given up still run there, holding nobody knows what.
            self.mem_bytes, self.cards = 0, []

    def beside(self, claims: Sequence[Shape]) -> Self:
        """What is left once the claims have been set aside."""
        if not claims:
            return self
        room = copy.copy(self)
        room.cards = list(self.cards)
        for claim in claims:
            room._set_aside(claim)
        return room

    @property
    def free_cards(self) -> list[CardRoom]:
        return [card for card in self.cards if not card.bids]

    def lacks(self, shape: Shape) -> tuple[float, float]:
        """The part of the memory, and of the cards, that the job needs and that is not there."""
        memory = max(0.0, 1 - self.mem_bytes / shape.mem_bytes) if shape.mem_bytes else 0.0
        if shape.gpu_mem_bytes:
            most = max((card.free_bytes for card in self.cards), default=0)
            return memory, max(0.0, 1 - most / shape.gpu_mem_bytes)
        return memory, max(0.0, 1 - len(self.free_cards) / shape.gpus) if shape.gpus else 0.0

    def has_room(self, shape: Shape) -> bool:
        return not any(self.lacks(shape))

    def least_bid(self, shape: Shape) -> float:
        """What it takes to win a useful part of a card that has room."""
        return min(card.entry_micros for card in self._fitting(shape)) if shape.gpu_mem_bytes else 0.0

    def card_to_share(self, shape: Shape, bid_micros: float) -> CardRoom | None:
        """One that is shared already, if the bid wins a useful part of it, so that whole cards stay free."""
        useful = (card for card in self._fitting(shape) if market.reaches(bid_micros, card.entry_micros))
        return min(
            useful,
            key=lambda card: (not card.bids, -round(card.buys(bid_micros).cores[-1], 6), card.free_bytes),
            default=None,
        )

    def fit(self, shape: Shape, bid_micros: float) -> Hold | None:
        if not self.has_room(shape):
            return None
        cards = self.free_cards[: shape.gpus]
        if shape.gpu_mem_bytes:
            if (card := self.card_to_share(shape, bid_micros)) is None:
                return None
            cards = [card]
        return Hold(shape.mem_bytes or 0, tuple(card.offer.uuid for card in cards), shape.gpu_mem_bytes)

    def _fitting(self, shape: Shape) -> list[CardRoom]:
        return [card for card in self.cards if card.free_bytes >= (shape.gpu_mem_bytes or 0)]

    def _set_aside(self, claim: Shape) -> None:
        """Take the cards nearest to serving the claim. With nobody let in, they can only get nearer."""
        self.mem_bytes -= claim.mem_bytes or 0
        if not (claim.gpus and self.cards):
            return
        large = [card for card in self.cards if card.offer.mem_bytes >= (claim.gpu_mem_bytes or 0)]
        large.sort(key=lambda card: -card.free_bytes if claim.gpu_mem_bytes else len(card.bids))
        for card in large[: claim.gpus]:
            self.cards.remove(card)


def room_at(book: HostBook) -> Room:
    room: Room = book.memo.get(Room) or book.memo.setdefault(Room, Room(book))
    return room


def distance(book: HostBook, shape: Shape) -> tuple[float, float] | None:
    """When the holders' time limits say that there will be room, and how much is lacking now.

    None if there would be no room even without any holder, as when a card has failed.
    """
    if (needs := shape.held) not in book.holds_memo:
        book.holds_memo[needs] = _distance(book, shape)
    found: tuple[float, float] | None = book.holds_memo[needs]
    return found


def _distance(book: HostBook, shape: Shape) -> tuple[float, float] | None:
    if (holders := must_leave(book, shape)) is None:
        return None
    return holders[-1].ends_at if holders else -math.inf, sum(room_at(book).lacks(shape))


def must_leave(book: HostBook, shape: Shape, gone: Set[int] = frozenset()) -> list[Stake] | None:
    """The holders that are expected to end before there is room: by their limits, and then the youngest."""
    stakes = book.stakes
    keys = [key for key, stake in stakes.items() if stake.hold and key not in gone]
    keys.sort(key=lambda key: (stakes[key].ends_at, -stakes[key].began_at))
    needed = bisect_left(
        range(len(keys) + 1), True, key=lambda n: Room(book, {*gone, *keys[:n]}).has_room(shape)
    )
    return None if needed > len(keys) else [stakes[key] for key in keys[:needed]]
