"""How a job ends, when that is not simply how its one attempt ended."""

from tycoon_broker import gangs
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_core.messages.status import Status
from tycoon_core.ranges import format_ids


def outcome(job: LiveJob) -> Status:
    """For a job that has no attempt under way, and will start none."""
    tasks, record = job.tasks, job.record
    if job.is_array and tasks.count("succeeded") == tasks.total:
        return Status(state="succeeded", exit_code=0)
    if record.terms.cancel or not (record.last_failure and tasks.count("failed")):
        detail = None if record.status.started_at else "Cancelled before it started."
        return Status(state="cancelled", reason="cancelled", detail=detail)
    if job.is_gang:
        return gangs.outcome(job)
    detail = f"{failures(job)} `tycoon rerun {job.id}` runs those that did not succeed."
    reason = "tasks_failed"
    if pending := tasks.count("pending"):
        detail, reason = f"It stopped with {pending:,} not run, since {detail}", "too_many_failures"
    return Status(state="failed", reason=reason, detail=detail, exit_code=record.last_failure[1].exit_code)


def name_stop(job: LiveJob, attempt: Attempt) -> None:
    """A host reports every attempt that it was told to stop as cancelled. Only the broker knows why."""
    status, cause = attempt.status, attempt.stop_cause
    if status.state != "cancelled" or job.record.terms.cancel:
        return
    if cause == "gang":
        status.reason, status.detail = "stopped", "It was stopped because another rank failed."
    elif cause == "preempted":
        status.state, status.reason = "failed", "preempted"
        status.detail = "It made way for a higher bid."
    else:
        status.state, status.reason = "failed", "host_lost"
        status.detail = f"An administrator stopped all jobs on {attempt.host}."


def failures(job: LiveJob) -> str:
    """For an array with a task that has failed."""
    assert job.record.last_failure
    task, status = job.record.last_failure
    ids = format_ids(job.task_id(position) or 0 for position in job.tasks.positions("failed"))
    return (
        f"{job.tasks.count('failed'):,} of {job.tasks.total:,} tasks failed: "
        f"{ids}. Task {task}: {status.detail}"
    )


def unmet(dependency: LiveJob) -> Status:
    ending = "was cancelled" if dependency.state == "cancelled" else dependency.state
    detail = f"It can never start, since job {dependency.id} {ending}."
    return Status(state="cancelled", reason="dependency_failed", detail=detail)


def declined(job: LiveJob) -> Status:
    """For a job that every host that suits it has declined."""
    *_, detail = job.record.declined.values()
    return Status(state="failed", reason="launch_failed", detail=detail)
