"""The broker's jobs, tasks and hosts as users are shown them."""

import heapq
from collections.abc import Iterator

import msgspec

from tycoon_broker.books import HostBook
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.lifecycle import Lifecycle, kind_of
from tycoon_broker.roster import Roster
from tycoon_core.dependencies import format_dependencies
from tycoon_core.errors import InvalidInput, NotFound
from tycoon_core.market import USEFUL_CORES
from tycoon_core.messages import link
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.messages.jobs import JobInfo, State, TaskInfo, TasksQuery
from tycoon_core.money import to_credits
from tycoon_core.ranges import format_ids, parse_array
from tycoon_core.text import pack_text


def job_view(life: Lifecycle, job: LiveJob, viewer: Member, *, host_silent: bool = False) -> JobInfo:
    record, plan = job.record, job.record.plan
    terms, status = record.terms, record.status
    if not job.finished:
        status = link.add_up(status, [attempt.status for attempt in job.attempts.values()])
        status.state = job.state
        if not job.attempts:
            terms = msgspec.structs.replace(terms, pace_micros=life.bids.pace(job))
            status.reason, status.detail = _why_waiting(life, job)
        elif silent := [name for name in job.hosts if host_silent or name not in life.links]:
            status.reason = "host_unreachable"
            status.detail = (
                f"{silent[0]} does not answer. The job goes on; changes reach it when the host returns."
            )
        if not job.is_array and job.attempts:
            status.pid, status.progress = job.attempts[0].status.pid, job.attempts[0].status.progress
    info = link.job_info(terms, status, record.host if job.attempts or job.finished else None, viewer)
    info.hosts, info.retries, info.after = sorted(job.hosts), plan.retries, format_dependencies(record.after)
    info.require, info.prefer, info.tolerate, info.spread = (
        plan.require,
        plan.prefer,
        plan.tolerate,
        plan.spread,
    )
    if job.is_array:
        info.array, info.throttle, info.max_failures = plan.array, plan.throttle, plan.max_failures
        info.tasks = record.counts or job.tasks.counts(job_finished=False)
        info.progress = info.tasks.ended / info.tasks.total
    else:
        info.attempt = job.tasks.attempt(0)
    return info


def _why_waiting(life: Lifecycle, job: LiveJob) -> tuple[str, str]:
    if after := job.record.after:
        return "dependency", f"It waits for job{'s' * (len(after) > 1)} {format_ids(after)}."
    kind, suited = kind_of(job), life.queue.matcher.matches(job.shape).cores
    if not any(life.books.hosts[name].open for name in suited):
        return "no_host", "It waits for a host that suits it to come up."
    books = map(life.books.hosts.__getitem__, suited)
    if kind.family and all(kind.crowds(life.books, book) for book in books if book.open):
        return (
            "spread_limit",
            f"Every {kind.family.label} has the {kind.most_together} that its spread allows.",
        )
    if not life.bids.is_solvent(job):
        return (
            "out_of_credits",
            "Its account cannot pay this bid, so it waits for income or for leftover capacity.",
        )
    if not job.unallowed_micros:
        return "budget_spent", "It has no budget left, so it waits for leftover capacity."
    return "outbid", f"It waits until its bid wins {USEFUL_CORES} of a core."


def position_of(job: LiveJob, task: int) -> int:
    if job.record.plan.array is None:
        raise InvalidInput(f"Job {job.id} is not an array, so it has no tasks to name.")
    if (position := parse_array(job.record.plan.array).position(task)) is None:
        raise NotFound(
            f"Job {job.id} has no task {task}.", f"See `tycoon tasks {job.id}`.", code="unknown_task"
        )
    return position


def task_positions(job: LiveJob, query: TasksQuery) -> Iterator[int]:
    if not job.is_array:
        raise InvalidInput(f"Job {job.id} is not an array.", f"See `tycoon show {job.id}`.")
    start = 0 if query.after is None else position_of(job, query.after) + 1
    if query.state is None:
        return iter(range(start, job.tasks.total))
    states = [state for state in {query.state, "pending"} if _shown_state(job, state) == query.state]
    return heapq.merge(*(job.tasks.positions(state, start) for state in states))


def _shown_state(job: LiveJob, state: State) -> State:
    return "cancelled" if state == "pending" and job.finished else state


def task_view(job: LiveJob, position: int, state: State, attempt: Attempt | None) -> TaskInfo:
    line = attempt.line if attempt else job.line(position)
    info = TaskInfo(
        task=job.task_id(position) or 0,
        state=_shown_state(job, state),
        line=None if line is None else pack_text(line),
    )
    if attempt:
        status = attempt.status
        info.attempt, info.host, info.pid = attempt.number, attempt.host, status.pid
        info.reason, info.detail, info.exit_code = status.reason, status.detail, status.exit_code
        info.spent, info.cpu_s = to_credits(status.spent_micros), round(status.cpu_s, 3)
        info.started_at, info.ended_at = status.started_at, status.ended_at
    return info


def host_view(roster: Roster, book: HostBook, now: float) -> HostInfo:
    statuses = [attempt.status for _, attempt in roster.attempts_at(book.name)]
    silent_s = roster.silent_for_s(book.name)
    return HostInfo(
        name=book.name,
        url=book.offer.url,
        state="up" if book.open else "draining" if book.up else "down",
        driver=book.offer.driver,
        cores=book.offer.cores,
        mem_bytes=book.offer.mem_bytes,
        labels=book.shown_labels,
        price=to_credits(book.price_micros),
        jobs=len(statuses),
        paid_cores=round(sum(status.paid_cores for status in statuses), 4),
        measured_cores=round(sum(status.measured_cores for status in statuses), 4),
        bids=to_credits(sum(stake.bid_micros for stake in book.stakes.values() if stake.wanted_cores)),
        draining=book.rules.draining,
        given_labels=sorted(book.given),
        dedicated=book.dedicated or None,
        allowed=book.allowed,
        silent_since=None if silent_s is None else now - silent_s,
    )
