"""systemd: has a reboot or a crash bring this home's services back."""

import argparse
import os
from pathlib import Path

from tycoon.home import Home
from tycoon_cli import display
from tycoon_cli.cluster import lifecycle, processes, settings
from tycoon_cli.cluster.settings import SERVICES, Settings
from tycoon_cli.cluster.systemd import Units, installed
from tycoon_cli.cluster.wishes import Wishes
from tycoon_core.errors import Conflict


def systemd_options(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group().add_argument
    action("--install", action="store_true", help="install and enable them, and hand the services over")
    action("--uninstall", action="store_true", help="stop the services, keeping jobs, and remove the units")
    action("--dir", type=Path, metavar="FOLDER", help="write them there (default: print them)")
    parser.add_argument("--user", action="store_true", help="for your own systemd, which needs no root")


def systemd(args: argparse.Namespace) -> None:
    home = Home()
    local, units = settings.require(home), Units(home, args.user)
    if args.install:
        _install(units, local)
    elif args.uninstall:
        _uninstall(home)
    elif args.dir:
        print(*_write(units, local, args.dir), sep="\n")
    else:
        print(*(f"# {name}\n{text}" for name, text in units.texts(local).items()), sep="\n", end="")
        display.note(
            "Nothing was changed. --install installs these units, and --dir writes them to a folder."
        )


def _write(units: Units, local: Settings, folder: Path) -> list[Path]:
    texts = {folder / name: text for name, text in units.texts(local).items()}
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
        path.chmod(0o644)
    return list(texts)


def _install(units: Units, local: Settings) -> None:
    home = units.home
    earlier = installed(home)
    if earlier and earlier.for_user != units.for_user:
        raise Conflict(f"This home has units in {earlier.folder}.", "Run `tycoon systemd --uninstall` first.")
    if os.geteuid() != home.path.stat().st_uid:
        raise Conflict(
            f"{home.path} belongs to another user, and its services must run as its owner.",
            "As that user, run `tycoon systemd --install --user`.",
        )
    if os.geteuid() and not units.for_user:
        raise Conflict("Only root can install system units.", "Add --user.")
    units.control("show-environment")  # Fails if no systemd is running, before anything has changed.
    with processes.exclusively(home):
        _write(units, local, units.folder)
        units.control("daemon-reload")
        units.control("enable", units.target)
        lifecycle.stop(home, local.services)
    lifecycle.up(home, Wishes())
    units.control("start", units.target)
    print(f"systemd now runs Tycoon as {units.target}. `tycoon up`, `down` and `status` work as before.")
    if units.for_user:
        display.note("To have it start at boot and outlast your logout, run `loginctl enable-linger`.")


def _uninstall(home: Home) -> None:
    if (units := installed(home)) is None:
        print(f"No units are installed for {home.path}.")
        return
    lifecycle.down(home)
    units.control("disable", "--now", units.target)
    for name in (*map(units.name, SERVICES), units.target):
        (units.folder / name).unlink(missing_ok=True)
    units.control("daemon-reload")
    print("The units are removed and the services stopped. Jobs run on, for the next `tycoon up` to adopt.")
