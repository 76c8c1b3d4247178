"""A simulated host: the far end of the broker's link. Between two clearings all its rates are constant."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from tycoon_core import market
from tycoon_core.messages import link
from tycoon_core.messages.cards import CardOffer
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Terms
from tycoon_core.money import HOUR_S
from tycoon_hostagent.holdings import Tally
from tycoon_sim.market.accounts import Account, Bank
from tycoon_sim.model import Host, Job

CARD_BYTES = 80 << 30
MODEL_LABEL = "gpu.model"


@dataclass(eq=False, slots=True)
class Run:
    """A job in the broker's sense. It sleeps while it has no `work`; if it `lingers`, it outlives that."""

    account: Account
    work: Job | None
    left_s: float
    on_done: Callable[["Run"], None]
    lingers: bool = False
    slowdowns: Mapping[str, float] = field(default_factory=dict)
    """How many times as long its work takes on each model of card."""
    id: int = 0
    host: "SimulatedHost | None" = None
    start_s: float = math.nan
    terms: Terms = field(init=False)
    status: Status = field(init=False)
    tally: Tally | None = None
    bid_micros: float = 0.0
    speed: float = 0.0
    for_use_micros: float = 0.0
    """An hour, for cores and a card's time; and below, what has accrued of that."""
    due_micros: float = 0.0


class SimulatedHost:
    def __init__(
        self, name: str, host: Host, label: str, runs: dict[int, Run], clock: Callable[[], float]
    ) -> None:
        self.name, self.model = name, host
        cards = [CardOffer(f"{name}-{at}", at, label, CARD_BYTES) for at in range(host.gpus)]
        labels = {MODEL_LABEL: label} if cards else {}
        self.offer = link.Offer("", "", "simulated", host.cores, host.mem_bytes, {}, labels, cards=cards)
        self.runs: dict[int, Run] = {}
        """By job."""
        self.price_micros = 0.0
        self.stale = False
        """Whether it must clear again."""
        self.unreported: dict[Run, None] = {}
        """Those with news that cannot wait for the next round."""
        self._submitted, self._clock = runs, clock

    def send(self, message: msgspec.Struct) -> None:
        """Without arrays or retries, an attempt's key is its job's id."""
        match message:
            case link.Amend() if run := self.runs.get(message.id):
                terms = run.terms
                terms.bid, terms.pace_micros = message.bid, message.pace_micros
                terms.steered_micros, terms.portion = message.steered_micros, message.portion
            case link.Assign():
                run = self.runs[message.terms.id] = self._submitted[message.terms.id]
                run.terms = terms = message.terms
                run.host, run.status = self, Status(state="running", started_at=self._clock())
                run.left_s *= run.slowdowns.get(self.model.gpu_model, 1)
                self.unreported[run] = None
                run.tally = Tally() if terms.mem_bytes or terms.cards else None
            case link.Rent() if run := self.runs.get(message.key):
                terms, run.status.rent_micros = run.terms, message.rate_micros
            case link.Amend() | link.Rent() | link.Forget():
                return
            case _:
                raise AssertionError(f"{message} is not simulated")
        run.bid_micros, self.stale = terms.rate_micros * terms.portion, True

    def close(self) -> None:
        raise AssertionError("a simulated link never drops")

    def clear(self) -> None:
        runs, self.stale = list(self.runs.values()), False
        bids = [run.bid_micros * run.account.funded for run in runs]
        wanted = [run.work.cpus if run.work else 0.0 for run in runs]
        self.price_micros, shares = price, _ = market.clear(self.model.cores, bids, wanted)
        cards = _clear_cards(runs, bids) if self.offer.cards else {}
        for run, bid, want, cores in zip(runs, bids, wanted, shares, strict=True):
            status, (card_price, card_share) = run.status, cards.get(run, (0.0, 1.0))
            if want != status.wanted_cores:
                self.unreported[run] = None
            run.speed = run.work.speed(cores, card_share) if run.work else 0.0
            run.for_use_micros = paying = price * cores + card_price * card_share
            if run.tally:
                run.tally.advance(self._clock(), run.bid_micros, rent := status.rent_micros)
                paying = min(rent + paying, max(rent, run.bid_micros))
                status.paid_gpus = card_share * len(run.terms.cards)
                status.measured_gpus = run.work.gpus * run.work.gpu_part * run.speed if run.work else 0.0
            run.account.paying_micros += paying - status.paying_micros
            status.funded_micros, status.wanted_cores, status.paying_micros = bid, want, paying
            status.paid_cores = status.measured_cores = cores

    def advance(self, seconds: float) -> None:
        hours = seconds / HOUR_S
        for run in self.runs.values():
            status, work_s = run.status, run.speed * seconds
            run.left_s -= work_s
            run.due_micros += run.for_use_micros * hours
            status.work_s += work_s
            status.cpu_s += status.paid_cores * seconds
            if run.tally:
                status.gpu_idle_s = 0.0 if run.work or not run.terms.cards else status.gpu_idle_s + seconds

    def charge(self, run: Run, bank: Bank) -> None:
        now, rent, for_use = self._clock(), 0, int(run.due_micros)
        run.due_micros -= for_use
        if run.tally:
            run.tally.advance(now, run.bid_micros)
            rent, for_use = run.tally.collect(for_use)
        if rent or for_use:
            run.status.spent_micros += rent + bank.charge(run.account, rent, for_use, now)

    def remove(self, run: Run) -> None:
        del self.runs[run.id]
        run.account.paying_micros -= run.status.paying_micros
        run.status.exit_code = 0
        run.status.finish("succeeded", None, None, self._clock())
        self.stale, self.unreported[run] = True, None

    def reports(self) -> link.Reports:
        """Statuses are copied, as the wire would, so that the broker can compare one with the last."""
        runs, self.unreported = self.unreported, {}
        reports = [link.Report(run.id, run.terms.bid, replace(run.status)) for run in runs]
        return link.Reports(self.price_micros, reports)


def _clear_cards(runs: list[Run], bids: list[float]) -> dict[Run, tuple[float, float]]:
    """For each job that shares a card, the price there and its part of the time."""
    sharers: defaultdict[str, dict[Run, float]] = defaultdict(dict)
    for run, bid in zip(runs, bids, strict=True):
        if run.terms.gpu_mem_bytes:
            sharers[run.terms.cards[0]][run] = bid
    cleared = {}
    for card in sharers.values():
        wanted = [run.work.gpu_part if run.work else 0.0 for run in card]
        price, shares = market.clear(1, list(card.values()), wanted)
        cleared.update({run: (price, share) for run, share in zip(card, shares, strict=True)})
    return cleared
