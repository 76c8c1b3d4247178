"""A job's way from the queue to its end: attempts, retries, and the jobs that wait for it.

An attempt is sent to a host only once that choice is on disk, and sent again only to the same host in the
same epoch, where a repeat is ignored. A task is pending again only when its attempt has ended or been given
up. That is why no task runs twice unless its owner asked for retries.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice

import msgspec

from tycoon_broker import batches, endings, gangs, requests, usage
from tycoon_broker.bids import Bids, Link
from tycoon_broker.books import Books, Stake
from tycoon_broker.groups import Kind, Spot
from tycoon_broker.jobs import Attempt, Course, LiveJob, StopCause
from tycoon_broker.leaps import Leaps
from tycoon_broker.placement import Queue
from tycoon_broker.preemption import GRACE_S
from tycoon_broker.quotas import Quotas
from tycoon_broker.records import Records
from tycoon_broker.tasks import MAX_ATTEMPTS
from tycoon_core.dependencies import is_met
from tycoon_core.messages import link
from tycoon_core.messages.batches import Done
from tycoon_core.messages.link import Status
from tycoon_core.messages.settlement import Standing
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
            self._stake(job, attempt, 0)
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
                self.take_back(job, attempt)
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
        for book, hold in spots:
            allowance, position = self.bids.first_allowance(job), job.tasks.start()
            number, epoch = job.tasks.attempt(position), book.offer.epoch
            while link.attempt_key(job.id, record.launches) in book.strangers:
                record.launches += 1
            attempt = Attempt(
                job.id, record.launches, position, number, book.name, epoch, Status(), allowance
            )
            attempt.line, attempt.hold, attempt.opening_micros = job.line(position), hold, opening_micros
            attempt.opening_pace_micros = opening_pace_micros
            if job.batch_size and book.offer.runs_batches:
                attempt.followers = batches.reserve(job, self.bids.width(job))
            record.launches += 1
            job.add(attempt)
            if not job.is_array:
                record.host = book.name
            self._stake(job, attempt, bid_micros)
            self.records.save_tasks(job, position)
            self.records.save_attempt(attempt)
            self.assign(job, attempt)
        if course:
            job.follow(None)
            del self.requests[job.id]
            self.bids.follow_goal(job, self.clock())
        self.bids.note(job)
        self.quotas.tallies.note(job)
        if not job.waits_for_host:
            self.queue.discard(job.id)

    def _stake(self, job: LiveJob, attempt: Attempt, bid_micros: float) -> None:
        terms, self.placed[job.id] = job.record.terms, job
        if attempt.hold or job.is_gang:
            self.watched[job.id] = job
        began_at = attempt.status.started_at or self.clock()
        ends_at = 0 if attempt.stop_cause else began_at + (terms.limit_s or math.inf)
        stake = Stake(
            job.id, bid_micros, terms.cpus, job.family, attempt.hold, ends_at, began_at, job.is_preemptible
        )
        self.books.put(self.books.hosts[attempt.host], attempt.key, stake)

    def assign(self, job: LiveJob, attempt: Attempt) -> None:
        """Send the attempt to its host once all that has been decided is on disk."""
        channel = self.links[attempt.host]
        if gangs.is_gathering(job):
            job.probed_s = self.timer()
            channel.send(link.Probe(attempt.key, job.record.terms.owner))
        else:
            self.records.store.then(partial(self._send, job, attempt, channel))

    def _send(self, job: LiveJob, attempt: Attempt, channel: Link) -> None:
        if job.attempts.get(attempt.position) is not attempt or job.payload is None:
            return
        attempt.rent_micros = attempt.floor_cores = 0  # The host drops what comes before the attempt does.
        terms = msgspec.structs.replace(
            job.record.terms,
            task=job.task_id(attempt.position),
            attempt=attempt.number,
            serial=attempt.serial,
            portion=job.hosts[attempt.host].portion,
            budget_micros=attempt.allowance_micros,
            cancel=job.record.terms.cancel or attempt.stop_cause is not None,
            cards=list(attempt.hold.cards) if attempt.hold else [],
            rendezvous=job.record.rendezvous,
            lease_s=self.lease_s if job.may_repeat else None,
        )
        payload, followers = msgspec.Raw(job.payload), batches.followers(job, attempt)
        channel.send(link.Assign(terms, payload, self.bids.is_solvent(job), attempt.line, followers))

    def settle_batch(self, job: LiveJob, attempt: Attempt, status: Status, done: list[Done]) -> Attempt:
        """Returns the attempt as it goes on, at the task that the batch has come to."""
        *ended, attempt = batches.settle(job, attempt, status, done)
        self._store_followers(job, ended)
        self.records.save_tasks(job, attempt.position)
        self.records.save_attempt(attempt)
        self.touch(job)
        return attempt

    def _store_followers(self, job: LiveJob, ended: list[Attempt]) -> None:
        if ended:
            self.records.save_tasks(job, *(task.position for task in ended))
            self.records.save_history(ended)
            usage.count_tasks(self.records.store, job, len(ended), self.clock())

    def stop(self, job: LiveJob, attempt: Attempt, cause: StopCause | None = None) -> None:
        """Without a cause, it is the job's cancellation or a stop that was decided earlier."""
        if cause and not attempt.stop_cause:
            attempt.stop_cause, book = cause, self.books.hosts[attempt.host]
            self.books.put(book, attempt.key, msgspec.structs.replace(book.stakes[attempt.key], ends_at=0))
            self.records.save_attempt(attempt)
            self.touch(job)
        if channel := self.links.get(attempt.host):
            stop = link.Stop(attempt.key, GRACE_S if attempt.stop_cause == "preempted" else None)
            if job.record.terms.cancel:
                channel.send(stop)
            else:  # A broker that forgot why it stopped an attempt would not try it again.
                self.records.store.then(partial(channel.send, stop))

    def take_back(self, job: LiveJob, attempt: Attempt) -> None:
        """Its host has started nothing."""
        job.tasks.take_back(attempt.position)
        job.tasks.release(attempt.followers)
        job.record.host = None
        self._close(job, attempt, keep=False)

    def give_up(self, job: LiveJob, attempt: Attempt, detail: str) -> None:
        """Its host will never say how it ended, or not in time."""
        if gangs.is_gathering(job):
            self.take_back(job, attempt)
            return
        if attempt.allowance_micros is not None:
            job.record.written_off_micros += attempt.allowance_micros - attempt.status.spent_micros
        if job.record.terms.cancel or attempt.stop_cause in ("gang", "preempted"):
            attempt.status.finish("cancelled", "cancelled", detail, self.clock())
        else:
            attempt.status.finish("failed", "host_lost", detail, self.clock())
        self.end(job, attempt)

    def end(self, job: LiveJob, attempt: Attempt) -> None:
        record, status = job.record, attempt.status
        endings.name_stop(job, attempt)
        record.status = link.absorb(record.status, status)
        retries = 0 if job.halted or job.is_gang else record.plan.retries
        requeued = status.reason == "preempted" and not job.is_gang
        state = job.tasks.end(attempt.position, "pending" if requeued else status.state, retries)
        if job.is_array:
            self._store_followers(job, batches.lose(job, attempt, retries))
            batches.note_end(job, status)
        if state == "succeeded":
            record.succeeded_work_s += status.work_s
        if not job.is_array and state != "pending":
            self.finish(job, status, attempt)
            return
        self._close(job, attempt, keep=True)
        if job.is_gang:
            self._end_rank(job, attempt)
        elif status.state == "failed" and (state == "failed" or not job.tasks.count("failed")):
            record.last_failure = (job.task_id(attempt.position) or 0, status)

    def _end_rank(self, job: LiveJob, attempt: Attempt) -> None:
        record = job.record
        if attempt.status.state == "failed":
            if job.tasks.count("failed") == 1:
                record.last_failure = None
            gangs.note_failure(job, attempt)
            for other in job.attempts.values():
                self.stop(job, other, "gang")
        if job.attempts or not job.tasks.count("failed"):
            return
        assert record.last_failure
        preempted = record.last_failure[1].reason == "preempted" or attempt.stop_cause == "preempted"
        if (preempted and not job.halted) or job.may_retry(attempt):
            record.gang_failures += not preempted
            record.rendezvous = None
            if attempt.number < MAX_ATTEMPTS:
                job.tasks.restart()
                self.records.save_tasks(job)

    def _close(self, job: LiveJob, attempt: Attempt, *, keep: bool) -> None:
        self._count_usage(job, attempt)
        job.remove(attempt)
        self.quotas.tallies.note(job)
        if job.is_array and attempt.host not in job.hosts:
            self.records.save_portion(job, attempt.host)
        if not job.attempts:
            del self.placed[job.id]
            self.watched.pop(job.id, None)
            self.bids.paces.forget(job.id)
        self.books.remove(self.books.hosts[attempt.host], attempt.key)
        self.records.save_tasks(job, attempt.position)
        self.records.close_attempt(attempt, keep=keep)
        self.touch(job)

    def finish(self, job: LiveJob, outcome: Status, last: Attempt | None = None) -> None:
        """End a job that has no attempt under way, or just its `last` one."""
        if last:
            self._close(job, last, keep=last.number > 1)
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

    def count_usage(self, jobs: Iterable[LiveJob]) -> None:
        for job in jobs:
            for attempt in job.attempts.values():
                self._count_usage(job, attempt)
                self.records.save_attempt(attempt)

    def _count_usage(self, job: LiveJob, attempt: Attempt) -> None:
        gpus = self.quotas.tallies.task(job.shape).gpus if job.record.terms.gpus else 0
        self.leaps.note(now := self.clock(), self.timer())
        usage.count(self.records.store, job, attempt, gpus, now, self.leaps)
