"""invite and revoke: how administrators let people and hosts in, and put them out."""

import argparse

from tycoon import Client
from tycoon_cli import display
from tycoon_cli.commands import accounts
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.invitations import DEFAULT_LIFE_S, InvitationInfo, NewInvitation, Revocation
from tycoon_core.money import format_credits
from tycoon_core.units import format_duration

_SETTINGS = ("income", "balance", "savings_cap", "unix_user", "admin")


def invite_options(parser: argparse.ArgumentParser) -> None:
    add, action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("name", nargs="?", metavar="NAME", help="a new or existing account; with --host, the host's name")
    action("--host", action="store_true", help="invite a server instead of a person")
    action("--list", action="store_true", help="list open and recent invitations")
    action("--withdraw", metavar="ID|NAME", help="close an invitation, or all for that name")
    add("--uses", type=int, default=1, metavar="N", help="how many hosts may join with it (default: 1)")
    life = format_duration(DEFAULT_LIFE_S)
    add("--life", default=life, metavar="DURATION", help="how long it is good for (default: %(default)s)")
    accounts.add_settings(parser)
    accounts.add_balance(parser)


def invite(args: argparse.Namespace) -> None:
    chosen = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    manages = args.list or args.withdraw is not None
    if manages and (args.name or chosen):
        raise InvalidInput("--list and --withdraw take neither a NAME nor an account's settings.")
    if args.host and chosen:
        raise InvalidInput("A host has no account, so --host takes no account's settings.")
    if not (manages or args.host) and (args.name is None or args.uses != 1):
        raise InvalidInput("A person's invitation has a NAME and one use.", "For servers, add --host.")
    with Client(account=args.account) as client:
        if manages:
            _list(client.invitations() if args.list else client.withdraw_invitation(args.withdraw), args.json)
        elif args.host:
            _hand_out(client.invite_host(args.name, life=args.life, uses=args.uses), args.json)
        else:
            _hand_out(client.invite(args.name, life=args.life, **chosen), args.json)


def _hand_out(invitation: NewInvitation, as_json: bool) -> None:
    if as_json:
        display.print_json(invitation)
        return
    print(invitation.token, flush=True)
    if invitation.kind == "host":
        server = invitation.name or ("each server" if invitation.uses > 1 else "the server")
        who, command = f"On {server}", "join"
    else:
        who, command = f"As {invitation.name}", "login"
    uses = "once" if invitation.uses == 1 else f"{invitation.uses} times"
    until = display.local_time(invitation.expires_at)
    display.note(f"{who}, run this. It works {uses}, until {until}, for whoever has it:")
    display.note(f"  tycoon {command} {invitation.token}")
    if invitation.replaces_key:
        display.note(
            f"{invitation.name} keeps the account and its money. Any present key works until that login, "
            "and then stops on every machine. "
            f"If it was stolen, run `tycoon revoke {invitation.name}` and invite again."
        )
    if invitation.local_only:
        display.note("It works only on this machine. For others, run `tycoon up --listen` and invite again.")


def _list(invitations: list[InvitationInfo], as_json: bool) -> None:
    if as_json:
        display.print_json(invitations)
    else:
        display.print_table(["ID", "KIND", "NAME", "STATE", "USED", "EXPIRES", "BY"], map(_row, invitations))


def _row(info: InvitationInfo) -> list[str]:
    used, expires = f"{len(info.used_by)}/{info.uses}", display.local_time(info.expires_at)
    return [info.id, info.kind, info.name or "-", info.state, used, expires, info.invited_by]


def revoke_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="an account; with --host, a host")
    parser.add_argument("--host", action="store_true", help="revoke a host instead of a person")
    display.add_json(parser)


def _tell_of_host(done: Revocation, client: Client) -> None:
    returned = format_credits(done.returned)
    print(f"The host {done.name} is revoked. {returned} credits held there went back to their accounts.")
    for each in client.invitations():
        if each.kind == "host" and each.state == "open" and done.name in each.used_by:
            display.note(f"Its invitation has uses left. Close it with `tycoon invite --withdraw {each.id}`.")


def revoke(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        done = (client.revoke_host if args.host else client.revoke)(args.name)
        if args.json:
            display.print_json(done)
            return
        if args.host:
            _tell_of_host(done, client)
        else:
            print(f"The key of {done.name} is revoked. The account keeps its money, and its jobs run on.")
            display.note(f"`tycoon invite {done.name}` lets them back in.")
    if done.withdrawn:
        display.note(f"Open invitations for or by {done.name} were withdrawn: {', '.join(done.withdrawn)}.")
