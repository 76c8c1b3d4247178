"""What the broker knows of each host: what it offers, who bids there, and when either last changed.

Every change ticks one clock and moves the host to the end of a log. A reader that remembers the clock can
therefore visit just the hosts that have changed since.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import msgspec

from tycoon_broker.news import News
from tycoon_core import market
from tycoon_core.messages.cards import CardState
from tycoon_core.messages.link import Condition, Offer


class HostRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """What administrators have set at the broker. It overrides what the host says, and outlasts its entry."""

    draining: bool = False
    labels: dict[str, str | None] = {}
    dedicated: str | None = None
    allowed: list[str] = []


class Family(NamedTuple):
    """Attempts of which at most so many may share one value of `label`."""

    members: Hashable
    label: str


class Hold(NamedTuple):
    """Memory and cards that are set aside for one attempt. With `gpu_mem_bytes` it shares its card."""

    mem_bytes: int
    cards: tuple[str, ...]
    gpu_mem_bytes: int | None


class Stake(msgspec.Struct, frozen=True):
    """One attempt in a host's auction. `ends_at` is when its time limit would end it at full speed."""

    job: int
    bid_micros: float
    wanted_cores: float
    family: Family | None = None
    hold: Hold | None = None
    ends_at: float = math.inf
    began_at: float = 0.0
    is_preemptible: bool = False
    uses_card: bool = True


class HostBook:
    def __init__(self, name: str, offer: Offer, rules: HostRules) -> None:
        self.name = name
        self.up = False
        self.price_micros = 0.0
        self.stakes: dict[int, Stake] = {}
        self.eased_at = 0
        """When a bid or a demand last fell. Until one does, a bid that was too low here stays too low."""
        self.renewed_at = 0
        """When it last opened or changed its capabilities. No verdict from before that holds."""
        self.holds_at = 0
        """When the room for holds last changed."""
        self.card_states: dict[str, CardState] = {}
        self.arrears_micros: dict[str, int] = {}
        self.lacking_bytes = 0
        self.trouble: str | None = None
        self.ghosts: set[int] = set()
        """Attempts that the broker has given up, and that the host has yet to stop."""
        self.strangers: set[int] = set()
        """The keys that it came with and the broker did not know, as after a restore. None is used again."""
        self.memo: dict[Hashable, Any] = {}
        """What has been worked out about it since it last changed, and below, since its holds did."""
        self.holds_memo: dict[Hashable, Any] = {}
        self.describe(offer, rules)

    def describe(self, offer: Offer, rules: HostRules) -> None:
        self.offer, self.rules = offer, rules
        dedication = offer if rules.dedicated is None else rules
        self.dedicated, self.allowed = (dedication.dedicated or "").lower(), dedication.allowed
        given = {name.lower(): (name, value) for name, value in (offer.labels | rules.labels).items()}
        self.given = {name: value for name, value in given.values() if value is not None}
        own = {"host": self.name} | ({"dedicated": self.dedicated} if self.dedicated else {})
        self.shown_labels = {k: v for k, v in offer.detected.items() if k not in given} | self.given | own
        self.labels = {name.lower(): value.lower() for name, value in self.shown_labels.items()}

    @property
    def capabilities(self) -> object:
        return self.offer.cores, self.offer.mem_bytes, self.offer.cards, self.labels, self.allowed

    @property
    def open(self) -> bool:
        return self.up and not self.rules.draining and not self.trouble

    @property
    def off_sale(self) -> object:
        return self.lacking_bytes, [card.uuid for card in self.offer.cards if not self.sells(card.uuid)]

    def sells(self, card: str) -> bool:
        """Nobody can be given a card that has failed, or that a program outside Tycoon uses."""
        state = self.card_states.get(card)
        return not (state and (state.strangers or state.fault))

    def sells_enough(self, cards: int) -> bool:
        return sum(self.sells(card.uuid) for card in self.offer.cards) >= cards

    def rivals(self, job: int | None = None) -> tuple[list[float], list[float]]:
        """The bids and demands of all but one job."""
        others = [stake for stake in self.stakes.values() if stake.job != job]
        return [stake.bid_micros for stake in others], [stake.wanted_cores for stake in others]

    def demands_of(self, job: int | None) -> list[float]:
        return [] if job is None else [s.wanted_cores for s in self.stakes.values() if s.job == job]

    @property
    def entry_micros(self) -> float:
        """The least bid that wins a useful slice."""
        if (least := self.memo.get("entry")) is None:
            least = self.memo["entry"] = market.bid_for(self.offer.cores, *self.rivals(), market.USEFUL_CORES)
        return least


