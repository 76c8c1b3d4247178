"""jobs, show, tasks and why: what each job bids, beside what that buys and what the kernel gave."""

import argparse
import shlex
import time

from tycoon import Client, JobInfo
from tycoon_cli import arguments, display, outcomes
from tycoon_core.messages.jobs import STATES, TaskInfo
from tycoon_core.money import format_credits
from tycoon_core.text import printable
from tycoon_core.units import format_duration, format_size

_NAME_CHARS = 24
_TASK_ROWS = 200
_TASK_HEADERS = ("TASK", "ATTEMPT", "HOST", "SPENT cr", "TIME", "STATE")
_HEADERS = ("ID", "NAME", "OWNER", "CPUS", "BID cr/h", "PAID cores", "MEASURED", "SPENT cr", "TIME", "STATE")


def jobs_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-a", "--all", action="store_true", help="everyone's jobs")
    add("--limit", type=int, default=1000, metavar="N", help="unfinished jobs to list (default: %(default)s)")
    add("--finished", type=int, default=20, metavar="N", help="ended jobs to list (default: %(default)s)")
    display.add_json(parser)


def jobs(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        listed = client.jobs(everyone=args.all, limit=args.limit, finished=args.finished)
    if args.json:
        display.print_json(listed)
    elif listed:
        display.print_table(_HEADERS, (list(job_cells(job).values()) for job in listed))
    else:
        print("There are no jobs." if args.all else "You have no jobs. `tycoon jobs --all` lists everyone's.")
    ended = sum(job.finished for job in listed)
    if len(listed) - ended >= args.limit:
        display.note(f"The list stops at {args.limit:,} unfinished; raise --limit for any more.")
    if ended >= args.finished > 0:
        display.note(f"The list stops at the last {ended:,} that ended; raise --finished for any more.")


def job_cells(job: JobInfo) -> dict[str, str]:
    """By their columns' headers."""
    running = job.state == "running"
    cells = [
        str(job.id),
        job.name if len(job.name) <= _NAME_CHARS else f"{job.name[: _NAME_CHARS - 3]}...",
        job.owner,
        f"{job.cpus:g}",
        format_credits(job.bid),
        f"{job.paid_cores:.2f}" if running else "-",
        f"{job.measured_cores:.2f}" if running else "-",
        format_credits(job.spent),
        _run_time(job) or "-",
        outcomes.state_words(job),
    ]
    return dict(zip(_HEADERS, cells, strict=True))


def _run_time(job: JobInfo | TaskInfo) -> str | None:
    if job.started_at is None:
        return None
    return format_duration(max(0, (job.ended_at or time.time()) - job.started_at))


def show_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    display.add_json(parser)


def show(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        job = client.show(args.job)
    if args.json:
        display.print_json(job)
        return
    running = job.state == "running"
    budget = "" if job.budget is None else f" of a budget of {format_credits(job.budget)}"
    times = {"Submitted": job.submitted_at, "Started": job.started_at, "Ended": job.ended_at}
    run_time = _run_time(job)
    rent = f", of which {format_credits(job.rent)} for keeping another job waiting" if job.rent else ""
    display.print_fields(
        {
            "Job": f"{job.id} ({job.name})",
            "Owner": job.owner,
            "Team": job.team and job.team + _team_time(job),
            "State": outcomes.state_words(job),
            "Detail": job.detail,
            "Exit code": None if job.exit_code is None else str(job.exit_code),
            "Command": shlex.join(map(printable, job.command or ())),
            "Folder": printable(job.cwd or ""),
            "Host": f"{job.host}, pid {job.pid}" if running and job.pid else job.host or ", ".join(job.hosts),
            "Size": outcomes.size_words(job),
            **_alternatives(job),
            "Array": job.array,
            "Stops after": f"{job.max_failures:,} failed" if job.max_failures else None,
            "Retries": str(job.retries or ""),
            "Waits for": ", ".join(job.after),
            "Requires": job.require,
            "Prefers": job.prefer,
            "Tolerates": job.tolerate,
            "Spread": job.spread,
            "Progress": None if job.progress is None else f"{job.progress:.0%}",
            "Bid": outcomes.bid_words(job),
            "Share": f"{job.paid_cores:.2f} cores paid, {job.measured_cores:.2f} measured"
            if running
            else None,
            **_holds(job),
            "Paying": f"{format_credits(job.paying)} credits/h{rent}" if running else None,
            "Spent": f"{format_credits(job.spent)} credits{budget}",
            "Time": run_time and f"{run_time}, using {format_duration(job.cpu_s)} of CPU",
            **{label: display.local_time(at) for label, at in times.items() if at},
        }
    )


def _alternatives(job: JobInfo) -> dict[str, str]:
    return {
        f"Alternative {at + 1}": words + " (chosen)" * (at == job.alternative)
        for at, words in enumerate(job.alternatives)
    }


def _team_time(job: JobInfo) -> str:
    return f", whose jobs run for at most {format_duration(job.team_time_s)}" if job.team_time_s else ""


def _holds(job: JobInfo) -> dict[str, str | None]:
    part = "rank" if job.nodes > 1 else "task" if job.array else None
    in_all, of_one, each = (f" in all {part}s", f" of one {part}", " each") if part else ("", "", "")

    def memory(used_bytes: int, peak_bytes: int, limit_bytes: int | None) -> str | None:
        if not peak_bytes:
            return None
        now = f"{format_size(used_bytes)} now{in_all}, " * (job.state == "running")
        limit = f", limit {format_size(limit_bytes)}{each}" if limit_bytes else ""
        return f"{now}{format_size(peak_bytes)} at the peak{of_one}{limit}"

    on_cards = job.gpus and job.state == "running"
    return {
        "GPU share": f"{job.paid_gpus:.2f} paid, {job.measured_gpus:.2f} measured" if on_cards else None,
        "Cards": ", ".join(job.cards),
        "GPU memory": memory(job.gpu_mem_used_bytes, job.gpu_mem_peak_bytes, job.gpu_mem_bytes),
        "Memory": memory(job.mem_used_bytes, job.mem_peak_bytes, job.mem_bytes),
    }


def tasks_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    add = parser.add_argument
    add("--state", choices=STATES, help="only tasks in this state")
    add(
        "--limit",
        type=arguments.whole("limit"),
        metavar="N",
        help=f"(default: {_TASK_ROWS}; with --json, all)",
    )
    display.add_json(parser)


def tasks(args: argparse.Namespace) -> None:
    limit = _TASK_ROWS if args.limit is None and not args.json else args.limit
    with Client(account=args.account) as client:
        listed = client.tasks(args.job, state=args.state, limit=limit)
    if args.json:
        display.print_json(listed)
    elif listed:
        headers = [*_TASK_HEADERS, *["LINE"] * any(task.line for task in listed)]
        display.print_table(headers, (_task_row(task)[: len(headers)] for task in listed))
    else:
        print(f"Job {args.job} has no {args.state} task.")
    if len(listed) == limit:
        display.note(f"The list stops at {limit:,}; raise --limit, or pick a --state.")


def _task_row(task: TaskInfo) -> list[str]:
    reason = outcomes.reason_words(task)
    return [
        str(task.task),
        str(task.attempt or "-"),
        task.host or "-",
        format_credits(task.spent),
        _run_time(task) or "-",
        f"{task.state} ({reason})" if reason else task.state,
        printable(task.line or ""),
    ]


why_options = show_options


def why(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        answer = client.why(args.job)
    if args.json:
        display.print_json(answer)
        return
    print(printable(f"Job {answer.job.id} ({answer.job.name}): {outcomes.state_words(answer.job)}."))
    for line in answer.lines:
        print(printable(line))
