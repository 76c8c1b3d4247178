"""bid, logs, wait, rerun and cancel: acting on jobs that exist."""

import argparse
import time

from tycoon import Client, JobInfo
from tycoon_cli import arguments, display, exits, outcomes, progress, status_line
from tycoon_cli.relay import relay
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.market import URGENCIES
from tycoon_core.money import format_credits
from tycoon_core.units import format_cores, parse_duration


def bid_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    levels = ", ".join(URGENCIES)
    parser.add_argument(
        "bid",
        type=_rate_or_level,
        nargs="?",
        metavar="RATE|LEVEL",
        help=f"credits per hour, or {levels}; with a deadline or a share, the most to bid",
    )
    arguments.add_aim(parser)
    parser.add_argument(
        "--budget", type=arguments.number("budget"), metavar="CREDITS", help="raise its budget"
    )
    display.add_json(parser)


def bid(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        job = client.set_bid(args.job, args.bid, budget=args.budget, **arguments.aim(args))
    if args.json:
        display.print_json(job)
    elif job.reason == "host_unreachable":
        print(f"Job {job.id} will bid {outcomes.bid_words(job)} once its host is reachable again.")
    elif job.state != "running":
        print(f"Job {job.id} bids {outcomes.bid_words(job)}.")
    else:
        print(f"Job {job.id} bids {outcomes.bid_words(job)}. {_bought_words(job)}")
        if job.rent and job.bid == job.rent and job.bid != args.bid:
            display.note("Another job waits for what it holds, so its bid stays at the rent that it pays.")
    if args.budget is not None:
        display.note(f"Its budget is now {format_credits(job.budget or 0)} credits.")
    elif job.reason:
        outcomes.note_state(job)


def _bought_words(job: JobInfo) -> str:
    if job.gpus or job.rent:
        return f"`tycoon show {job.id}` follows what that buys."
    if not job.wanted_cores:
        return "It is asleep, and pays nothing until it wakes."
    of = f"of its {format_cores(job.cpus)}" if job.host else f"cores on {outcomes.host_words(job.hosts)}"
    return f"That now buys {job.paid_cores:.2f} {of}, and it pays {format_credits(job.paying)} credits/h."


def _rate_or_level(text: str) -> float | str:
    if text.strip().lower() in URGENCIES:
        return text
    try:
        return float(text)
    except ValueError:
        raise InvalidInput(
            f"{text!r} is neither a rate nor an urgency.",
            f"Give credits per hour, like 1500 or 0.25, or one of {', '.join(URGENCIES)}.",
        ) from None


def logs_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    add = parser.add_argument
    add(
        "--task",
        "--rank",
        type=arguments.whole("task"),
        metavar="ID",
        help="one task of an array, or rank of a gang (default: all in order)",
    )
    add("--attempt", type=arguments.whole("attempt"), metavar="N", help="(default: the latest; with -f, all)")
    display.add_json(parser)


def logs(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        pieces = client.output(args.job, follow=args.follow, task=args.task, attempt=args.attempt)
        if args.json:
            display.print_json_lines(pieces)
        else:
            relay(pieces)


def wait_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_jobs(parser)
    parser.add_argument("--timeout", type=parse_duration, metavar="DURATION", help="give up after, say, 10m")
    display.add_json(parser)


def wait(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + (float("inf") if args.timeout is None else args.timeout)
    with Client(account=args.account) as client:
        # A mistyped id is refused now rather than after the jobs before it.
        jobs = [client.show(job_id) for job_id in args.jobs]
        for index, job in enumerate(jobs):
            try:
                with progress.of_job(job) as draw:
                    jobs[index] = client.wait(job.id, max(0, deadline - time.monotonic()), watch=draw)
            except TimeoutError:
                jobs[index] = client.show(job.id)
            if jobs[index].state != "succeeded":
                outcomes.note_state(jobs[index])
    if args.json:
        display.print_json(jobs)
    if not all(job.finished for job in jobs):
        display.note("The wait timed out. Nothing was cancelled.")
        return exits.STILL_RUNNING
    return next(filter(None, map(outcomes.exit_code, jobs)), 0)


def rerun_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    display.add_json(parser)


def rerun(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        job = client.rerun(args.job)
    if args.json:
        display.print_json(job)
    elif job.tasks:
        print(
            f"Job {job.id} has {job.tasks.total - job.tasks.ended:,} of its {job.tasks.total:,} tasks to go."
        )


def cancel_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_jobs(parser)


def cancel(args: argparse.Namespace) -> int:
    job_ids, code = list(dict.fromkeys(args.jobs)), 0
    with Client(account=args.account) as client:
        # All are told to stop before any is waited for, so that their grace periods overlap.
        for waiting in (False, True):
            for job_id in job_ids.copy():
                status_line.say(f"Stopping job {job_id}")
                try:
                    job = client.cancel(job_id, wait=waiting)
                except TycoonError as error:
                    display.refusal(error)
                    job_ids.remove(job_id)
                    code = exits.FAILED
                    continue
                if waiting:
                    print(f"Job {job.id} {outcomes.cancel_words(job)}.", flush=True)
    return code
