"""Where a job stands, in words and as an exit code."""

from tycoon_cli import display, exits
from tycoon_core.messages.cards import IDLE_S
from tycoon_core.messages.jobs import JobInfo, TaskCounts, TaskInfo
from tycoon_core.money import format_credits
from tycoon_core.text import some_of
from tycoon_core.units import format_cores, format_duration, format_size

_REASON_WORDS = {
    "no_host": "no suitable host is up",
    "dependency": "waits for another job",
    "tasks_failed": "",
    "held": "waits for what others hold",
    "out_of_gpu_memory": "out of GPU memory",
    "unaffordable": "cannot afford its hold",
    "timeout": "reached its time limit",
    "launch_failed": "could not start",
    "cancelled": "",
    "planning": "being planned",
}
_EXIT_CODES = {
    "timeout": exits.TIMEOUT,
    "launch_failed": exits.LAUNCH_FAILED,
    "out_of_memory": exits.OUT_OF_MEMORY,
    "out_of_gpu_memory": exits.OUT_OF_MEMORY,
}


def reason_words(job: JobInfo | TaskInfo) -> str:
    if job.reason == "exit_code":
        return f"exit code {job.exit_code}"
    if job.reason == "signal" and job.exit_code:
        return f"killed by signal {job.exit_code - 128}"
    return _REASON_WORDS.get(job.reason or "", (job.reason or "").replace("_", " "))


def state_words(job: JobInfo) -> str:
    notes = [reason_words(job), task_words(job.tasks) if job.array and job.tasks else ""]
    if job.gpu_idle_s >= IDLE_S:
        notes.append(f"GPU idle for {format_duration(job.gpu_idle_s)}")
    if job.attempt > 1:
        notes.append(f"attempt {job.attempt}")
    note = "; ".join(filter(None, notes))
    return f"{job.state} ({note})" if note else job.state


def task_words(tasks: TaskCounts) -> str:
    others = {"failed": tasks.failed, "cancelled": tasks.cancelled, "running": tasks.running}
    rest = "".join(f", {count:,} {state}" for state, count in others.items() if count)
    return f"{tasks.succeeded:,}/{tasks.total:,} done{rest}"


def size_words(job: JobInfo) -> str:
    if len(job.alternatives) > 1 and job.alternative is None:
        return f"one of {len(job.alternatives)} alternatives"
    parts = [format_cores(job.cpus)]
    if job.mem_bytes is not None:
        parts.append(f"{format_size(job.mem_bytes)} of memory")
    if job.gpu_mem_bytes:
        parts.append(f"{format_size(job.gpu_mem_bytes)} of a shared GPU")
    elif job.gpus:
        parts.append(f"{job.gpus} GPU{'s' * (job.gpus > 1)}")
    if job.preemptible:
        parts.append("preemptible")
    if job.time_s is not None:
        parts.append(f"{'about' if job.time_is_estimate else 'at most'} {format_duration(job.time_s)}")
    if job.tasks is None:
        return ", ".join(parts)
    if job.nodes > 1:
        return f"{job.nodes} nodes, each {', '.join(parts)}"
    throttle = f", {job.throttle:,} at a time" if job.throttle else ""
    return f"{job.tasks.total:,} task{'s' * (job.tasks.total > 1)}{throttle}, each {', '.join(parts)}"


def host_words(hosts: list[str]) -> str:
    return some_of(hosts) if len(hosts) <= 4 else some_of(hosts, 1)


def bid_words(job: JobInfo) -> str:
    words, goal = f"{format_credits(job.bid)} credits/h", job.goal
    if goal is None:
        return words + (f" (urgency {job.urgency})" if job.urgency else "")
    if goal.deadline is not None:
        aim = f"finish by {display.local_time(goal.deadline)}"
    else:
        price = "" if goal.max_price is None else f" at up to {format_credits(goal.max_price)} a core-hour"
        aim = f"hold {format_cores(goal.share or 0)}{price}"
    return f"{words} (steered to {aim}; at most {format_credits(job.max_bid or 0)})"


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
