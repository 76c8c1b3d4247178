"""Arguments that several commands take. Ranges are checked by the messages that carry the values."""

import argparse
from collections.abc import Callable
from functools import partial

from tycoon.submission import Size
from tycoon_core.messages.jobs import parse_job_id
from tycoon_core.units import parse_number


def number(what: str) -> Callable[[str], float]:
    return partial(parse_number, what=what)


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", type=parse_job_id, metavar="JOB", help="a job's id")


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", type=parse_job_id, nargs="+", metavar="JOB", help="jobs' ids")


def add_size(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bid", type=number("bid"), metavar="RATE", help="the most to pay, in credits per hour")
    add("--cpus", type=number("number of CPUs"), default=1, metavar="N", help="cores to bid for (default: 1)")
    add("--mem", metavar="SIZE", help="use only hosts with this much memory, such as 24G; not enforced")
    add("--time", metavar="DURATION", help="a limit on time at full speed, such as 90m")


def size(args: argparse.Namespace) -> Size:
    return Size(cpus=args.cpus, mem=args.mem, time=args.time, bid=args.bid)
