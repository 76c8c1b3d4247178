"""What each urgency would buy a job now, what that would cost, and when the job would finish."""

import math

from tycoon_broker import outlooks, pacing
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
        price, cores = best.price_micros, best.cores
        if width > 1:
            pool = outlooks.pool(books)
            usable = min(pool.cores, needs.cpus * width)
            price, shares = market.clear(pool.cores, [*pool.bids, funded], [*pool.caps, usable])
            cores = shares[-1]
        duration_s = cost = None
        if needs.time_s and admitting and cores:
            core_s = tasks * needs.time_s * needs.cpus
            duration_s = max(core_s / cores, math.ceil(tasks / width) * needs.time_s)
            cost = to_credits(price * core_s / HOUR_S)
        lines.append(
            QuoteLine(
                urgency=bid.urgency,
                bid=to_credits(rate),
                host=best.host,
                cores=round(cores, 4),
                starts_now=bool(admitting),
                paying=to_credits(price * cores),
                duration_s=duration_s,
                cost=cost,
                finish_at=duration_s and now + duration_s,
            )
        )
    return lines
