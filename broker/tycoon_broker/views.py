"""The broker's jobs and tasks as users are shown them."""

import heapq
from collections.abc import Iterator
from itertools import islice

import msgspec

from tycoon_broker import plan_views, requests
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.lifecycle import Lifecycle, kind_of
from tycoon_broker.planner import MOST_REQUESTS
from tycoon_broker.quotas import Limit
from tycoon_core.dependencies import format_dependencies
from tycoon_core.errors import InvalidInput, NotFound
from tycoon_core.market import USEFUL_CORES
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.jobs import JobInfo, State, TaskInfo, TasksQuery
from tycoon_core.messages.status import add_up, job_info
from tycoon_core.money import format_credits, to_credits
from tycoon_core.ranges import format_ids, parse_array
from tycoon_core.text import pack_text


def job_view(life: Lifecycle, job: LiveJob, viewer: Member, *, host_silent: bool = False) -> JobInfo:
    record, plan = job.record, job.record.plan
    terms, status = record.terms, record.status
    if not job.finished:
        status = add_up(status, [attempt.status for attempt in job.attempts.values()])
        status.state = job.state
        if not job.attempts:
            terms = msgspec.structs.replace(terms, pace_micros=life.bids.pace(job))
            status.reason, status.detail = why_waiting(life, job)
        elif silent := [name for name in job.hosts if host_silent or name not in life.links]:
            status.reason = "host_unreachable"
            status.detail = (
                f"{silent[0]} does not answer. The job goes on; changes reach it when the host returns."
            )
        if not job.is_array and job.attempts:
            status.pid, status.progress = job.attempts[0].status.pid, job.attempts[0].status.progress
    info = job_info(terms, status, record.host if job.attempts or job.finished else None, viewer)
    info.hosts, info.retries, info.after = sorted(job.hosts), plan.retries, format_dependencies(record.after)
    info.require, info.prefer = plan.require, plan.prefer
    info.tolerate, info.spread = plan.tolerate, plan.spread
    if plan.request:
        info.alternatives, info.unusable = list(map(str, plan.request)), record.unusable
        info.alternative = record.alternative if job.course or record.launches else None
        info.plan = plan_views.plan_info(life, job, job.course) if job.course and not job.finished else None
    if job.is_array:
        info.tasks = record.counts or job.tasks.counts(job_finished=False)
    if job.is_gang:
        info.nodes, info.attempt = plan.nodes, record.rounds
        info.hosts = record.rendezvous.hosts if record.rendezvous else info.hosts
    elif info.tasks:
        info.array, info.throttle, info.max_failures = plan.array, plan.throttle, plan.max_failures
        info.progress = info.tasks.ended / info.tasks.total
    else:
        info.attempt = job.tasks.attempt(0)
        info.cards = [card for each in job.attempts.values() if each.hold for card in each.hold.cards]
    return info


def why_waiting(life: Lifecycle, job: LiveJob) -> tuple[str, str]:
    if after := job.record.after:
        return "dependency", f"It waits for job{'s' * (len(after) > 1)} {format_ids(after)}."
    if job.record.plan.request:
        return _why_planned(life, job)
    kind, suited = kind_of(job), life.queue.matcher.matches(job.shape).cores
    if not any(islice((name for name in suited if life.books.hosts[name].open), kind.nodes - 1, None)):
        hosts = (
            "a host that suits it to come" if kind.nodes == 1 else f"{kind.nodes} hosts that suit it to be"
        )
        troubled = (book for book in map(life.books.hosts.__getitem__, suited) if book.up and book.trouble)
        example = next((f" {book.name} is {book.trouble}." for book in troubled), "")
        return "no_host", f"It waits for {hosts} up.{example}"
    if limit := team_limit(life, job):
        return limit.code, limit.detail
    if refusal := life.bids.weigh(job)[1]:
        return refusal, _hold_refusal(life, job, refusal)
    if life.queue.waits_for_room(job.id):
        needs = " and ".join(
            need for need, asked in {"GPUs": kind.shape.gpus, "memory": kind.shape.mem_bytes}.items() if asked
        )
        if (failure := job.record.last_failure) and failure[1].reason == "preempted":
            return "preempted", f"It made way for a higher bid, and waits for {needs} again."
        return "held", f"It waits for {needs} that others hold."
    books = map(life.books.hosts.__getitem__, suited)
    if kind.family and all(kind.crowds(life.books, book) for book in books if book.open):
        return (
            "spread_limit",
            f"Every {kind.family.label} has the {kind.most_together} that its spread allows.",
        )
    if kind.shape.gpus and not any(life.books.hosts[name].sells_enough(kind.shape.gpus) for name in suited):
        return "held", "It waits for GPUs that have failed or are in use outside Tycoon."
    if not life.bids.is_solvent(job):
        return (
            "out_of_credits",
            "Its account cannot pay this bid, so it waits for income or for leftover capacity.",
        )
    if not job.unallowed_micros:
        return "budget_spent", "It has no budget left, so it waits for leftover capacity."
    shared = " and of a GPU" * bool(kind.shape.gpu_mem_bytes)
    return "outbid", f"It waits until its bid wins {USEFUL_CORES} of a core{shared}."


def _why_planned(life: Lifecycle, job: LiveJob) -> tuple[str, str]:
    if limit := team_limit(life, job):
        return limit.code, limit.detail
    if refusal := life.bids.weigh(job)[1]:
        return refusal, _hold_refusal(life, job, refusal)
    if job.course:
        return "planned", plan_views.words(job, plan_views.plan_info(life, job, job.course), life.clock())
    if not requests.has_hosts_left(life.books, life.queue.matcher, job, are_open=True):
        return "no_host", "It waits for enough hosts that suit it to be up and not draining."
    if len(life.requests) > MOST_REQUESTS:
        return "planning", f"Only the {MOST_REQUESTS} requests that bid most are planned at a time."
    return "planning", "It is being planned."


def team_limit(life: Lifecycle, job: LiveJob) -> Limit | None:
    quotas = life.quotas
    if not quotas.teams.by_name:
        return None
    return quotas.binding(quotas.request(job), {}) or quotas.blocked.get(life.queue.first_like(job.id) or 0)


def _hold_refusal(life: Lifecycle, job: LiveJob, refusal: str) -> str:
    if refusal == "arrears":
        owed = format_credits(to_credits(life.books.arrears[job.record.terms.owner]))
        return (
            f"Its account owes {owed} credits of rent, and gets no new hold until its income has paid that."
        )
    if refusal == "unaffordable":
        time = "its --time" if job.record.terms.time_s else "two hours"
        return (
            f"Its account could not pay for a protected hold for {time}. "
            "Give a shorter --time, or --preemptible."
        )
    going = format_credits(to_credits(life.bids.standings.going.of(job.shape) / life.bids.next_portion(job)))
    return (
        f"A protected hold bids at least the going price, {going} credits/h. Bid that, or use --preemptible."
    )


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
        earlier_cpu_s, earlier_micros = attempt.earlier
        info.spent = to_credits(max(0, status.spent_micros - earlier_micros))
        info.cpu_s = round(max(0.0, status.cpu_s - earlier_cpu_s), 3)
        info.started_at, info.ended_at = status.started_at, status.ended_at
    return info
