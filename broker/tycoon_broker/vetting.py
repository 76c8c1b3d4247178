"""What a host says, made safe before the broker acts on it.

A host is believed about its own machine and its own attempts, and about nothing else. Figures that are out
of range are brought within it rather than refused, so a faulty meter does not cost a host its link.
"""

import re
from operator import attrgetter
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tycoon_broker import gangs
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.hosts import check_dedication, check_labels
from tycoon_core.messages.specs import BidRequest
from tycoon_core.messages.status import Status
from tycoon_core.money import MAX_CREDITS, MICROS
from tycoon_core.requests import RANGES

S = TypeVar("S", bound=msgspec.Struct)
_MOST = MAX_CREDITS * MICROS
_LEAST = 1e-12
"""The market divides by some figures, so a smaller one counts as 0."""
_MAX_REVISION = 1 << 62
_MAX_CORES = 1 << 16
_MAX_TEXT_CHARS = 4000
_MAX_WORD_CHARS = 200
_MAX_STRANGERS = 1000
_URL = re.compile(
    r"https?://([\w-]{1,63}(\.[\w-]{1,63}){0,8}\.?|\[[\w:.%]{2,64}\])(?::(?P<port>\d{1,5}))?", re.ASCII
)
_FIGURES = attrgetter(*set(Status.__struct_fields__) - {"state", "reason", "detail", "exit_code"})
_TENANTS = "tenants"


class Vetting:
    """A tenant is an account at a host that the broker has told to take rent from it.

    Only a tenant can be in arrears there. Otherwise any host could have any account's balance held for it.
    """

    def __init__(self, life: Lifecycle) -> None:
        self._life, self._store = life, life.records.store
        self._tenants: set[tuple[str, str]] = set()
        self._leaving: set[tuple[str, str]] = set()

    async def load(self) -> None:
        stored = await self._store.read("HKEYS", _TENANTS)
        self._tenants = {msgspec.msgpack.decode(each, type=tuple[str, str]) for each in stored}

    def note_tenants(self) -> None:
        """Call whenever rents have been set."""
        self._leaving -= (renting := self._life.bids.standings.roll.tenants)
        for tenant in renting - self._tenants:
            self._tenants.add(tenant)
            self._store.write("HSET", _TENANTS, msgspec.msgpack.encode(tenant), 1)

    def forget_tenants(self) -> None:
        """Those that neither paid nor owed rent at this call and the last, which is well before it."""
        hosts = self._life.books.hosts
        settled = {
            (host, account)
            for host, account in self._tenants - self._life.bids.standings.roll.tenants
            if host in hosts and hosts[host].up and account not in hosts[host].arrears_micros
        }
        for tenant in settled & self._leaving:
            self._tenants.remove(tenant)
            self._store.write("HDEL", _TENANTS, msgspec.msgpack.encode(tenant))
        self._leaving = settled

    def vet(self, host: str, message: link.FromHost) -> link.FromHost:
        """Raises InvalidInput for what no agent would say."""
        match message:
            case link.Reports():
                message.reports = self._sent_to(host, _vetted(message.reports))
                message.price_micros = _within_range(message.price_micros)
            case link.Hello():
                _check_offer(message.offer)
                message.reports = self._sent_to(host, _vetted(message.reports))
                message.condition = self._vet_condition(host, message.condition)
            case link.Condition():
                return self._vet_condition(host, message)
            case link.Declined():
                return _tamed(message)
            case link.Ready():
                _require(0 < message.port < 1 << 16, "a port that does not exist")
            case link.FundsWanted():
                _require(len(message.account + message.voucher) <= _MAX_WORD_CHARS, "too long a name")
        return message

    def _sent_to(self, host: str, reports: list[link.Report]) -> list[link.Report]:
        """Without those on ranks that it has only been asked about, which cannot have begun or ended."""
        book, watched = self._life.books.hosts.get(host), self._life.watched

        def is_only_probed(key: int) -> bool:
            job = book and key in book.stakes and watched.get(book.stakes[key].job)
            return bool(job and gangs.is_gathering(job))

        return [report for report in reports if not is_only_probed(report.key)] if watched else reports

    def _vet_condition(self, host: str, condition: link.Condition) -> link.Condition:
        _require(len(condition.cards) <= RANGES["gpus"][1], "too many cards")
        return replace(
            _tamed(condition),
            cards=[
                replace(_tamed(card), strangers=tuple(map(_tamed, card.strangers[:_MAX_STRANGERS])))
                for card in condition.cards
            ],
            arrears_micros={
                account: min(micros, _MOST)
                for account, micros in condition.arrears_micros.items()
                if micros > 0 and (host, account) in self._tenants
            },
        )


def _vetted(reports: list[link.Report]) -> list[link.Report]:
    for report in reports:
        status, bid = report.status, report.bid
        figures = list(filter(None, _FIGURES(status)))
        is_sound = min(figures, default=1) >= _LEAST and sum(figures) <= _MOST  # Never so of a NaN.
        if not is_sound or len(status.detail or "") + len(status.reason or "") > _MAX_TEXT_CHARS:
            report.status = replace(_tamed(status), exit_code=status.exit_code)
        _require(0 <= bid.revision < _MAX_REVISION and 0 <= bid.rate_micros <= _MOST, "an impossible bid")
        if bid.goal:
            BidRequest(**msgspec.structs.asdict(bid.goal))  # Making one checks it.
    return reports


def _check_offer(offer: link.Offer) -> None:
    url = _URL.fullmatch(offer.url)
    _require(url is not None and int(url["port"] or 0) < 1 << 16, "an address that is not a machine's")
    _require(0 < offer.cores <= _MAX_CORES and 0 < offer.mem_bytes <= 1 << 50, "an impossible size")
    _require(len(offer.cards) <= RANGES["gpus"][1], "too many cards")
    _require(len({card.uuid for card in offer.cards}) == len(offer.cards), "a card twice")
    # A card that was lost before the agent started has no known size.
    _require(all(0 <= card.mem_bytes <= 1 << 50 for card in offer.cards), "a card of an impossible size")
    words = [offer.epoch, offer.driver, *(word for card in offer.cards for word in (card.uuid, card.name))]
    _require(all(len(word) <= _MAX_WORD_CHARS for word in words), "too long a name")
    check_labels(offer.labels)
    check_labels(offer.detected)
    # In another case, `host` would get past the label that the broker gives.
    _require(all(name == name.lower() for name in offer.detected), "a detected label in upper case")
    check_dedication(offer.dedicated, offer.allowed)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise InvalidInput(f"It sent {what}.")


def _within_range(figure: float) -> float:
    return min(figure, _MOST) if figure >= _LEAST else 0


def _tamed(message: S) -> S:
    """With its own figures within range, and its own texts cut short."""
    fields = msgspec.structs.asdict(message)
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = value[:_MAX_TEXT_CHARS]
        elif type(value) in (int, float) and name != "key":
            fields[name] = _within_range(value)
    return replace(message, **fields)
