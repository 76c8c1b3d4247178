"""Arguments that several commands take. Ranges are checked by the messages that carry the values."""

import argparse
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from tycoon import read_job
from tycoon.submission import Aim
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.jobs import parse_job_id
from tycoon_core.units import parse_number


def number(what: str) -> Callable[[str], float]:
    return partial(parse_number, what=what)


def whole(what: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.strip().isdigit() and len(text) <= 18):
            raise InvalidInput(f"The {what} must be a whole number, 0 or more, not {text[:40]!r}.")
        return int(text)

    return parse


def _gpus(text: str) -> float:
    """A fraction is left for the message to refuse, with the way to share a card."""
    count = parse_number(text, "number of GPUs")
    return int(count) if count.is_integer() else count


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", type=parse_job_id, metavar="JOB", help="a job's id")


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", type=parse_job_id, nargs="+", metavar="JOB", help="jobs' ids")


def add_size(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bid", type=number("bid"), metavar="RATE", help="the most to pay, in credits per hour")
    add("--cpus", type=number("number of CPUs"), metavar="N", help="cores to bid for (default: 1)")
    add("--mem", metavar="SIZE", help="memory to hold, and the most that it may use, such as 24G")
    add("--gpus", type=_gpus, metavar="N", help="whole cards to hold")
    add(
        "--gpu-mem",
        metavar="SIZE",
        help="share a card by bids instead, using at most this much of its memory",
    )
    add("--nodes", type=whole("number of nodes"), metavar="N", help="run a rank on each of N hosts")
    add(
        "--preemptible",
        action="store_true",
        default=None,
        help="give up memory and cards to a higher bid, and start again",
    )
    add(
        "--time",
        metavar="DURATION",
        help="a limit on time at full speed, such as 90m; with a deadline or a request, an estimate",
    )
    add("--require", action="append", metavar="SELECTOR", help="use only such hosts: 'arch=x86_64,mem>=64G'")
    add("--prefer", action="append", metavar="SELECTOR", help="favour such hosts; weigh it as '50:SELECTOR'")
    add("--tolerate", action="append", metavar="NAME", help="may also use the hosts with this dedication")
    add("--array", metavar="RANGE", help="one task for each id: 1-100, 0-15:4, 3-5,9 or 1-100%%4")
    add("--throttle", type=whole("throttle"), metavar="N", help="run at most N tasks at once")
    add("--team", metavar="NAME", help="whose limits and guarantee apply (default: your default team)")
    add("--spread", metavar="LABEL[=N]", help="at most N (default: 1) on hosts that share this label's value")
    add(
        "--same",
        metavar="LABEL",
        help="with --nodes: on hosts that all share this label's value; needs --time",
    )
    add(
        "--on",
        nargs=2,
        action="append",
        metavar=("SELECTOR", "TIME"),
        help="an alternative: such hosts, for about so long",
    )
    add("--fade", metavar="DURATION", help="being late loses its value over this long, not at once")
    add("--file", metavar="JOB.toml", help="take options and a request from this; those given here win")


def add_deadline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--deadline", metavar="WHEN", help="have the broker bid to finish by then: 2h, 17:00, 'friday 9:00'"
    )


def add_aim(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_deadline(parser)
    add("--share", type=number("share"), metavar="CORES", help="have the broker bid to hold this many cores")
    add("--max-price", type=number("price"), metavar="PRICE", help="with --share: the most for a core-hour")


def aim(args: argparse.Namespace) -> Aim:
    return Aim(deadline=args.deadline, share=args.share, max_price=args.max_price)


def options(args: argparse.Namespace, known: Collection[str]) -> dict[str, Any]:
    """The library's options, from the job file and then the command line."""
    given = {key: value for key, value in vars(args).items() if key in known and value is not None}
    filed = {key: value for key, value in (read_job(args.file) if args.file else {}).items() if key in known}
    for keys in (("bid", "urgency"), ("on", "request"), ("command", "script")):
        if given.keys() & keys:
            filed = {key: value for key, value in filed.items() if key not in keys}
    if "env" in given:
        given["env"] = filed.get("env", {}) | dict(given["env"])
    return filed | given
