"""usage: who has used what, as a table, JSON or CSV."""

import argparse
import csv
import sys
from collections.abc import Sequence
from typing import get_args

import msgspec

from tycoon import Client
from tycoon_cli import display
from tycoon_core.messages.usage import Period, UsageLine
from tycoon_core.money import format_credits

_FIGURES = {
    "jobs": ("JOBS", "{:,}".format),
    "core_hours": ("CORE-HOURS", format_credits),
    "gpu_hours": ("GPU-HOURS", format_credits),
    "gib_hours": ("GiB-HOURS", format_credits),
    "spent": ("SPENT cr", format_credits),
}


def usage_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--by", choices=("user", "team", "both"), default="user", help="(default: %(default)s)")
    add("--period", choices=get_args(Period), default="all", help="a line for each (default: one for all)")
    add(
        "--since", metavar="DAY", help="the first day in UTC: 2027-03-01, yesterday, or 7d (default: 30 days)"
    )
    add("--until", metavar="DAY", help="the last day (default: today)")
    add("--user", metavar="ACCOUNT", help="only this account")
    add("--team", metavar="TEAM", help="only this team and those beneath it")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON")
    form("--csv", action="store_true", help="print CSV")


def usage(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        lines = client.usage(
            by=args.by, period=args.period, since=args.since, until=args.until, user=args.user, team=args.team
        )
    if args.json:
        display.print_json(lines)
    elif args.csv:
        print_csv(lines)
    elif lines:
        _print_table(lines, ["period", *(("user", "team") if args.by == "both" else (args.by,))])
    else:
        print("Nothing was used in those days.")


def print_csv(lines: Sequence[UsageLine]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(UsageLine.__struct_fields__)
    writer.writerows(map(_cell, msgspec.structs.astuple(line)) for line in lines)


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return f"{value:.6f}".rstrip("0").rstrip(".") if isinstance(value, float) else value


def _print_table(lines: Sequence[UsageLine], labels: Sequence[str]) -> None:
    rows = [
        [str(getattr(line, label) or "-") for label in labels]
        + [show(getattr(line, field)) for field, (_, show) in _FIGURES.items()]
        for line in lines
    ]
    if len(lines) > 1:
        totals = [show(sum(getattr(line, field) for line in lines)) for field, (_, show) in _FIGURES.items()]
        rows.append(["total", *[""] * (len(labels) - 1), *totals])
    headers = ["FROM", *map(str.upper, labels[1:]), *(header for header, _ in _FIGURES.values())]
    display.print_table(headers, rows)
