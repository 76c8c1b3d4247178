"""What each job bids: its pace, its steering towards a goal, and each task's portion of bid and budget.

The bids of a job's tasks never add up to more than the job's, nor their allowances to more than its budget.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Protocol

import msgspec
from msgspec.structs import replace

from tycoon_broker import outlooks, pacing, portions
from tycoon_broker.appetites import Appetite, Paces, appetite, purchase
from tycoon_broker.books import Books, HostBook
from tycoon_broker.habits import Buying
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.line import Ask
from tycoon_broker.matching import Matcher
from tycoon_broker.quotas import Quotas
from tycoon_broker.records import Records
from tycoon_broker.rents import Application, Standings
from tycoon_core.messages import link
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.advice import Outlook
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.messages.settlement import Standing
from tycoon_core.messages.status import job_info
from tycoon_core.messages.terms import Terms
from tycoon_core.money import MAX_CREDITS, MICROS

_STEP = 0.02
"""A smaller change of a bid is not worth a message."""
_FEW_SHARERS = 8
_NOBODY = Member("", "user", b"")


class Link(Protocol):
    def send(self, message: msgspec.Struct) -> None: ...
    def close(self) -> None: ...


class Bids:
    def __init__(
        self,
        records: Records,
        books: Books,
        matcher: Matcher,
        links: Mapping[str, Link],
        standing: Callable[[str], Standing],
        quotas: Quotas,
    ) -> None:
        self._quotas = quotas
        self._records = records
        self._books = books
        self._matcher = matcher
        self._links = links
        self.standing = standing
        self.standings = Standings(books, records.going_prices)
        self.paces = Paces(books, standing, records.habits)
        self._steered: dict[int, LiveJob] = {}

    def width(self, job: LiveJob) -> int:
        if not job.is_array:
            return 1
        tasks = len(job.attempts) if job.halted else job.tasks.unfinished
        return job.record.plan.width(
            tasks, job.record.terms.cpus, self._matcher.matches(job.shape).total_cores
        )

    def appetite(self, job: LiveJob) -> Appetite:
        terms = job.record.terms
        left_s, tasks = terms.time_s or terms.longest_s, max(1, job.tasks.unfinished) if job.is_array else 1
        if left_s and job.attempts and (job.is_gang or not job.is_array):
            left_s = abs(left_s - next(iter(job.attempts.values())).status.work_s) or 1
        return appetite(terms.owner, terms.bid.urgency, job.shape, self.width(job), tasks, left_s, job.id)

    def pace(self, job: LiveJob) -> int:
        return self.paces.of(self.appetite(job))

    def task_size(self, job: LiveJob) -> float:
        """What a task's bid is divided by in the queue for holds."""
        if job.record.terms.bid.urgency is None:
            return job.shape.size
        return self.paces.units(wants := self.appetite(job)) / wants.width

    def note(self, job: LiveJob) -> Appetite:
        """Count a job that is at a host among those that share its account's bid."""
        wants, busy = self.appetite(job), 1.0
        if not job.is_array and (status := job.attempts[0].status).state == "running":
            busy = status.wanted_cores / job.record.terms.cpus
        self.paces.note(wants, busy)
        return wants

    def is_solvent(self, job: LiveJob) -> bool:
        terms = job.record.terms
        return pacing.affordable_micros(self.standing(terms.owner), terms.rate_micros) == terms.rate_micros

    def next_portion(self, job: LiveJob) -> float:
        """The part of the job's bid that one more task could have."""
        if not job.attempts:
            return 1 / job.record.plan.nodes
        tasks, available = self._reachable(job)
        return available / portions.sharers(sum(tasks.values()) + 1)

    def next_ask(self, job_id: int) -> Ask | None:
        """What the job's next task could pay, or None if it may not start one."""
        job = self._records.live[job_id]
        if job.throttled:
            return None
        terms = job.record.terms
        if not job.attempts:
            terms.pace_micros = self.pace(job)
        counted, refusal = self.weigh(job)
        return None if refusal else self.ask(job, counted)

    def ask(self, job: LiveJob, counted_micros: float) -> Ask:
        terms, micros = job.record.terms, counted_micros * self.next_portion(job) * bool(job.unallowed_micros)
        unit_micros = micros / self.task_size(job) if job.shape.holds else None
        ask = Ask(
            micros,
            unit_micros,
            since=job.placed_at or terms.submitted_at,
            limit_s=terms.limit_s,
            is_planned=bool(job.record.plan.request),
        )
        return self._quotas.ask(self._quotas.request(job), ask) if terms.team else ask

    def weigh(self, job: LiveJob) -> tuple[float, str | None]:
        """What the whole job's bid counts for in the queue, and the reason if it may not begin a hold."""
        terms = job.record.terms
        standing = self.standing(terms.owner)
        if not (terms.mem_bytes or terms.gpus):
            return pacing.affordable_micros(standing, terms.rate_micros), None
        ask = Application(
            terms.owner,
            job.shape,
            terms.bid,
            terms.rate_micros,
            self.next_portion(job),
            terms.time_s or terms.longest_s,
            job.is_preemptible,
            sum(attempt.rent_micros for attempt in job.attempts.values()),
        )
        counted, refusal = self.standings.weigh(ask, standing)
        is_owed = refusal and terms.team and self._quotas.guarantors(self._quotas.request(job), starting=True)
        return counted, None if is_owed else refusal

    def holder_unit_micros(self, job: LiveJob, host: str) -> float:
        """What a preemptible holder's bid there counts for, for each unit of its size."""
        rate = 0 if job.has_spent_budget else self.weigh(job)[0]
        return rate * job.hosts[host].portion / self.task_size(job)

    def repace_placed(self, placed: Mapping[int, LiveJob], now: float) -> Iterator[None]:
        buying = Buying()
        for job in filter(None, map(placed.get, list(placed))):
            if bought := purchase(job, self.note(job)):
                buying.add(bought)
            yield
        self.paces.habits.observe(buying, now)
        self.paces.unsettled.clear()
        for job in filter(None, map(placed.get, list(placed))):
            self._set_pace(job, self.paces.of(self.paces.noted[job.id]), prices_moved=True)
            yield

    def repace_sharers(self) -> None:
        """Those that share a bid with a job that has come or gone. Of many, none is moved much by one."""
        for job_ids in self.paces.take_unsettled():
            for job_id in sorted(job_ids) if len(job_ids) <= _FEW_SHARERS else ():
                self.repace(self._records.live[job_id])

    def repace(self, job: LiveJob, *, prices_moved: bool = False) -> None:
        """Bring the job's pace and portions up to date, and tell the hosts for which that changes a bid."""
        wants = self.note(job) if job.attempts else self.appetite(job)
        self._set_pace(job, self.paces.of(wants), prices_moved)

    def _set_pace(self, job: LiveJob, pace: int, prices_moved: bool) -> None:
        terms, pace = job.record.terms, self.standings.holding_pace(job, pace)
        if paced := _differs(pace, terms.pace_micros):
            before, terms.pace_micros = terms.rate_micros, pace
            if before and job.attempts and not job.is_array:  # The next placement may come before its report.
                book, key = self._books.hosts[job.attempts[0].host], job.attempts[0].key
                micros = book.stakes[key].bid_micros * terms.rate_micros / before
                self._books.put(book, key, replace(book.stakes[key], bid_micros=micros))
        moved = self._divide(job, prices_moved) if job.is_array else {}
        for host, portion in moved.items():
            job.hosts[host].portion = portion
            self._records.save_portion(job, host)
        for host in job.hosts if paced else moved:
            if job.is_array:
                self._records.store.then(partial(self.amend, job, host))
            else:
                self.amend(job, host)

    def _divide(self, job: LiveJob, prices_moved: bool) -> dict[str, float]:
        """The portions that must change."""
        tasks, available = self._reachable(job)
        before = {book.name: job.hosts[book.name].portion for book in tasks}
        used = sum(before[book.name] * count for book, count in tasks.items())
        settled = all(before.values()) and portions.is_balanced(sum(tasks.values()), used, available)
        if not tasks or (settled and not (prices_moved and len(tasks) > 1)):
            return {}
        terms = job.record.terms
        # Rent and a card's time come out of each task's own portion, so those of holders are even.
        by_prices = (
            terms.rate_micros
            if not terms.gpus and not any(a.rent_micros for a in job.attempts.values())
            else 0
        )
        if job.is_gang and by_prices and available:
            fresh = portions.even_out(job.id, by_prices, list(tasks), terms.cpus, available)
        else:
            fresh = portions.divide_bid(job.id, by_prices, tasks, available)
        if settled and not any(_differs(new, before[host]) for host, new in fresh.items()):
            return {}
        return {host: new for host, new in fresh.items() if new != before[host]}

    def recall_portion(self, job: LiveJob, host: str) -> bool:
        """A host whose link has dropped bids what it last reported, if it never heard that it must bid less.

        Returns whether that leaves less for the other tasks.
        """
        presence, rate_micros = job.hosts[host], job.record.terms.rate_micros
        if not (job.is_array and rate_micros):
            return False
        reported = max(attempt.status.funded_micros for attempt in presence.attempts.values()) / rate_micros
        if is_higher := reported > presence.portion * (1 + _STEP):
            presence.portion = min(reported, 1 / len(presence.attempts))
            self._records.save_portion(job, host)
        return is_higher

    def release_portion(self, job: LiveJob, host: str) -> bool:
        """Let an array's other tasks have what it bid at a host that has long been silent."""
        if released := job.is_array and job.hosts[host].portion > 0:
            job.hosts[host].portion = 0.0
            self._records.save_portion(job, host)
        return released

    def _reachable(self, job: LiveJob) -> tuple[dict[HostBook, int], float]:
        """The tasks at hosts that can be told of a change, and the part of the bid that the others leave."""
        tasks, available = {}, 1.0
        for name, presence in job.hosts.items():
            if name in self._links:
                tasks[self._books.hosts[name]] = len(presence.attempts)
            else:
                available -= presence.portion * len(presence.attempts)
        return tasks, max(0.0, available)

    def outlook(self, job: LiveJob, info: JobInfo, now: float) -> Outlook:
        if job.waits_for_host or not job.hosts:
            books = [book for book in self._matcher.suited(job.shape) if book.open]
        else:
            books = [self._books.hosts[name] for name in job.hosts]
        return outlooks.outlook(job, info, books, self.width(job), self.pace(job), now)

    def follow_goal(self, job: LiveJob, now: float) -> None:
        """Call whenever a job's bid is new."""
        if job.record.terms.bid.goal:
            self._steered[job.id] = job
            self.steer(job, now)

    def steer_all(self, clock: Callable[[], float]) -> Generator[None, None, bool]:
        """Returns whether the bid of a waiting job has changed."""
        changed = False
        for job in list(self._steered.values()):
            if job.finished or job.record.terms.bid.goal is None:
                if self._steered[job.id] is job:  # An array may have been run again meanwhile.
                    del self._steered[job.id]
            elif not job.record.after and self.steer(job, clock()):
                self.amend_all(job)
                changed |= job.waits_for_host
            yield
        return changed

    def steer(self, job: LiveJob, now: float) -> bool:
        """Work out the bid that the job's goal needs, and say whether it has changed."""
        terms = job.record.terms
        if not terms.bid.goal:
            return False
        if job.record.plan.request and not job.attempts:
            return _set_steered(terms, outlooks.bid_for_request(job, now))
        info = job_info(terms, job.record.status, None, _NOBODY)
        outlook = self.outlook(job, info, now)
        credits = outlooks.strategy(terms.bid.goal).bid(outlook)
        if job.shape.holds:
            credits = max(credits, outlooks.bid_for_holds(job, self._books, outlook))
            if job.waits_for_host and not (job.is_preemptible or terms.bid.urgency):
                # Even on an idle cluster, a protected hold does not begin below the going price.
                going_micros = self.standings.going.of(job.shape) / (self.next_portion(job) or 1)
                credits = max(credits, going_micros * (1 + 2 * _STEP) / MICROS)
        return _set_steered(terms, credits)

    def amend(self, job: LiveJob, host: str) -> None:
        terms, presence = job.record.terms, job.hosts.get(host)
        if presence and (channel := self._links.get(host)):
            channel.send(
                link.Amend(job.id, terms.bid, terms.pace_micros, terms.steered_micros, presence.portion)
            )

    def amend_all(self, job: LiveJob) -> None:
        for host in job.hosts:
            self.amend(job, host)

    def first_allowance(self, job: LiveJob) -> int | None:
        """The only attempt that a job can have gets its whole budget."""
        if job.record.terms.budget_micros is None:
            return None
        if not (job.is_array or job.record.plan.retries):
            return int(job.unallowed_micros)
        width = self.width(job)
        return portions.allowance(job.unallowed_micros, job.record.terms.rate_micros / width, width)

    def top_up(self, job: LiveJob, attempt: Attempt) -> None:
        if attempt.allowance_micros is None or not job.unallowed_micros:
            return
        rate = job.record.terms.rate_micros * job.hosts[attempt.host].portion
        more = portions.allowance(job.unallowed_micros, rate, self.width(job))
        if attempt.allowance_micros - attempt.status.spent_micros < more / 2:
            attempt.allowance_micros += more
            job.allowed_micros += more
            self._records.save_attempt(attempt)
            self.send_allowance(attempt)

    def send_allowance(self, attempt: Attempt) -> None:
        """Only once it is on disk, or a restarted broker could hand out the same credits again."""
        if attempt.allowance_micros is not None:
            allow = link.Allow(attempt.key, attempt.allowance_micros)
            self._records.store.then(partial(self._links[attempt.host].send, allow))


def _set_steered(terms: Terms, credits: float) -> bool:
    micros = math.ceil(min(credits, MAX_CREDITS) * MICROS)
    if changed := _differs(micros, terms.steered_micros):
        terms.steered_micros = micros
    return changed


def _differs(new: float, old: float) -> bool:
    return abs(new - old) > _STEP * old
