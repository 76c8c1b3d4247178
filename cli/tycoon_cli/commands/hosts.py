"""hosts, host and drain: what is for sale, and what administrators set about it."""

import argparse
import contextlib

import msgspec

from tycoon import Client, Unavailable
from tycoon_cli import cards, display, status_line
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.hosts import ANYONE, HostInfo
from tycoon_core.money import format_credits
from tycoon_core.selectors import parse_selector
from tycoon_core.units import format_cores, format_size

_HEADERS = (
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
)
_NOTABLE_LABELS = ("dedicated", "gpu.model")


def hosts_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require", default="", metavar="SELECTOR", help="list only the hosts that match")
    display.add_json(parser)


def hosts(args: argparse.Namespace) -> None:
    requirements = parse_selector(args.require)
    with Client(account=args.account) as client:
        known = client.hosts()
    listed = []
    for host in known:
        labels = {name.lower(): value.lower() for name, value in host.labels.items()}
        if all(requirement.matches(labels) for requirement in requirements):
            listed.append(host)
    if args.json:
        display.print_json(listed)
    elif listed:
        display.print_table(_HEADERS, map(_row, listed))
        cards.print_cards(listed)
    else:
        print("No host matches." if known else "No host has joined. See `tycoon status`.")


def state_words(host: HostInfo) -> str:
    if host.state == "up" and host.trouble:
        return host.trouble
    return "drained" if host.state == "draining" and not host.jobs else host.state


def _row(host: HostInfo) -> list[str]:
    shown = sorted(host.labels.keys() & {*host.given_labels, *_NOTABLE_LABELS})
    return [
        host.name,
        state_words(host),
        str(host.cores),
        f"{host.paid_cores:.2f}",
        f"{host.measured_cores:.2f}",
        str(host.jobs),
        format_credits(host.price),
        format_size(host.mem_bytes)
        + f" ({format_size(host.mem_held_bytes)} held)" * bool(host.mem_held_bytes),
        host.driver,
        ",".join(f"{name}={host.labels[name]}" for name in shown),
    ]


def host_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="HOST")
    add("--label", action="append", default=[], metavar="K=V", help="set a label; may be repeated")
    add("--unlabel", action="append", default=[], metavar="K", help="remove one; may be repeated")
    add("--dedicated", metavar="NAME", help="take only jobs that tolerate NAME; '' ends that")
    add("--allow", metavar="ACCOUNTS", help="who may tolerate it: alice,bob or '*'")
    add("--owner", metavar="ACCOUNT", help="who earns what jobs pay there; 'none' for the treasury")
    display.add_json(parser)


def host(args: argparse.Namespace) -> None:
    labels = dict.fromkeys(args.unlabel) | dict(label.partition("=")[::2] for label in args.label)
    allowed = args.allow and [name.strip() for name in args.allow.split(",")]
    with Client(account=args.account) as client:
        if labels or allowed or args.dedicated is not None:
            info = client.change_host(args.name, labels=labels, dedicated=args.dedicated, allowed=allowed)
            if unknown := set(allowed or ()) - {ANYONE, *(account.name for account in client.accounts())}:
                display.note(f"There is no account {', '.join(sorted(unknown))} yet. Check the spelling.")
        else:
            info = client.host(args.name)
        owner = _owner(client, info.name, args.owner)
    if args.json:
        display.print_json({**msgspec.structs.asdict(info), "owner": owner})
        return
    silent = f", silent since {display.local_time(info.silent_since)}" if info.silent_since else ""
    display.print_fields(
        {
            "Host": f"{info.name} at {info.url}",
            "State": f"{state_words(info)}{silent}{', draining' * (info.draining and info.state == 'down')}",
            "Sells": f"{format_cores(info.cores)}, {format_size(info.mem_bytes)} of memory ({info.driver})",
            "Jobs": f"{info.jobs}, with {info.paid_cores:.2f} cores paid "
            f"and {info.measured_cores:.2f} measured",
            "Price": f"{format_credits(info.price)} credits per core-hour",
            "Owner": owner and f"{owner}, who earns what others pay here",
            "Dedicated": info.dedicated and f"to {info.dedicated}, for {', '.join(info.allowed)}",
            "Labels": " ".join(f"{name}={value}" for name, value in sorted(info.labels.items())),
        }
    )
    cards.print_cards([info])


def _owner(client: Client, host: str, wanted: str | None) -> str | None:
    if wanted is not None:
        return client.set_owner(host, None if wanted.lower() in ("", "none") else wanted).owner
    with contextlib.suppress(Unavailable):  # A host can be shown while the bank is down.
        return client.owners().get(host)
    return None


def drain_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="HOST")
    add("--wait", action="store_true", help="return once its last job has ended")
    add("--force", action="store_true", help="stop its jobs now; those with retries left go elsewhere")
    add("--undo", action="store_true", help="let it take jobs again")
    display.add_json(parser)


def drain(args: argparse.Namespace) -> None:
    if args.undo and (args.wait or args.force):
        raise InvalidInput("--undo goes with neither --wait nor --force.")
    with Client(account=args.account) as client:
        info = client.change_host(args.name, draining=not args.undo, evict=args.force)
        if info.jobs and (args.wait or args.force):
            display.note(f"Waiting for the {info.jobs} running on {info.name} to end.")
            status_line.say(f"Draining {info.name}")
            info = client.drain(args.name, wait=True)
    if args.json:
        display.print_json(info)
    elif args.undo:
        print(f"{info.name} takes jobs again.")
    else:
        left = f"{info.jobs} still running" if info.jobs else "none is running"
        print(f"{info.name} takes no new jobs; {left}. `tycoon drain {info.name} --undo` ends that.")