class Books:
    """Change hosts only through this, so that the logs stay true."""

    def __init__(self) -> None:
        self.hosts: dict[str, HostBook] = {}
        self.clock = self.holds_clock = 0
        self.cores = self.mem_bytes = self.gpus = 0
        """Of all hosts, whether or not they are up."""
        self.card_sizes: Counter[int] = Counter()
        self.arrears: Counter[str] = Counter()
        self.crowds: Counter[tuple[Family, str | None]] = Counter()
        self.news: News | None = None
        self._changed: OrderedDict[str, int] = OrderedDict()
        self._equipped: OrderedDict[str, int] = OrderedDict()

    @property
    def size(self) -> float:
        return market.job_size(self.cores, None, self.gpus)

    @property
    def urls(self) -> dict[str, str]:
        return {name: book.offer.url for name, book in self.hosts.items()}

    def changed_since(self, clock: int) -> Iterator[HostBook]:
        """Only open hosts: one that is down or draining comes back into the log when it opens."""
        return map(self.hosts.__getitem__, _since(self._changed, clock))

    def equipped_since(self, clock: int) -> Iterator[str]:
        """Hosts that have come, gone or changed their capabilities."""
        return _since(self._equipped, clock)

    def describe(self, name: str, offer: Offer, rules: HostRules) -> HostBook:
        if self.news:
            self.news.note(name)
        if book := self.hosts.get(name):
            before, was_open = book.capabilities, book.open
            self._count_all(book, -1)
            book.describe(offer, rules)
            self._count_all(book, 1)
            if before == book.capabilities and was_open == book.open:
                return book
        else:
            before, book = None, self.hosts.setdefault(name, HostBook(name, offer, rules))
            self._count_all(book, 1)
        self._touch(book, eased=True, holds=True)
        if before != book.capabilities:
            self._log_equipment(book)
        return book

    def set_up(self, book: HostBook, up: bool) -> None:
        book.up, book.price_micros = up, 0.0
        self._touch(book, eased=True, holds=True)

    def set_condition(self, book: HostBook, condition: Condition) -> None:
        self.arrears -= Counter(book.arrears_micros)
        self.arrears += Counter(condition.arrears_micros)
        book.arrears_micros = condition.arrears_micros
        before = book.off_sale
        book.card_states = {state.uuid: state for state in condition.cards}
        book.lacking_bytes = condition.lacking_bytes
        if self.news:
            self.news.drifted[book.name] = None
        if before != book.off_sale:
            self._touch(book, eased=True, holds=True)
        self.set_trouble(book, condition.trouble)

    def set_trouble(self, book: HostBook, trouble: str | None) -> None:
        if trouble != book.trouble:
            book.trouble = trouble
            self._touch(book, eased=True, holds=True)

    def set_ghosts(self, book: HostBook, ghosts: set[int]) -> None:
        if ghosts != book.ghosts:
            book.ghosts = ghosts
            self._touch(book, eased=True, holds=True)

    def drop(self, book: HostBook) -> None:
        self.set_condition(book, Condition())
        self.set_up(book, False)
        self._count_all(book, -1)
        del self.hosts[book.name]
        if self.news:
            self.news.note(book.name, has_ended=True)
        self._log_equipment(book)

    def put(self, book: HostBook, key: int, stake: Stake) -> None:
        before = book.stakes.get(key)
        if stake == before:
            return
        book.stakes[key] = stake
        if before is None:
            self._count(book, stake, 1)
            if self.news:
                self.news.note(book.name)
        fell = before and (
            stake.bid_micros < before.bid_micros
            or stake.wanted_cores < before.wanted_cores
            or stake.uses_card < before.uses_card
        )
        held = stake.hold and (
            before is None or before.ends_at != stake.ends_at or before.is_preemptible != stake.is_preemptible
        )
        self._touch(book, eased=bool(fell), holds=bool(held))

    def remove(self, book: HostBook, key: int) -> None:
        self._count(book, stake := book.stakes.pop(key), -1)
        self._touch(book, eased=True, holds=stake.hold is not None)
        if self.news:
            self.news.note(book.name)

    def _touch(self, book: HostBook, *, eased: bool, holds: bool) -> None:
        self.clock += 1
        book.memo.clear()
        if holds:
            book.holds_memo.clear()
            if self.news:
                self.news.note(book.name)
            self.holds_clock = book.holds_at = self.clock
        if eased:
            book.eased_at = self.clock
        if self._changed.pop(book.name, None) is None:
            book.renewed_at = self.clock
        if book.open:
            self._changed[book.name] = self.clock

    def _log_equipment(self, book: HostBook) -> None:
        self._equipped.pop(book.name, None)
        self._equipped[book.name] = book.renewed_at = self.clock

    def _count_all(self, book: HostBook, step: int) -> None:
        self.cores += book.offer.cores * step
        self.mem_bytes += book.offer.mem_bytes * step
        self.gpus += len(book.offer.cards) * step
        for card in book.offer.cards:
            self.card_sizes[card.mem_bytes] += step
        for stake in book.stakes.values():
            self._count(book, stake, step)

    def _count(self, book: HostBook, stake: Stake, step: int) -> None:
        if stake.family:
            crowd = stake.family, book.labels.get(stake.family.label)
            self.crowds[crowd] += step
            if not self.crowds[crowd]:
                del self.crowds[crowd]


def _since(log: OrderedDict[str, int], clock: int) -> Iterator[str]:
    for name, at in reversed(log.items()):
        if at <= clock:
            return
        yield name
