"""What each urgency would buy a job now, what that would cost, and when the job would finish."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from tycoon_broker import outlooks, pacing, portions
from tycoon_broker.appetites import appetite
from tycoon_broker.books import HostBook
from tycoon_broker.dispatcher import Dispatcher, make_plan
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.line import Ask
from tycoon_broker.prospects import Prospect, least_bid, prospect
from tycoon_broker.quotas import Request
from tycoon_broker.rents import Application
from tycoon_broker.rooms import room_at
from tycoon_broker.tallies import gives_back
from tycoon_broker.teams import NOTHING
from tycoon_core import market
from tycoon_core.errors import Unavailable
from tycoon_core.messages.advice import QuoteLine
from tycoon_core.messages.specs import Needs, Wants
from tycoon_core.messages.terms import Bid
from tycoon_core.money import HOUR_S, to_credits, to_micros
from tycoon_core.ranges import parse_array
from tycoon_core.selectors import parse_spread


def quote(life: Lifecycle, dispatcher: Dispatcher, owner: str, needs: Needs) -> list[QuoteLine]:
    bids = [Bid(0, urgency) for urgency in market.URGENCIES]
    if needs.bid is not None:
        bids.append(Bid(0, None, to_micros(needs.bid, "bid")))
    return list(map(_Quoter(life, dispatcher, owner, needs).line, bids))


class _Quoter:
    def __init__(self, life: Lifecycle, dispatcher: Dispatcher, owner: str, needs: Needs) -> None:
        self._life, self._owner, self._needs = life, owner, needs
        spread = needs.spread if isinstance(needs, Wants) else ""
        self._plan = plan = msgspec.structs.replace(make_plan(needs), spread=spread)
        self._spread = parse_spread(spread) if spread else None
        team, shape, longest_s = dispatcher.check(owner, needs, plan)
        self._shape, start = shape, NOTHING.plus(life.quotas.tallies.task(shape), plan.nodes)
        self._limit_s = needs.time_s or longest_s
        self._request = Request(
            owner, team, start, shape.holds, False, gives_back(needs.preemptible, needs.time_s)
        )
        self._books = [book for book in life.queue.matcher.suited(shape) if book.open]
        if len(self._books) < plan.nodes:
            raise Unavailable("No host that could run this job is up.", "See `tycoon hosts`.", code="no_host")
        self._tasks = 1 if plan.array is None else len(parse_array(plan.array))
        self._width = plan.width(self._tasks, needs.cpus, life.queue.matcher.matches(shape).total_cores)
        if self._spread and plan.nodes == 1:
            values = {book.labels[self._spread.key] for book in self._books}
            self._width = min(self._width, len(values) * self._spread.most)

    def line(self, bid: Bid) -> QuoteLine:
        needs, shape, nodes = self._needs, self._shape, self._plan.nodes
        standing = self._life.bids.standing(self._owner)
        paces = self._life.bids.paces
        wants = appetite(self._owner, bid.urgency, shape, self._width, self._tasks, needs.time_s)
        rate, task_size = (
            bid.rate(paces.of(wants)),
            paces.units(wants) / self._width if bid.urgency else shape.size,
        )
        funded, refusal = float(pacing.affordable_micros(standing, rate)), None
        if shape.holds:
            hold = Application(self._owner, shape, bid, rate, 1 / nodes, needs.time_s, needs.preemptible)
            _, refusal = self._life.bids.standings.weigh(hold, standing)
        each = funded / nodes
        quotas, request = self._life.quotas, self._request
        ask = quotas.ask(request, Ask(each, each / task_size if shape.holds else None, limit_s=self._limit_s))
        limit = quotas.binding(request, {})
        barred = (refusal and not ask.guarantors) or limit
        admitting = [] if barred else self._admitting(ask)
        starts = len(best := self._best(admitting, each)) == nodes
        if not starts:
            best = self._best(self._books, each)
        # A gang goes at the pace of its slowest rank.
        cores, card_share = min(fit.cores for fit in best), min(fit.card_share for fit in best)
        paying = sum(min(each, fit.price_micros * cores + fit.card_price_micros * card_share) for fit in best)
        cores *= nodes
        if self._width > nodes and starts:
            paying, cores = _across_hosts(admitting, funded, needs.cpus * self._width)
        if starts and (floor := min(needs.cpus * self._width, quotas.owed_cores(request.team))) > cores:
            paying, cores = min(funded, paying * floor / cores) if cores else 0, floor
        if shape.holds and not starts:
            paying = cores = card_share = 0
        duration_s = None
        if needs.time_s and starts and cores:
            waves_s = math.ceil(self._tasks / self._width) * needs.time_s / card_share
            duration_s = max(self._tasks * needs.time_s * needs.cpus / cores, waves_s)
        return QuoteLine(
            urgency=bid.urgency,
            bid=to_credits(rate),
            host=best[0].host,
            cores=round(cores, 4),
            starts_now=starts,
            paying=to_credits(paying),
            duration_s=duration_s,
            cost=duration_s and to_credits(paying * duration_s / HOUR_S),
            finish_at=duration_s and self._life.clock() + duration_s,
            gpus=round(card_share * shape.gpus * nodes, 4),
            limit=limit.detail if limit else None,
        )

    def _best(self, books: list[HostBook], bid_micros: float) -> list[Prospect]:
        """One for each rank, or as many as there are."""
        ranked = sorted(prospect(book, bid_micros, self._shape, self._needs.prefer) for book in books)
        return list(islice(self._within_spread(ranked), self._plan.nodes))

    def _within_spread(self, ranked: Iterable[Prospect]) -> Iterator[Prospect]:
        taken, spread = Counter[str](), self._spread
        for fit in ranked:
            value = self._life.books.hosts[fit.host].labels[spread.key] if spread else fit.host
            taken[value] += 1
            if taken[value] <= (spread.most if spread else 1):
                yield fit

    def _admitting(self, ask: Ask) -> list[HostBook]:
        shape, bid_micros = self._shape, ask.weight_micros
        claims = self._life.queue.claims_above(ask, self._life.records.last_id + 1, self._life.clock())
        return [
            book
            for book in self._books
            if market.reaches(bid_micros, least_bid(book, shape))
            and (not shape.holds or room_at(book).beside(claims[book.name]).fit(shape, bid_micros))
        ]


def _across_hosts(books: list[HostBook], bid_micros: float, usable: float) -> tuple[float, float]:
    """What an array would pay, and its cores. Idle hosts come first: they are free, but tie up some bid."""
    idle = min(usable, sum(book.offer.cores for book in books if not book.stakes))
    bid_micros *= 1 - portions.EVEN_PART * idle / usable
    pool = outlooks.pool([book for book in books if book.stakes])
    if idle == usable or not pool.cores:
        return 0.0, idle
    price, shares = market.clear(
        pool.cores, [*pool.bids, bid_micros], [*pool.caps, min(pool.cores, usable - idle)]
    )
    return price * shares[-1], idle + shares[-1]
