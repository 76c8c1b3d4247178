"""What each urgency would buy a job now, what that would cost, and when the job would finish."""

import math

from tycoon_broker import outlooks, pacing, portions
from tycoon_broker.books import HostBook
from tycoon_broker.dispatcher import Dispatcher, make_plan
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.prospects import prospect, reaches
from tycoon_core import market
from tycoon_core.errors import Unavailable
from tycoon_core.messages import link
from tycoon_core.messages.advice import QuoteLine
from tycoon_core.messages.jobs import Needs
from tycoon_core.money import HOUR_S, to_credits, to_micros
from tycoon_core.ranges import parse_array


def quote(life: Lifecycle, dispatcher: Dispatcher, owner: str, needs: Needs) -> list[QuoteLine]:
    plan, standing, now = make_plan(needs), life.bids.standing(owner), life.clock()
    dispatcher.check_feasible(shape := plan.shape(owner, needs))
    if not (books := [book for book in life.queue.matcher.suited(shape) if book.open]):
        raise Unavailable("No host that could run this job is up.", "See `tycoon hosts`.", code="no_host")
    tasks = 1 if plan.array is None else len(parse_array(plan.array))
    width = plan.width(tasks, needs.cpus, life.queue.matcher.matches(shape).total_cores)
    bids = [link.Bid(0, urgency) for urgency in market.URGENCIES]
    if needs.bid is not None:
        bids.append(link.Bid(0, None, to_micros(needs.bid, "bid")))
    lines = []
    for bid in bids:
        rate = bid.rate(pacing.pace_micros(standing, needs.cpus * width))
        funded = pacing.affordable_micros(standing, rate)
        admitting = [book for book in books if reaches(funded, book.entry_micros)]
        best = min(prospect(book, funded, needs.cpus, plan.prefer) for book in admitting or books)
        paying, cores = best.price_micros * best.cores, best.cores
        if width > 1 and admitting:
            paying, cores = _across_hosts(admitting, funded, needs.cpus * width)
        duration_s = cost = None
        if needs.time_s and admitting and cores:
            core_s = tasks * needs.time_s * needs.cpus
            duration_s = max(core_s / cores, math.ceil(tasks / width) * needs.time_s)
            cost = to_credits(paying * core_s / cores / HOUR_S)
        lines.append(
            QuoteLine(
                urgency=bid.urgency,
                bid=to_credits(rate),
                host=best.host,
                cores=round(cores, 4),
                starts_now=bool(admitting),
                paying=to_credits(paying),
                duration_s=duration_s,
                cost=cost,
                finish_at=duration_s and now + duration_s,
            )
        )
    return lines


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
