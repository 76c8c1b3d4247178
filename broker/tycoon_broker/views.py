"""The broker's state as users are shown it."""

import msgspec

from tycoon_broker import pacing
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.placement import best_prospect
from tycoon_broker.records import JobRecord
from tycoon_core.errors import Unavailable
from tycoon_core.market import URGENCIES, USEFUL_CORES
from tycoon_core.messages import link
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.jobs import HostInfo, JobInfo, Needs, QuoteLine
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import HOUR_S, to_credits, to_micros

_replace = msgspec.structs.replace


def job_view(
    dispatcher: Dispatcher, record: JobRecord, viewer: Member, *, host_silent: bool = False
) -> JobInfo:
    terms, status = record.terms, record.status
    if not status.finished and record.host is None:
        terms = _replace(terms, pace_micros=dispatcher.pace(terms.owner, terms.cpus))
        if dispatcher.links and not dispatcher.is_solvent(terms):
            reason = "out_of_credits"
            detail = "Its account cannot pay this bid, so it waits for income or for leftover capacity."
        elif dispatcher.links:
            reason = "outbid"
            detail = f"It waits until its bid wins {USEFUL_CORES} of a core."
        else:
            reason, detail = "no_host", "It waits for a host to come up."
        status = _replace(status, reason=reason, detail=detail)
    elif not status.finished and (host_silent or record.host not in dispatcher.links):
        detail = f"{record.host} does not answer. The job goes on; changes reach it when the host returns."
        status = _replace(status, reason="host_unreachable", detail=detail)
    return link.job_info(terms, status, record.host, viewer)


def host_views(dispatcher: Dispatcher) -> list[HostInfo]:
    views = []
    for name, book in sorted(dispatcher.books.items()):
        statuses = [job.record.status for job in dispatcher.jobs_at(name)]
        views.append(
            HostInfo(
                name=name,
                url=book.offer.url,
                state="up" if name in dispatcher.links else "down",
                driver=book.offer.driver,
                cores=book.offer.cores,
                mem_bytes=book.offer.mem_bytes,
                labels=book.offer.labels,
                price=to_credits(book.price_micros),
                jobs=len(statuses),
                paid_cores=round(sum(status.paid_cores for status in statuses), 4),
                measured_cores=round(sum(status.measured_cores for status in statuses), 4),
            )
        )
    return views


def quote(dispatcher: Dispatcher, standing: Standing, needs: Needs) -> list[QuoteLine]:
    dispatcher.check_feasible(needs)
    bids = [link.Bid(0, urgency) for urgency in URGENCIES]
    if needs.bid is not None:
        bids.append(link.Bid(0, None, to_micros(needs.bid, "bid")))
    lines = []
    for bid in bids:
        rate = bid.rate(pacing.pace_micros(standing, needs.cpus))
        funded = pacing.affordable_micros(standing, rate)
        best = best_prospect(dispatcher.books_up(), funded, needs.cpus, needs.mem_bytes)
        if best is None:
            raise Unavailable("No host that could run this job is up.", "See `tycoon hosts`.", code="no_host")
        paying = best.price_micros * best.cores
        duration_s = needs.time_s * needs.cpus / best.cores if needs.time_s and best.useful else None
        lines.append(
            QuoteLine(
                urgency=bid.urgency,
                bid=to_credits(rate),
                host=best.host,
                cores=round(best.cores, 4),
                starts_now=best.useful,
                paying=to_credits(paying),
                duration_s=duration_s,
                cost=None if duration_s is None else to_credits(paying * duration_s / HOUR_S),
            )
        )
    return lines
