"""A job's way from the queue to its end, and the jobs that wait for it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from tycoon_broker import endings, gangs, requests
from tycoon_broker.attempts import Attempts
from tycoon_broker.bids import Bids, Link
from tycoon_broker.books import Books
from tycoon_broker.groups import Kind, Spot
from tycoon_broker.jobs import Course, LiveJob
from tycoon_broker.leaps import Leaps
from tycoon_broker.placement import Queue
from tycoon_broker.quotas import Quotas
from tycoon_broker.records import Records
from tycoon_core.dependencies import is_met
from tycoon_core.messages.settlement import Standing
from tycoon_core.messages.status import Status
from tycoon_core.selectors import parse_spread

_PASS_STARTS = 500
"""The rest follow after the next sync, so that a large array does not keep other requests waiting."""


def kind_of(job: LiveJob) -> Kind:
    terms, plan, bid = job.record.terms, job.record.plan, job.record.terms.bid
    alike = (terms.owner, terms.team, bid.urgency, bid.rate_micros, not job.unallowed_micros)
    shape = job.shape
    return Kind(
        shape,
        bidder=job.id
        if job.is_array or bid.goal or plan.request
        else (alike, terms.time_s, terms.longest_s, shape.holds and terms.preemptible),
        prefer=plan.prefer,
        family=job.family,
        most_together=parse_spread(plan.spread).most if plan.spread else 0,
        array=job.id if job.is_array else None,
        nodes=plan.nodes,
    )


class Lifecycle:
    """Handlers make their changes, `touch` the jobs, and end with `schedule`."""

    def __init__(
        self, records: Records, standing: Callable[[str], Standing], clock: Callable[[], float]
    ) -> None:
        self.records = records
        self.clock = self.timer = clock
        self.lease_s: float | None = None
        """The roster sets this to its patience with a silent host, and `timer` to one that never jumps."""
        self.leaps = Leaps()
        self.books = Books()
        self.quotas = Quotas(self.books, records.live)
        self.queue = Queue(self.books, self.quotas)
        self.links: dict[str, Link] = {}
        self.bids = Bids(records, self.books, self.queue.matcher, self.links, standing, self.quotas)
        self.attempts = Attempts(self)
        self.placed: dict[int, LiveJob] = {}
        """The jobs that have an attempt at a host."""
        self.watched: dict[int, LiveJob] = {}
        """Those of them that hold memory or cards, or are gangs."""
        self.requests: dict[int, LiveJob] = {}
        """The jobs that wait for the planner to say where they may queue."""
        self.on_news: Callable[[], None] = lambda: None
        """Called when a new plan may be better than the last."""
        self._news_at = self._courses_at = 0
        self._touched: dict[LiveJob, None] = {}
        self._dependents: defaultdict[int, list[LiveJob]] = defaultdict(list)

    def resume(self, job: LiveJob) -> None:
        """Take up a job as it was stored. Its hosts say what it bids when they connect."""
        for attempt in job.attempts.values():
            self.attempts.stake(job, attempt, 0)
        if gangs.is_gathering(job):
            self.touch(job)
        self.admit(job)

    def admit(self, job: LiveJob, awaited: Sequence[LiveJob] = ()) -> None:
        """Queue a job, or have it wait for others. `awaited` are those of them that may have ended."""
        # One that had finished when it was read may have been run again since.
        for other in (self.records.live.get(each.id, each) for each in awaited):
            if other.finished and (refusal := self.judge_dependency(job, other)):
                self.finish(job, refusal)
                return
        self.quotas.tallies.note(job)
        for job_id in job.record.after:
            self._dependents[job_id].append(job)
        self._requeue(job)
        self.bids.follow_goal(job, self.clock())

    def touch(self, job: LiveJob) -> None:
        self._touched[job] = None

    def schedule(self) -> None:
        """End the touched jobs that are over, start what can start, and store every job that has changed."""
        changed: dict[LiveJob, None] = {}
        while self._touched:
            job, _ = self._touched.popitem()
            if job.finished:
                continue
            changed[job] = None
            for attempt in list(job.attempts.values()) if gangs.cannot_gather(job, self.links) else ():
                self.attempts.take_back(job, attempt)
            self._requeue(job)
            if not job.attempts and (job.halted or not job.tasks.unfinished):
                self.finish(job, endings.outcome(job))
            elif job.record.declined and not (job.attempts or self._has_hosts_left(job)):
                self.finish(job, endings.declined(job))
        self._drop_outdated_courses()
        starts = 0
        for job_id, spots, bid_micros in islice(
            self.queue.place(self.bids.next_ask, self.clock()), _PASS_STARTS
        ):
            job, starts = self.records.live[job_id], starts + 1
            self._start(job, spots, bid_micros)
            changed[job] = None
        for job in changed:
            if not job.finished:
                self.bids.repace(job)
                self.records.save(job)
        self.bids.repace_sharers()
        if starts == _PASS_STARTS:
            self.records.store.then(self.schedule)
        if self.requests and (changed or self._news_at != self.books.holds_clock):
            self._news_at = self.books.holds_clock
            self.on_news()

    def _drop_outdated_courses(self) -> None:
        """A course names hosts, not labels, so it lapses when theirs change."""
        changed, self._courses_at = set(self.books.equipped_since(self._courses_at)), self.books.clock
        for job in list(self.requests.values()) if changed else ():
            if job.course and not changed.isdisjoint(job.course.among or ()):
                self.set_course(job, None)

    def set_course(self, job: LiveJob, course: Course | None) -> bool:
        """Whether the job has entered the line, or changed its place there. If so, `schedule` next."""
        before = job.course and (job.course.alternative, job.course.among)
        if (
            course
            and job.record.launches
            and job.record.plan.request[course.alternative].nodes != job.tasks.total
        ):
            course = None  # It has run since the plan was made.
        job.follow(course)
        self._requeue(job)
        return bool(course and course.among and before != (course.alternative, course.among))

    def _has_hosts_left(self, job: LiveJob) -> bool:
        if job.record.plan.request:
            return requests.has_hosts_left(self.books, self.queue.matcher, job)
        return len(self.queue.matcher.matches(job.shape).cores) >= job.record.plan.nodes

    def _requeue(self, job: LiveJob) -> None:
        is_request = bool(job.record.plan.request)
        if is_request and job.waits_for_host:
            self.requests[job.id] = job
        elif is_request:
            self.requests.pop(job.id, None)
        if job.waits_for_host and (job.shape.among or not is_request):
            self.queue.put(job.id, kind_of(job))
        else:
            self.queue.discard(job.id)

    def _start(self, job: LiveJob, spots: list[Spot], bid_micros: float) -> None:
        record, job.placed_at = job.record, self.clock()
        opening_micros = bid_micros / (self.bids.next_portion(job) or 1) if job.shape.holds else 0.0
        bid = record.terms.bid
        opening_pace_micros = record.terms.pace_micros if opening_micros and (bid.urgency or bid.goal) else 0
        if (course := job.course) and job.is_gang:  # Ranks are numbered in the order of the request's parts.
            spots.sort(key=lambda spot: course.hosts.index(spot[0].name))
        for spot in spots:
            self.attempts.start(job, spot, bid_micros, (opening_micros, opening_pace_micros))
        if course:
            job.follow(None)
            del self.requests[job.id]
            self.bids.follow_goal(job, self.clock())
        self.bids.note(job)
        self.quotas.tallies.note(job)
        if not job.waits_for_host:
            self.queue.discard(job.id)

    def finish(self, job: LiveJob, outcome: Status) -> None:
        """End a job that has no attempt under way."""
        # A line rather than recursion, since a failure can run down a chain of any length.
        ended = [(job, outcome)]
        while ended:
            job, outcome = ended.pop()
            if job.finished:
                continue
            self._conclude(job, outcome)
            for dependent in self._dependents.pop(job.id, ()):
                if not dependent.finished and (refusal := self.judge_dependency(dependent, job)):
                    ended.append((dependent, refusal))

    def judge_dependency(self, dependent: LiveJob, ended: LiveJob) -> Status | None:
        """Strike a job that has ended from those that `dependent` waits for. Returns its end, if it must."""
        if not is_met(dependent.record.after.get(ended.id, "any"), ended.state):
            return endings.unmet(ended)
        dependent.record.after.pop(ended.id, None)
        self.touch(dependent)
        return None

    def _conclude(self, job: LiveJob, outcome: Status) -> None:
        record, status = job.record, job.record.status
        status.finish(outcome.state, outcome.reason, outcome.detail, outcome.ended_at or self.clock())
        status.exit_code, status.pid, status.progress = outcome.exit_code, outcome.pid, outcome.progress
        status.output_bytes, record.last_failure = outcome.output_bytes, None
        if job.is_array:
            record.counts = job.tasks.counts(job_finished=True)
        self.queue.discard(job.id)
        self.requests.pop(job.id, None)
        self.quotas.tallies.note(job)
        self.records.close(job)
