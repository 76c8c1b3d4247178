"""quote, prices and scheduler: what a bid buys, what it has cost, and how placement is doing."""

import argparse

from tycoon import Client
from tycoon.submission import Asked
from tycoon_cli import arguments, display, outcomes
from tycoon_core.messages.advice import QuoteLine
from tycoon_core.money import format_credits
from tycoon_core.text import printable
from tycoon_core.units import format_duration


def quote_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_size(parser)
    arguments.add_deadline(parser)
    display.add_json(parser)


def quote(args: argparse.Namespace) -> None:
    options = arguments.options(args, Asked.__annotations__)
    with Client(account=args.account) as client:
        lines = client.quote(**options)
    if args.json:
        display.print_json(lines)
        return
    timed = "time" in options or lines[0].plan is not None
    headers = ["URGENCY", "BID cr/h", "STARTS", "HOST", "CORES", "PAYING cr/h"]
    headers += ["TAKES", "COST cr", "FINISHES"] * timed
    rows = [_quote_row(line)[: len(headers)] for line in lines]
    if options.get("gpus") or "gpu_mem" in options or any(line.gpus for line in lines):
        for row, gpus in zip(
            [headers, *rows], ["GPUS", *(f"{line.gpus:.2f}" for line in lines)], strict=True
        ):
            row.insert(headers.index("CORES") + 1, gpus)
    if "deadline" in options and timed:
        headers.append("DEADLINE")
        for row, line in zip(rows, lines, strict=True):
            row.append("met" if line.meets_deadline else "cannot be met" if line.finish_at else "-")
    display.print_table(headers, rows)
    if lines[0].limit:
        print(printable(lines[0].limit))


def _start_words(line: QuoteLine) -> str:
    if line.starts_now:
        return "now"
    return display.local_time(line.plan.start_at) if line.plan and not line.limit else "waits"


def _quote_row(line: QuoteLine) -> list[str]:
    return [
        line.urgency or "your bid",
        format_credits(line.bid),
        _start_words(line),
        outcomes.host_words(line.plan.hosts) if line.plan else line.host,
        f"{line.cores:.2f}",
        format_credits(line.paying),
        "-" if line.duration_s is None else format_duration(line.duration_s),
        "-" if line.cost is None else format_credits(line.cost),
        "-" if line.finish_at is None else display.local_time(line.finish_at),
    ]


def prices_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", metavar="HOST", help="a host's name")
    parser.add_argument("--since", default="1h", metavar="DURATION", help="up to 7d (default: %(default)s)")
    display.add_json(parser)


def prices(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        points = client.prices(args.host, args.since)
    if args.json:
        display.print_json(points)
    elif points:
        rows = (
            [display.local_time(point.at), format_credits(point.mean), format_credits(point.peak)]
            for point in points
        )
        display.print_table(["MINUTE", "MEAN cr/core-h", "PEAK cr/core-h"], rows)
        display.note("It was free in the minutes that are not listed.")
    else:
        print(f"{args.host} has been free all that time.")


def scheduler_options(parser: argparse.ArgumentParser) -> None:
    display.add_json(parser)


def scheduler(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        counts = client.scheduler()
    if args.json:
        display.print_json(counts)
        return
    display.print_fields(
        {
            "Waiting": f"{counts.waiting_jobs:,} jobs in {counts.groups:,} groups",
            "Passes": f"{counts.passes:,}",
            "Tasks placed": f"{counts.placed:,}",
            "Capability checks": f"{counts.matched:,}",
            "Auctions predicted": f"{counts.examined:,}",
            "Skipped, can never match": f"{counts.skipped_mismatch:,}",
            "Skipped, still blocked": f"{counts.skipped_blocked:,}",
            "Plans": f"{counts.plans:,}, the last in {counts.plan_s:.2f} s" if counts.plans else None,
        }
    )
