"""Checks of the home's folder: who can write to it, who can read its keys, and how full its disk is."""

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from tycoon.home import Home, Identity
from tycoon_cli.checks.findings import Finding
from tycoon_cli.cluster import settings
from tycoon_core.files import read_document
from tycoon_core.units import format_size
from tycoon_hostagent import disk

_DISK_LOW_BYTES = 1 << 30


def ownership(home: Home) -> Iterator[Finding]:
    folder = _nearest_existing(home.path)
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        yield Finding(
            "home", "fail", f"{folder} is not a folder you can write to.", "Set TYCOON_HOME to one."
        )
    elif folder != home.path:
        yield Finding("home", "ok", f"{home.path} does not exist yet, and can be made.")
    elif folder.stat().st_mode & 0o022:
        yield Finding(
            "home", "warn", f"Others can write to {folder}.", f"chmod go-w {shlex.quote(str(folder))}"
        )
    elif not os.geteuid() and (shared := next(_open_to_others(folder), None)):
        detail = f"A user other than root can change {shared}, and so choose where root's services write."
        yield Finding("home", "warn", detail, "Keep root's home in a folder such as /var/lib/tycoon.")
    else:
        yield Finding("home", "ok", f"Only its owner can write to {folder}.")


def _open_to_others(folder: Path) -> Iterator[Path]:
    real = folder.resolve()
    for each in (real, *real.parents):
        found = each.stat()
        if found.st_uid or (found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX):
            yield each


def keys(home: Home) -> Iterator[Finding]:
    identities = sorted(home.path.glob("identities/*.json"))
    for path in identities:
        read_document(path, Identity)
    others = (home.path / name for name in (settings.FILE_NAME, "redis", "redemptions"))
    private = [path for path in (*identities, *others) if path.exists()]
    if exposed := [str(path) for path in private if path.stat().st_mode & 0o077]:
        detail = f"Keys or books are open to other users: {', '.join(exposed)}."
        yield Finding("keys", "fail", detail, f"chmod go= {shlex.join(exposed)}")
    elif private:
        yield Finding("keys", "ok", "Only their owner can read the keys.")


def room(home: Home) -> Iterator[Finding]:
    logs = home.path / "agent/logs"
    folders = _nearest_existing(home.path), _nearest_existing(logs)
    free = min(shutil.disk_usage(folder).free for folder in folders)
    detail = f"{format_size(free)} free for the books and jobs' output."
    hint = f"Free some space. Ended jobs' output in {logs} can be deleted."
    if not all(map(disk.has_room, folders)):
        yield Finding("disk", "fail", f"{detail} That is too little space or too few inodes for jobs.", hint)
    elif free < _DISK_LOW_BYTES:
        yield Finding("disk", "warn", detail, hint)
    else:
        yield Finding("disk", "ok", detail)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
