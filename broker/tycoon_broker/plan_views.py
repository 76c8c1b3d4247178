"""A request's plan as users are shown it, for a job and for a quote."""

from tycoon_broker.jobs import Course, LiveJob, rank_shape
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.prospects import prospect
from tycoon_core.messages.jobs import PlanInfo
from tycoon_core.money import HOUR_S, format_credits, to_credits
from tycoon_core.text import some_of
from tycoon_core.units import format_duration


def plan_info(life: Lifecycle, job: LiveJob, course: Course) -> PlanInfo:
    """The cost is at today's prices: those of cores at its hosts, and the going price of what it holds."""
    terms, way = job.record.terms, job.record.plan.request[course.alternative]
    shape, most = rank_shape(way), terms.bid.rate(terms.pace_micros) / way.nodes
    rent, paying = life.bids.standings.going.of(shape) * shape.holds, 0.0
    for book in filter(None, map(life.books.hosts.get, course.hosts)):
        # A job that waits will not have to outbid those that it waits for.
        price = (
            book.price_micros if course.start_at > life.clock() else prospect(book, most, shape).price_micros
        )
        paying += min(most, rent + price * way.cpus)
    deadline = terms.bid.goal and terms.bid.goal.deadline
    return PlanInfo(
        alternative=str(way),
        hosts=list(course.hosts),
        start_at=course.start_at,
        finish_at=course.finish_at,
        cost=to_credits(paying * (course.finish_at - course.start_at) / HOUR_S),
        meets_deadline=course.finish_at <= deadline if deadline else None,
    )


def words(job: LiveJob, plan: PlanInfo, now: float) -> str:
    start = f"in {format_duration(plan.start_at - now)}" if plan.start_at > now else "now"
    said = (
        f"It is planned to start on {some_of(plan.hosts)} {start} "
        f"and to finish in {format_duration(max(0, plan.finish_at - now))}, "
        f"for about {format_credits(plan.cost)} credits."
    )
    if plan.meets_deadline is False and job.due_at:
        said += f" Its deadline cannot be met: that is {format_duration(plan.finish_at - job.due_at)} late."
    return said
