"""quote and hosts: what is for sale, and at what price."""

import argparse

from tycoon import Client
from tycoon_cli import arguments, display
from tycoon_core.messages.jobs import HostInfo, QuoteLine
from tycoon_core.money import format_credits
from tycoon_core.units import format_duration, format_size


def quote_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_size(parser)
    display.add_json(parser)


def quote(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        lines = client.quote(**arguments.size(args))
    if args.json:
        display.print_json(lines)
        return
    timed = args.time is not None
    headers = ["URGENCY", "BID cr/h", "STARTS", "HOST", "CORES", "PAYING cr/h", *["TAKES", "COST cr"] * timed]
    display.print_table(headers, (_quote_row(line)[: len(headers)] for line in lines))


def _quote_row(line: QuoteLine) -> list[str]:
    return [
        line.urgency or "your bid",
        format_credits(line.bid),
        "now" if line.starts_now else "waits",
        line.host,
        f"{line.cores:.2f}",
        format_credits(line.paying),
        "-" if line.duration_s is None else format_duration(line.duration_s),
        "-" if line.cost is None else format_credits(line.cost),
    ]


def hosts_options(parser: argparse.ArgumentParser) -> None:
    display.add_json(parser)


def hosts(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        listed = client.hosts()
    if args.json:
        display.print_json(listed)
    elif listed:
        headers = [
            "HOST",
            "STATE",
            "CORES",
            "PAID",
            "MEASURED",
            "JOBS",
            "PRICE cr/core-h",
            "MEMORY",
            "DRIVER",
            "LABELS",
        ]
        display.print_table(headers, map(_host_row, listed))
    else:
        print("No host has joined. See `tycoon status`.")


def _host_row(host: HostInfo) -> list[str]:
    return [
        host.name,
        host.state,
        str(host.cores),
        f"{host.paid_cores:.2f}",
        f"{host.measured_cores:.2f}",
        str(host.jobs),
        format_credits(host.price),
        format_size(host.mem_bytes),
        host.driver,
        ",".join(f"{key}={value}" for key, value in sorted(host.labels.items())),
    ]
