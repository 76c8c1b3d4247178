"""backup, restore and standby: a head's keys and books, saved and taken up elsewhere."""

import argparse
import time
from pathlib import Path

import msgspec

from tycoon import Client
from tycoon.home import Addresses, Home
from tycoon_cli import display, status_line
from tycoon_cli.cluster import backups, lifecycle, network, options, processes, redis_server, settings
from tycoon_cli.cluster.backups import Contents
from tycoon_cli.cluster.settings import Settings
from tycoon_cli.cluster.wishes import Wishes
from tycoon_cli.commands import cluster
from tycoon_core.errors import Conflict, InvalidInput, TycoonError, Unavailable
from tycoon_core.units import format_duration, format_size

_ANOTHER_HOME = "Set TYCOON_HOME to another folder."


def backup_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="replaces an earlier backup, and no other file"
    )


def backup(args: argparse.Namespace) -> None:
    home, path = Home(), args.file.absolute()
    if (local := settings.require(home)).joined:
        raise Conflict(
            f"{local.host} is a joined host, and keeps no books.", "Run this on the cluster's head."
        )
    _check_replaceable(path, local)
    status_line.say("Reading the books and the jobs")
    with processes.exclusively(home), redis_server.reached(home, local) as url:
        version, keys = redis_server.ask(url, lambda server: backups.snapshot(server, local.cluster))
    default = home.addresses().default_account
    contents = Contents(time.time(), version, str(home.path), local, backups.identities(home), default)
    status_line.say("Writing the backup")
    backups.write(path, contents, keys)
    print(f"Saved the books, the jobs and the keys in {args.file} ({format_size(path.stat().st_size)}).")
    display.note("Whoever can read it can run the cluster. Jobs' output is not in it.")


def _check_replaceable(path: Path, local: Settings) -> None:
    if not path.parent.is_dir():
        raise InvalidInput(f"There is no folder {path.parent}.")
    if not path.exists():
        return
    try:
        is_earlier_backup = path.is_file() and backups.read_contents(path).settings.cluster == local.cluster
    except InvalidInput:
        is_earlier_backup = False
    if not is_earlier_backup:
        raise Conflict(f"{path} exists, and is not a backup of this cluster.", "Name another file.")


def _add_place_options(parser: argparse.ArgumentParser, redis_help: str) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="from `tycoon backup`")
    parser.add_argument("--redis", metavar="URL", help=redis_help)
    parser.add_argument("--port", type=int, metavar="P", help="the broker's, as in `tycoon up`")
    options.add_listen_options(parser, "default: as the head did")


def restore_options(parser: argparse.ArgumentParser) -> None:
    _add_place_options(parser, "put the data in this server, instead of starting one")
    parser.add_argument(
        "--force", action="store_true", help="take the place of this home's data, which is moved aside"
    )


def restore(args: argparse.Namespace) -> None:
    status_line.say("Restoring the books and the jobs")
    home, contents = Home(), backups.read_contents(args.file)
    keys = backups.read_keys(args.file, contents.settings.cluster)
    with processes.exclusively(home):
        known = _replaceable(home, contents, force=args.force)
        local = known or _moved(contents.settings, args)
        local = msgspec.structs.replace(local, redis_url=args.redis or None)
        local = Wishes(listen=args.listen, advertise=args.advertise).applied_to(local)
        if args.redis:
            redis_server.check(args.redis, is_new=True)
        with redis_server.replaced(home, local) as (url, aside):
            # An earlier restore here may have been of the same backup.
            skipped = backups.SKIPPED_JOB_IDS * max(1, len(list(home.path.glob("redis-until-*"))))
            redis_server.ask(url, lambda server: backups.fill(server, local.cluster, keys, skipped))
        _settle(home, contents, local)
    age = format_duration(max(0, time.time() - contents.made_at))
    print(f"Restored the cluster as it was {age} ago. What it did since is undone, revocations too.")
    if aside:
        display.note(f"The data that this home had is in {aside}.")
    if known:
        display.note("If it has a standby, run `tycoon up` there again.")
    status_line.say("Starting the services")
    try:
        local = lifecycle.up(home, Wishes(port=args.port))
    except TycoonError as error:
        hint = "The data is restored, so what is left is `tycoon up`, which takes --port."
        raise Unavailable(error.detail, f"{error.hint} {hint}".strip(), code=error.code) from None
    status_line.say("Replaying the journal")
    with Client(home=home.path, account=local.admin) as client:
        if problems := client.audit().problems:
            raise Conflict(f"The restored books fail their audit: {problems[0]}", "Try an earlier backup.")
    print(f"The audit passes, and Tycoon is up at {local.public_url('broker')}.")


