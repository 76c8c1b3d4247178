"""demo: three accounts' real jobs compete in a throwaway cluster. Every figure shown is the cluster's own."""

import argparse
import contextlib
import os
import signal
from typing import NamedTuple

from tycoon import Client, Job
from tycoon.home import Home
from tycoon_cli import exits, status_line
from tycoon_cli.cluster import redis_server, throwaway
from tycoon_cli.demo_screen import Screen
from tycoon_core.errors import InvalidInput

_MOST_CORES = 4
_SECONDS = range(4, 601)


class _Scene(NamedTuple):
    """The account starts a job at this bid, or changes the bid of the one it has."""

    account: str
    bid: int
    part_of_time: float
    caption: str


_STORY = (
    _Scene("alice", 100, 0.18, "Alice starts a busy job. Nobody else wants the host, so it is free."),
    _Scene("bob", 200, 0.22, "Bob bids twice as much. He starts at once; Alice slows down, and both pay."),
    _Scene("carol", 700, 0.27, "Carol joins. Bids of 1 : 2 : 7 buy 10%, 20% and 70%."),
    _Scene(
        "alice", 2100, 0.33, "Alice has a deadline and raises her bid. The shares move; no job is killed."
    ),
)


def demo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=int, default=22, metavar="N", help="how long the jobs run (default: %(default)s)"
    )


def demo(args: argparse.Namespace) -> int:
    if args.seconds not in _SECONDS:
        raise InvalidInput(f"The demo runs for {_SECONDS[0]} to {_SECONDS[-1]} seconds, not {args.seconds}.")
    for number in throwaway.STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    redis_server.obtain()  # Here rather than in the caretaker, so that Ctrl-C can end a slow download.
    screen = Screen()
    screen.say("Starting a throwaway cluster: Redis, a bank, a broker and a host agent ...")
    status_line.say("Starting")
    # Half the machine stays free, so that the services and the terminal do not disturb the shares.
    cores = max(1, min(_MOST_CORES, len(os.sched_getaffinity(0)) // 2))
    with throwaway.cluster(cores) as home:
        books_balance = _play(home, cores, args.seconds, screen)
        status_line.say("Removing the cluster")
    screen.say("\nThe cluster is gone. Start your own with `tycoon up`.")
    return 0 if books_balance else exits.FAILED


def _play(home: Home, cores: int, seconds: int, screen: Screen) -> bool:
    busy = ["/bin/sh", "-c", "while :; do :; done & " * cores + "wait"]
    jobs: dict[str, Job] = {}
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(Client(home=home.path))
        screen.introduce(admin.hosts()[0])
        with screen.live():
            for scene in _STORY:
                if job := jobs.get(scene.account):
                    job.set_bid(scene.bid)
                else:
                    admin.add_account(scene.account, unix_user=admin.balance().unix_user)
                    owner = stack.enter_context(Client(home=home.path, account=scene.account))
                    jobs[scene.account] = owner.submit(
                        busy, cpus=cores, bid=scene.bid, time=seconds * 2, cwd="/", inherit_env=False
                    )
                screen.show(
                    scene.caption,
                    seconds * scene.part_of_time,
                    lambda: (admin.hosts()[0], admin.jobs(everyone=True)),
                )
        for job in jobs.values():
            job.cancel(wait=False)
        screen.bill([(job.wait(), admin.statement(account)) for account, job in jobs.items()])
        report = admin.audit()
    screen.audit(report)
    return report.ok
