"""The options of `up`, `join` and `standby` that set up a machine. A word such as `none` is read as 0."""

import argparse
import os
from collections.abc import Callable

from tycoon_cli.cluster import network
from tycoon_cli.cluster.wishes import Wishes
from tycoon_core.bounds import Bounds
from tycoon_core.errors import InvalidInput
from tycoon_core.units import format_size, parse_duration, parse_size

_PROCESS_CAPS = range(8, (1 << 22) + 1)
_DRIVERS = ("auto", "cgroup-v2", "cgroup-v1", "duty-cycle")


def _listen_address(text: str) -> str:
    return text if text == network.EVERYWHERE else network.parse_address(text, "--listen")


def _advertised(text: str) -> str:
    return text and network.parse_address(text, "--advertise")


def _duration_or(word: str, if_zero: str, example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if text == word:
            return 0
        if not (seconds := parse_duration(text)):
            raise InvalidInput(if_zero, f"Write it like {example}, or `{word}`.")
        return seconds

    return parse


def _size_or(word: str, least_bytes: int, if_less: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text == word:
            return 0
        if (size := parse_size(text)) < least_bytes:
            raise InvalidInput(if_less.format(format_size(least_bytes)), f"Or write `{word}`.")
        return size

    return parse


_host_timeout = _duration_or("default", "The host timeout must be more than 0s.", "10m")
_time_to_keep = _duration_or("forever", "Records must be kept for more than 0s.", "90d")
_memory_to_sell = _size_or("all", 64 << 20, "A host sells at least {} of memory.")
_log_cap = _size_or("none", 1 << 20, "A log may grow to at least {}.")


def _process_cap(text: str) -> int:
    if text == "none":
        return 0
    if not (text.isascii() and text.isdigit() and len(text) < 8 and int(text) in _PROCESS_CAPS):
        least, most = _PROCESS_CAPS[0], _PROCESS_CAPS[-1]
        raise InvalidInput(f"--max-processes takes a number from {least} to {most}, or `none`, not {text!r}.")
    return int(text)


def _cards_to_sell(text: str) -> str:
    return "" if text == "none" else text


def add_listen_options(parser: argparse.ArgumentParser, listen_default: str) -> None:
    add = parser.add_argument
    add(
        "--listen",
        nargs="?",
        const=network.EVERYWHERE,
        type=_listen_address,
        metavar="ADDRESS",
        help=f"take TLS on this address, or with none on all ({listen_default})",
    )
    add("--advertise", type=_advertised, metavar="NAME", help="what others connect to; '' works it out again")


def add_host_options(parser: argparse.ArgumentParser, listen_default: str) -> None:
    add_listen_options(parser, listen_default)
    add = parser.add_argument
    add("--cpus", type=int, metavar="N", help="cores to sell (default: all)")
    add("--mem", type=_memory_to_sell, metavar="SIZE", help="memory to sell, or `all` (the default)")
    add(
        "--gpus",
        type=_cards_to_sell,
        metavar="CARDS",
        help="indices or UUIDs to sell, `all` or `none` (at first: CUDA_VISIBLE_DEVICES)",
    )
    add("--label", action="append", metavar="K=V", help="describe this host; may be repeated")
    add("--driver", choices=_DRIVERS, help="how shares are enforced (default: the best here)")
    add("--dedicated", metavar="NAME", help="take only jobs that tolerate NAME; needs --allow")
    add("--allow", metavar="A,B", help="the accounts that may tolerate it, or '*' for any")
    add(
        "--keep-records",
        dest="keep_records_s",
        type=_time_to_keep,
        metavar="DURATION",
        help="keep finished jobs and their logs this long, or `forever` (default: 90d)",
    )
    add(
        "--max-log",
        dest="max_log_bytes",
        type=_log_cap,
        metavar="SIZE",
        help="the most output that is kept of one attempt, or `none` (default: 4G)",
    )
    add(
        "--max-processes",
        type=_process_cap,
        metavar="N",
        help="the most processes and threads in one attempt, or `none` (default: 8192)",
    )


def add_head_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--redis", metavar="URL", help="use this server instead of starting one")
    add(
        "--host-timeout",
        type=_host_timeout,
        metavar="DURATION",
        help="give up the jobs of a host that has been silent this long; or `default`",
    )
    add(
        "--keep-journal",
        dest="keep_journal_s",
        type=_time_to_keep,
        metavar="DURATION",
        help="keep statements and (up to 2 million) journal entries this long, or `forever` (default: 400d)",
    )


def host_wishes(args: argparse.Namespace) -> Wishes:
    return Wishes(
        port=args.port,
        cpus=args.cpus,
        mem_bytes=args.mem,
        gpus=args.gpus,
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        labels=args.label and dict(label.partition("=")[::2] for label in args.label),
        driver=args.driver,
        listen=args.listen,
        advertise=args.advertise,
        dedicated=args.dedicated,
        allowed=None if args.allow is None else args.allow.replace(",", " ").split(),
        limits={
            name: value
            for name in Bounds.__struct_fields__
            if (value := getattr(args, name, None)) is not None
        },
    )