def _replaceable(home: Home, contents: Contents, *, force: bool) -> Settings | None:
    """The home's own settings, if it has any. They are newer than the backup's, and name its agent."""
    known = settings.load(home)
    if home.addresses_path.exists() and home.addresses().cluster != contents.settings.cluster:
        raise Conflict(f"{home.path} belongs to another cluster.", _ANOTHER_HOME)
    if known and (known.joined or known.standby):
        raise Conflict(
            f"{home.path} is the home of a {'standby' if known.standby else 'host'}.", _ANOTHER_HOME
        )
    if known and processes.running(home):
        raise Conflict("The cluster is running.", "Run `tycoon down --keep-jobs` first.")
    if known and not force:
        raise Conflict(
            f"{home.path} has this cluster already, and a restore undoes all that came after the backup.",
            "If you mean that, add --force.",
        )
    return known


def _moved(saved: Settings, args: argparse.Namespace) -> Settings:
    if saved.listen and args.listen is None:
        network.check_listenable(saved.listen)
    # A standby's ports are not those that hosts and people know, and it has none for an agent.
    return msgspec.structs.replace(saved, standby=False, ports={} if saved.standby else saved.ports)


def standby_options(parser: argparse.ArgumentParser) -> None:
    _add_place_options(parser, "how this machine reaches the cluster's Redis (default: as the head does)")


def standby(args: argparse.Namespace) -> None:
    home, contents = Home(), backups.read_contents(args.file)
    saved = contents.settings
    if not (url := args.redis or saved.redis_url):
        raise Conflict(
            "This cluster's Redis is the head's own, which no other machine can reach.",
            "Move the data with `tycoon restore --redis URL`, or for a standby on the head's machine add "
            f"--redis unix://{contents.home}/{settings.REDIS_SOCKET}",
        )
    if args.listen and not saved.authority:
        raise Conflict(
            "The cluster was on loopback.", "Run `tycoon up --listen` on its head, and back up again."
        )
    redis_server.check(url)
    with processes.exclusively(home):
        if settings.load(home):
            raise Conflict(f"{home.path} has services already.", f"`tycoon up` starts those. {_ANOTHER_HOME}")
        if home.addresses_path.exists() and home.addresses().cluster != saved.cluster:
            raise Conflict(f"{home.path} belongs to another cluster.", _ANOTHER_HOME)
        local = msgspec.structs.replace(saved, standby=True, redis_url=url, ports={}, advertise="")
        listen = args.listen or (saved.listen and network.EVERYWHERE)
        _settle(home, contents, Wishes(listen=listen, advertise=args.advertise).applied_to(local))
    cluster.announce_standby(home, lifecycle.up(home, Wishes(port=args.port)))


def _settle(home: Home, contents: Contents, local: Settings) -> None:
    """A key that the home has already may be newer than the backup's, so it stays."""
    for identity in contents.identities:
        if not home.identity_path(identity.name).exists():
            home.save_identity(identity)
    if not home.addresses_path.exists():
        home.save_addresses(Addresses(local.cluster, contents.default_account, {}, local.ca))
    settings.save(home, local)
