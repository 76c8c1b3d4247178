"""Which of an array's tasks follow an attempt to its host, and what has become of them.

A follower stays pending, but is reserved until the host says whether it ran. If the host never says, it ends
as its attempt did, since it may have run. So a task runs twice no more than it would on its own.
"""

from msgspec.structs import replace

from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_core.each_line import growth_bytes
from tycoon_core.messages.batches import BATCH_S, CLIPPED, MOST_FOLLOWERS, Done, Follower
from tycoon_core.messages.status import Status

_BRIEF_S = BATCH_S / 4
_GROWTH = 4
_MOST_BYTES = 1 << 20
_LEAST_LIMIT_S = 10 * BATCH_S


def note_end(job: LiveJob, status: Status) -> None:
    """A task that was over quickly is the sign to try a small batch."""
    if status.state == "succeeded" and (status.ended_at or 0) - (status.started_at or 0) < _BRIEF_S:
        job.batch_size = job.batch_size or _GROWTH


def reserve(job: LiveJob, width: int) -> list[int]:
    """The followers of an attempt that begins now, leaving their part to the `width` that can run at once."""
    terms, plan = job.record.terms, job.record.plan
    # Tasks that share a slot would share its memory limit and its time limit, and not hear of each failure.
    if job.is_gang or job.shape.holds or plan.max_failures or terms.feed:
        return []
    if (terms.limit_s or _LEAST_LIMIT_S) < _LEAST_LIMIT_S:
        return []
    count = min(job.batch_size, job.tasks.startable // width)
    if job.lines:
        each_bytes = sum(len(str(word)) for word in terms.command)
        count = min(count, _MOST_BYTES // (each_bytes + growth_bytes(terms.command, job.lines.longest_bytes)))
    return job.tasks.reserve_next(count)


def followers(job: LiveJob, attempt: Attempt) -> list[Follower]:
    return [
        Follower(job.task_id(position) or 0, job.tasks.attempt(position) + 1, job.line(position))
        for position in attempt.followers
    ]


def settle(job: LiveJob, attempt: Attempt, status: Status, done: list[Done]) -> list[Attempt]:
    """The tasks that are done, and last the one that the attempt has come to, which takes its place.

    `status` is that of the whole batch. Its charges so far are divided by CPU time.
    """
    done = done[: len(attempt.followers)]
    job.tasks.release(attempt.followers[len(done) :])
    begun, attempt.followers = attempt.followers[: len(done)], []
    job.batch_size = _next_size(done)
    tasks = [attempt, *(_begin(job, attempt, position) for position in begun)]
    cpu_s = sum(each.cpu_s for each in done)
    micros_per_cpu_s = status.spent_micros / (max(cpu_s, status.cpu_s) or 1)
    for task, each in zip(tasks, done, strict=False):
        job.tasks.end(task.position, "succeeded", retries=0)
        task.status = Status(
            state="succeeded",
            detail=CLIPPED if each.is_clipped else None,
            exit_code=0,
            pid=each.pid,
            started_at=each.started_at,
            ended_at=each.ended_at,
            spent_micros=int(each.cpu_s * micros_per_cpu_s),
            cpu_s=each.cpu_s,
            output_bytes=each.output_bytes,
        )
    if done:
        job.record.succeeded_work_s += max(0.0, done[-1].ended_at - done[0].started_at)
        last = tasks[-1]
        tasks[-1] = replace(
            attempt,
            position=last.position,
            number=last.number,
            line=last.line,
            status=Status(),
            earlier=(cpu_s, sum(task.status.spent_micros for task in tasks[:-1])),
        )
        job.exchange(attempt, tasks[-1])
    return tasks


def lose(job: LiveJob, attempt: Attempt, retries: int) -> list[Attempt]:
    """End the followers of an attempt whose host could not say how far it got."""
    status = attempt.status
    lost, attempt.followers = [_begin(job, attempt, position) for position in attempt.followers], []
    for task in lost:
        task.status.finish(status.state, status.reason, status.detail, status.ended_at or 0)
        job.tasks.end(task.position, status.state, retries)
    return lost


def _begin(job: LiveJob, attempt: Attempt, position: int) -> Attempt:
    number = job.tasks.attempt(job.tasks.start(position))
    return Attempt(
        job.id, attempt.serial, position, number, attempt.host, "", Status(), line=job.line(position)
    )


def _next_size(done: list[Done]) -> int:
    if not done:
        return 0
    each_s = max(done[-1].ended_at - done[0].started_at, 1e-6) / len(done)
    return min(MOST_FOLLOWERS, _GROWTH * len(done), int(BATCH_S / each_s))
