"""team: the tree of teams, changed one at a time or from a file."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tycoon import Client
from tycoon_cli import arguments, display, team_views
from tycoon_cli.actions import add_actions
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.policy import ROLLS, Difference
from tycoon_core.messages.teams import lineage
from tycoon_core.tables import known_keys
from tycoon_core.team_rules import COUNTS, FIELDS

_SETTINGS = {
    "weight": ("N", "its part of the income, against its siblings' (default: 1)"),
    "members": ("WHO", "who shares its income: ada,bob=2,@group or '*'"),
    "submitters": ("WHO", "who else may submit"),
    "admins": ("WHO", "who administers it and the teams beneath"),
    "default_for": ("WHO", "whose jobs come here unless they name a team"),
    "order": ("ORDER", "bid (default), fifo or fair"),
    "min": ("AMOUNT", "what it is guaranteed: 25%% or cpus=64,gpus=8,mem=256G"),
    "max": ("AMOUNT", "the most that its running jobs may ask for"),
    "user_max": ("AMOUNT", "the same for each user"),
    "max_running": ("N", "the most jobs that may run"),
    "max_waiting": ("N", "the most jobs that may wait"),
    "user_max_running": ("N", "the most that may run for each user"),
    "user_max_waiting": ("N", "the most that may wait for each user"),
    "job_mem": ("SIZE", "the most memory for one job"),
    "default_mem": ("SIZE", "the memory of a job that states none"),
    "job_time": ("DURATION", "the longest time for one job"),
}


def team_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=_list)
    display.add_json(parser)
    action = add_actions(parser, "list|show|add|set|remove|stop|start|apply|export", required=False)
    listing = action("list", _list, "List the teams with their incomes and use (the default)")
    named = [
        action("show", _show, "Show one team in full"),
        add := action("add", _add, "Add a team, and any that are missing above it"),
        change := action("set", _set, "Change a team"),
        action("remove", _calling(Client.remove_team), "Remove a team that has none beneath it"),
        action("stop", _calling(Client.stop_team), "Have a team take no new jobs"),
        action("start", _start, "Have a stopped team take jobs again"),
    ]
    for each in named:
        each.add_argument("name", metavar="NAME", help="such as research.vision")
    for each in (add, change):
        for key, (metavar, summary) in _SETTINGS.items():
            each.add_argument(_option(key), metavar=metavar, help=summary, **_reading(key))
    for roll in ROLLS:
        for verb in ("add", "remove"):
            option = _option(f"{verb}_{roll}")
            change.add_argument(option, action="append", metavar="WHO", help=f"{verb} these; others stay")
    change.add_argument("--unset", action="append", default=[], metavar="KEY", help="put back its default")
    apply = action("apply", _apply, "Replace all teams and the currency with those of a TOML file")
    apply.add_argument("file", metavar="FILE", help="- for standard input")
    apply.add_argument("--dry-run", action="store_true", help="only show the difference")
    apply.add_argument("--force", action="store_true", help="undo later changes, or remove every team")
    export = action("export", _export, "Print the teams and the currency as a TOML file")
    for each in (listing, *named, apply, export):
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")


def _option(key: str) -> str:
    return "--" + key.replace("_", "-")


def _reading(key: str) -> dict[str, Any]:
    if key in ROLLS:
        return {"action": "append"}
    if key in COUNTS:
        return {"type": arguments.whole(key)}
    return {"type": arguments.number(key)} if key == "weight" else {}


def _given(args: argparse.Namespace, keys: Iterable[str], prefix: str = "") -> dict[str, Any]:
    values = {key: getattr(args, prefix + key) for key in keys}
    return {
        key: ",".join(value) if isinstance(value, list) else value
        for key, value in values.items()
        if value is not None
    }


def team(args: argparse.Namespace) -> None:
    args.act(args)


def _list(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        (display.print_json if args.json else team_views.print_tree)(client.teams())


def _show(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        (display.print_json if args.json else team_views.print_team)(client.team(args.name))


def _add(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        _report(client, client.add_team(args.name, **_given(args, _SETTINGS)), args)


def _set(args: argparse.Namespace) -> None:
    settings = _given(args, _SETTINGS)
    unset = known_keys(
        dict.fromkeys(",".join(args.unset).split(",") if args.unset else ()), FIELDS, "For --unset,"
    )
    if both := settings.keys() & unset:
        raise InvalidInput(f"{min(both)} cannot be both set and unset.")
    add, remove = _given(args, ROLLS, "add_"), _given(args, ROLLS, "remove_")
    if not (settings or unset or add or remove):
        raise InvalidInput("There is nothing to change.", "See `tycoon team set --help`.")
    with Client(account=args.account) as client:
        _report(client, client.change_team(args.name, add=add, remove=remove, **settings, **unset), args)


def _calling(method: Callable[[Client, str], Difference]) -> Callable[[argparse.Namespace], None]:
    def act(args: argparse.Namespace) -> None:
        with Client(account=args.account) as client:
            _report(client, method(client, args.name), args)

    return act


def _start(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        _report(client, client.start_team(args.name), args)
        for each in client.policy().policy.teams:
            if each.stopped and each.name in lineage(args.name):
                display.note(f"It takes no jobs yet, since the team {each.name} above it is stopped.")


def _apply(args: argparse.Namespace) -> None:
    source = sys.stdin.buffer if args.file == "-" else args.file
    with Client(account=args.account) as client:
        _report(client, client.apply_teams(source, dry_run=args.dry_run, force=args.force), args)


def _export(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        if args.json:
            display.print_json(client.policy())
        else:
            print(client.export_teams(), end="")


def _report(client: Client, difference: Difference, args: argparse.Namespace) -> None:
    (display.print_json if args.json else team_views.print_difference)(difference)
    if difference.applied and any(change.key == "min" for change in difference.keys):
        _note_oversold(client)


def _note_oversold(client: Client) -> None:
    """Only the broker knows the cluster's size, so the bank cannot check amounts against it."""
    leasts = [each.use.min for each in client.teams() if each.use and "." not in each.name]
    hosts = client.hosts() if leasts else []
    for what, promised, there in (
        ("cores", sum(least.cpus or 0 for least in leasts), sum(host.cores for host in hosts)),
        ("memory", sum(least.mem_bytes or 0 for least in leasts), sum(host.mem_bytes for host in hosts)),
        ("GPUs", sum(least.gpus or 0 for least in leasts), sum(len(host.cards) for host in hosts)),
    ):
        if promised > there * 1.001:
            display.note(
                f"The teams are guaranteed more {what} than the cluster has, which leaves others none."
            )
