"""join and login: entering a cluster with an invitation."""

import argparse
import sys

import msgspec

from tycoon.home import Addresses, Home, Identity
from tycoon_cli import handover, redemption
from tycoon_cli.cluster import lifecycle, network, options, processes, readiness, settings
from tycoon_cli.cluster.settings import Membership, Settings
from tycoon_cli.cluster.wishes import Wishes
from tycoon_cli.commands import cluster
from tycoon_core.errors import Conflict, TycoonError, Unavailable
from tycoon_core.messages.invitations import Kind, check_host_name
from tycoon_core.tickets import Ticket
from tycoon_core.tls import Credentials

_MAX_TOKEN_BYTES = 1 << 16


def _add_token(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "token", nargs="+", metavar="TOKEN", help="from `tycoon invite`; - reads it from stdin"
    )


def _ticket(args: argparse.Namespace, kind: Kind, home: Home) -> Ticket:
    text = " ".join(args.token)
    if text == "-":
        read = sys.stdin.buffer.readline if sys.stdin.isatty() else sys.stdin.buffer.read
        text = read(_MAX_TOKEN_BYTES).decode(errors="replace")
    return redemption.read_ticket(text, kind, home)


login_options = _add_token


def login(args: argparse.Namespace) -> None:
    home = Home()
    ticket = _ticket(args, "person", home)
    ca = redemption.fetch_ca(ticket)
    with processes.exclusively(home):
        welcome, keys = redemption.redeem(home, ticket, ca)
        addresses = Addresses(ticket.cluster, welcome.name, welcome.urls | redemption.urls(ticket), ca)
        handover.adopt(home, Identity(welcome.name, keys.secret_key), addresses)
    print(f"You are {welcome.name} at {ticket.broker_url}. Your key is in {home.path}.")
    print("Try: tycoon run --cwd / -- hostname")


def join_options(parser: argparse.ArgumentParser) -> None:
    _add_token(parser)
    add = parser.add_argument
    add("--name", type=check_host_name, help="this host's, in the cluster (default: the machine's)")
    add("--port", type=int, metavar="P", help="the agent's (default: 7422, or else any that is free)")
    options.add_host_options(parser, "default: the one by which it reaches the head")


def join(args: argparse.Namespace) -> None:
    home, wishes = Home(), options.host_wishes(args)
    ticket = _ticket(args, "host", home)
    wishes.check()
    ca = redemption.fetch_ca(ticket)
    with processes.exclusively(home):
        local = _enrol(home, ticket, ca, args.name, wishes)
        lifecycle.stop(home, ["agent"])  # One that runs from an earlier join has the earlier key.
        settings.publish(home, local)
    try:
        local = lifecycle.up(home, Wishes(port=wishes.port or 0))
        with readiness.inquiry(home, local) as inquiry:
            host = inquiry.own_host()
    except TycoonError as error:
        hint = f"{local.host} is enrolled, so once that is put right `tycoon up` is enough."
        raise Unavailable(error.detail, f"{error.hint} {hint}".strip(), code=error.code) from None
    print(f"{local.host} has joined the cluster at {ticket.broker_url}.")
    if host:
        print(f"{cluster.describe(host)} The head and its users reach it at {host.url}.")


def _enrol(home: Home, ticket: Ticket, ca: str | None, name: str | None, wishes: Wishes) -> Settings:
    """A host that joins again keeps its name and its options, and gets new keys and addresses."""
    known = settings.load(home)
    if known and not known.joined:
        raise Conflict(
            f"{home.path} is the home of this cluster's head, which is a host already.",
            "Run this on the other server, or with another TYCOON_HOME.",
        )
    name = name or ticket.name or (known.host if known else settings.default_host_name())
    if known and name != known.host:
        raise Conflict(
            f"{home.path} is the home of the host {known.host}, so it cannot be {name}.",
            "Set TYCOON_HOME to another folder.",
        )
    # Until the bank has answered these stand in for it, so that a bad option uses no invitation up.
    joined = Membership(redemption.urls(ticket), b"", ca, Credentials("", "") if ca else None)
    local = msgspec.structs.replace(known or Settings(ticket.cluster, name, "", b"", {}), joined=joined)
    if ca is None:
        wishes = wishes._replace(listen=wishes.listen or "")
    elif not wishes.listen and not local.listen:
        near_end = None if wishes.advertise else network.address_towards(ticket.bank_url)
        wishes = wishes._replace(listen=near_end or network.EVERYWHERE)
    local = wishes.applied_to(local)
    if not local.ports or wishes.port:
        local.ports = {"agent": lifecycle.usual_port("agent") if wishes.port is None else wishes.port}
    welcome, keys = redemption.redeem(home, ticket, ca, name, known.key("agent") if known else None)
    local.host, local.secret_keys, joined.bank_key = (
        welcome.name,
        {"agent": keys.secret_key},
        welcome.bank_key,
    )
    if welcome.certificate and keys.tls_key:
        joined.credentials = Credentials(welcome.certificate, keys.tls_key)
    return local
