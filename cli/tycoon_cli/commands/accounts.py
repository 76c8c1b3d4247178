"""account and token: who may use the cluster, and how they prove it."""

import argparse
import pwd
import sys
from pathlib import Path

from tycoon import Client
from tycoon.home import Home
from tycoon_cli import arguments, display, handover
from tycoon_cli.actions import add_actions
from tycoon_cli.commands.money import print_balance
from tycoon_core import tokens
from tycoon_core.errors import InvalidInput
from tycoon_core.files import dump_document, parse_document
from tycoon_core.messages.accounts import AccountInfo
from tycoon_core.money import format_credits
from tycoon_core.units import format_duration

_MAX_EXPORT_BYTES = 1 << 20
_SETTINGS = ("income", "savings_cap", "unix_user", "admin", "new_key")


def token_options(parser: argparse.ArgumentParser) -> None:
    add, life = parser.add_argument, format_duration(tokens.DEFAULT_LIFE_S)
    add("--for", dest="audience", default=tokens.BROKER, metavar="SERVICE", help="broker, bank or host:NAME")
    add("--life", default=life, metavar="DURATION", help="how long it is good for (default: %(default)s)")
    display.add_json(parser)


def token(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        text = client.token(args.audience, args.life)
    if args.json:
        display.print_json({"token": text, "url": Home().addresses().urls.get(args.audience)})
    else:
        print(text)


def account_options(parser: argparse.ArgumentParser) -> None:
    action = add_actions(parser, "add|set|close|list|export|import", required=True)
    add = action("add", _add, "Open an account and save its key here (administrators)")
    change = action("set", _set, "Change an account (administrators)")
    for each in (add, change):
        each.add_argument("name", metavar="NAME")
        add_settings(each)
    add_balance(add)
    change.add_argument("--new-key", action="store_true", default=None, help="replace a lost or leaked key")
    close = action("close", _close, "End an account's income and key, and move its balance (administrators)")
    close.add_argument("name", metavar="NAME")
    close.add_argument("--to", metavar="OTHER", help="who gets the balance (default: the treasury)")
    display.add_json(close)
    display.add_json(action("list", _list, "List all accounts (administrators)"))
    action("export", _export, "Print an account's secret key and its cluster's addresses").add_argument(
        "name", metavar="NAME"
    )
    action("import", _import, "Save an exported account here, as the default").add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="(default: standard input)"
    )


def add_balance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--balance", type=arguments.number("balance"), metavar="CREDITS", help="(see `tycoon currency`)"
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--income", type=arguments.number("income"), metavar="RATE", help="credits per hour")
    add("--savings-cap", type=arguments.number("savings cap"), metavar="CREDITS", help="where income stops")
    add("--unix-user", metavar="USER", help="whom its jobs run as (at first, NAME)")
    add("--admin", action=argparse.BooleanOptionalAction, help="may manage all accounts and jobs")
    display.add_json(parser)


def account(args: argparse.Namespace) -> None:
    args.act(args)


def _add(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        opened = client.add_account(
            args.name,
            unix_user=args.unix_user,
            income=args.income,
            balance=args.balance,
            savings_cap=args.savings_cap,
            admin=bool(args.admin),
        )
    _report(opened, args.json)
    display.note(f"Use it with `--as {args.name}`, or hand it over with `tycoon account export {args.name}`.")


def _set(args: argparse.Namespace) -> None:
    changes = {setting: getattr(args, setting) for setting in _SETTINGS}
    if all(value is None for value in changes.values()):
        raise InvalidInput("There is nothing to change.", "See `tycoon account set --help`.")
    with Client(account=args.account) as client:
        _report(client.change_account(args.name, **changes), args.json)


def _close(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        done = client.close_account(args.name, to=args.to)
    if args.json:
        display.print_json(done)
        return
    heir = done.to or "the treasury"
    print(f"{done.name} is closed, and {format_credits(done.moved)} credits went to {heir}.", flush=True)
    display.note("Any jobs of its that were waiting are cancelled.")
    if done.held:
        display.note(
            f"Those that run go on until they are cancelled. Hosts hold {format_credits(done.held)} credits "
            f"for them, and what is left of that goes to {heir} too."
        )
    if done.hosts:
        display.note(f"These hosts now have no owner: {', '.join(done.hosts)}.")
    if done.withdrawn:
        display.note(f"Its open invitations were withdrawn: {', '.join(done.withdrawn)}.")


def _report(info: AccountInfo, as_json: bool) -> None:
    (display.print_json if as_json else print_balance)(info)
    sys.stdout.flush()
    try:
        pwd.getpwnam(info.unix_user)
    except KeyError:
        display.note(
            f"This machine has no Unix user {info.unix_user!r}, so the account's jobs cannot run here. "
            f"Create one, or use `tycoon account set {info.name} --unix-user USER`."
        )


def _list(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        accounts = client.accounts()
    if args.json:
        display.print_json(accounts)
        return
    headers = ["ACCOUNT", "ROLE", "UNIX USER", "BALANCE cr", "SET ASIDE cr", "INCOME cr/h", "SAVINGS CAP cr"]
    display.print_table([*headers, "TEAM"], map(_row, accounts))


def _row(info: AccountInfo) -> list[str]:
    amounts = (info.balance, info.held, info.income, info.savings_cap)
    return [
        info.name,
        info.role + (" (closed)" if info.closed else " (revoked)" * info.revoked),
        info.unix_user or "-",
        *map(format_credits, amounts),
        info.team or "-",
    ]


def _export(args: argparse.Namespace) -> None:
    sys.stdout.buffer.write(dump_document(handover.pack(Home(), args.name)))
    sys.stdout.flush()
    display.note(f"Keep this secret: whoever runs `tycoon account import` on it acts as {args.name}.")


def _import(args: argparse.Namespace) -> None:
    piped = args.file == "-"
    if piped and sys.stdin.isatty():
        display.note("Paste what `tycoon account export` printed, then press Ctrl-D.")
    with sys.stdin.buffer if piped else Path(args.file).open("rb") as file:
        data = file.read(_MAX_EXPORT_BYTES)
    exported, home = parse_document(data, handover.Handover, "The input" if piped else args.file), Home()
    handover.unpack(home, exported)
    print(f"{exported.name} is now the default account in {home.path}. Try `tycoon balance`.")
