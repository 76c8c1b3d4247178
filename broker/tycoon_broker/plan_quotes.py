"""What each urgency would buy a request: its place in a plan with all those that wait already."""

from typing import Any

import msgspec

from tycoon_broker import plan_views
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.plan_cycles import Cycles
from tycoon_broker.views import team_limit
from tycoon_core.errors import Unavailable
from tycoon_core.market import URGENCIES, Urgency
from tycoon_core.messages.advice import QuoteLine
from tycoon_core.messages.specs import JobSpec, Wants
from tycoon_core.money import HOUR_S, to_credits

_LIMIT_S = 0.2


async def quote(
    life: Lifecycle, dispatcher: Dispatcher, cycles: Cycles, owner: str, wants: Wants
) -> list[QuoteLine]:
    async def line(urgency: Urgency | None) -> QuoteLine:
        fields: dict[str, Any] = msgspec.structs.asdict(wants) | {"bid": None if urgency else wants.bid}
        job = dispatcher.draft(owner, JobSpec(command=["quote"], urgency=urgency, **fields))
        job.record.terms.id = 0
        snapshot = await cycles.snapshot(job)
        snapshot.problem.limit_s = _LIMIT_S
        plan = await cycles.solver.solve(snapshot.problem)
        if (booking := next((each for each in plan.bookings if each.job == job.id), None)) is None:
            raise Unavailable(
                "Too few hosts that could run this job are up.", "See `tycoon hosts`.", code="no_host"
            )
        info, limit = plan_views.plan_info(life, job, snapshot.course(booking)), team_limit(life, job)
        way, terms = job.record.plan.request[booking.alternative], job.record.terms
        duration_s = booking.finish_s - booking.start_s
        return QuoteLine(
            urgency=urgency,
            bid=to_credits(terms.bid.rate(terms.pace_micros)),
            host=info.hosts[0],
            cores=round(way.cpus * way.nodes * way.time_s / duration_s, 4),
            starts_now=not (booking.start_s or job.id in snapshot.barred),
            paying=round(info.cost * HOUR_S / duration_s, 6),
            duration_s=duration_s,
            cost=info.cost,
            finish_at=info.finish_at,
            gpus=way.gpus * way.nodes,
            limit=limit.detail if limit else None,
            plan=info,
        )

    levels: list[Urgency | None] = [*URGENCIES, *[None] * (wants.bid is not None)]
    return [await line(urgency) for urgency in levels]
