"""Acts on a plan, by saying where each request may queue. It starts nothing itself.

A job whose turn has come enters the ordinary line with its ordinary bid, limited to its planned hosts. So
bids, limits and guarantees decide as they would for any job, and a plan that is out of date does no harm.
"""

import heapq
import math
from collections.abc import Iterator, Sequence

from tycoon_broker.jobs import Course, LiveJob, rank_shape
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.plan_snapshot import Snapshot
from tycoon_broker.rooms import room_at
from tycoon_broker.solver.problem import Booking, Host, Plan

MOST_REQUESTS = 256
_STARTS_AT_ONCE = 4


class Planner:
    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._last: tuple[Sequence[Booking], Sequence[Host]] = [], []

    def waiting(self) -> list[LiveJob]:
        """Those that are planned together: the best bids, and then the earliest due."""

        def turn(job: LiveJob) -> tuple[float, float]:
            terms = job.record.terms
            return -terms.rate_micros / job.shape.size / job.record.plan.nodes, job.due_at or math.inf

        jobs = self._life.requests.values()
        return list(jobs) if len(jobs) <= MOST_REQUESTS else heapq.nsmallest(MOST_REQUESTS, jobs, key=turn)

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._life)
        snapshot.recall(*self._last)
        return snapshot

    def apply(self, snapshot: Snapshot, plan: Plan) -> Iterator[None]:
        """Between two steps the caller may attend to other things."""
        life, self._last = self._life, (plan.bookings, snapshot.problem.hosts)
        first_s: dict[str, float] = {}
        courses: dict[int, Course] = {}
        booked = {snapshot.problem.hosts[host].name for each in plan.bookings for host in each.hosts}
        for booking in plan.bookings:
            if job := life.requests.get(booking.job):
                courses[job.id] = planned = self._course(job, snapshot, booking, first_s, booked)
                for name in planned.hosts if job.id not in snapshot.barred else ():
                    first_s.setdefault(name, booking.start_s)
            yield
        # Those that leave the line go first, so that none of them takes what is planned for another.
        changes = [
            (job, courses.get(job.id)) for job in life.requests.values() if job.course or job.id in courses
        ]
        for job, course in changes:
            if job.course and job.course.among and job.course.among != (course and course.among):
                life.set_course(job, None)
        changes.sort(key=lambda change: change[1].start_at if change[1] else 0)
        entered = 0
        for job, course in changes:
            is_outdated = course and not snapshot.changed_hosts().isdisjoint(course.hosts)
            if job.id in life.requests and life.set_course(job, None if is_outdated else course):
                life.queue.look_ahead(job.id, life.bids.ask(job, life.bids.weigh(job)[0]).weight_micros)
                entered += bool(course and course.start_at == snapshot.now)
                if entered == _STARTS_AT_ONCE:
                    entered = 0
                    life.schedule()
            yield
        life.schedule()

    def _course(
        self, job: LiveJob, snapshot: Snapshot, booking: Booking, first_s: dict[str, float], booked: set[str]
    ) -> Course:
        """A job that is next for memory or cards queues for them already, as far as its bid goes.

        Otherwise a plain job would take them in the moment between their release and the next plan.
        """
        names = (course := snapshot.course(booking)).hosts
        way, books = job.record.plan.request[booking.alternative], self._life.books.hosts
        shape, start_s = rank_shape(way), booking.start_s

        def is_full(name: str) -> bool:
            return name in books and not room_at(books[name]).has_room(shape)

        among: frozenset[str] | None = None
        if not start_s or job.id in snapshot.barred:
            among = frozenset(names)
        elif any(map(is_full, names)) and all(first_s.get(name, start_s) >= start_s for name in names):
            # A host that is as good will do if it comes free first. A job that can be late may
            # also bid for those that are planned for later ones, since estimates are often wrong.
            taken = first_s if job.due_at else booked
            alike = self._life.queue.matcher.matches(job.part_shapes(way)[0]).cores if way.nodes == 1 else ()
            among = frozenset([*names, *(name for name in alike if name not in taken and is_full(name))])
        return course._replace(among=among)
