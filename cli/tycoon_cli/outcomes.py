"""Where a job stands, in words and as an exit code."""

from tycoon_cli import display, exits
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import format_credits
from tycoon_core.units import format_cores, format_duration, format_size

_REASON_WORDS = {
    "no_host": "no host is up",
    "timeout": "reached its time limit",
    "launch_failed": "could not start",
    "cancelled": "",
}
_EXIT_CODES = {"timeout": exits.TIMEOUT, "launch_failed": exits.LAUNCH_FAILED}


def reason_words(job: JobInfo) -> str:
    if job.reason == "exit_code":
        return f"exit code {job.exit_code}"
    if job.reason == "signal" and job.exit_code:
        return f"killed by signal {job.exit_code - 128}"
    return _REASON_WORDS.get(job.reason or "", (job.reason or "").replace("_", " "))


def state_words(job: JobInfo) -> str:
    reason = reason_words(job)
    return f"{job.state} ({reason})" if reason else job.state


def size_words(job: JobInfo) -> str:
    parts = [format_cores(job.cpus)]
    if job.mem_bytes is not None:
        parts.append(f"{format_size(job.mem_bytes)} of memory")
    if job.time_s is not None:
        parts.append(f"at most {format_duration(job.time_s)}")
    return ", ".join(parts)


def bid_words(job: JobInfo) -> str:
    return f"{format_credits(job.bid)} credits/h" + (f" (urgency {job.urgency})" if job.urgency else "")


def note_state(job: JobInfo) -> None:
    words = f"{job.state}. {job.detail}" if job.detail else f"{state_words(job)}."
    display.note(f"Job {job.id}: {words}")


def exit_code(job: JobInfo) -> int:
    """Zero only for a job that succeeded, even if it answered a stop by exiting with 0."""
    if job.state == "succeeded":
        return 0
    if job.state == "cancelled":
        return exits.CANCELLED
    return _EXIT_CODES.get(job.reason or "") or job.exit_code or exits.TYCOON_FAILED


def cancel_words(job: JobInfo) -> str:
    if job.state == "cancelled":
        return "is cancelled"
    if job.finished:
        return f"had already ended: {state_words(job)}"
    return "will stop once its host is reachable again" if job.reason == "host_unreachable" else "is stopping"
