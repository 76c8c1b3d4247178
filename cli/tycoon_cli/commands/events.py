"""events: changes of jobs and hosts as they happen, a line for each."""

import argparse
import time

from tycoon import Client
from tycoon_cli import display, outcomes
from tycoon_cli.commands.hosts import state_words
from tycoon_core.messages.events import Event
from tycoon_core.text import printable


def events_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-a", "--all", action="store_true", help="everyone's jobs")
    add("--no-hosts", action="store_true", help="jobs alone")
    when = parser.add_mutually_exclusive_group().add_argument
    when("--new", action="store_true", help="only changes, without first telling what there is")
    when("--once", action="store_true", help="only what there is, without waiting for changes")
    add("--json", action="store_true", help="print every event in full, as a line of JSON")


def events(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        stream = client.events(
            everyone=args.all, hosts=not args.no_hosts, present=not args.new, follow=not args.once
        )
        if args.json:
            display.print_json_lines(stream)
            return
        told: dict[int | str, str] = {}
        for event in stream:
            subject, words = _words(event)
            # A running job's figures come every few seconds, and they are not news.
            if words and told.get(subject) != words:
                print(printable(f"{display.local_time(time.time())}  {words}"), flush=True)
            told[subject] = words
            if event.name or (event.job and event.job.finished):
                del told[subject]


def _words(event: Event) -> tuple[int | str, str]:
    if job := event.job:
        where = f" on {job.host}" if job.host else ""
        # The broker moves the rate of an urgency or a goal all the time.
        bid = "steered" if job.goal else f"urgency {job.urgency}" if job.urgency else outcomes.bid_words(job)
        state = outcomes.state_words(job) + where + f", {bid}" * (not job.finished)
        return job.id, f"Job {job.id} of {job.owner} ({job.name}): {state}"
    if host := event.host:
        return host.name, f"Host {host.name}: {state_words(host)}"
    return event.name or "", f"Host {event.name}: gone" if event.name else ""
