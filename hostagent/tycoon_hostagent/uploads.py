"""Uploaded folders at this host: one fetch for all of a job's tasks, and a note of each for its removal.

The agent only ever holds the archive. The folder is made, and removed, by the job's own Unix user.
"""

import asyncio
import contextlib
import os
import pwd
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakValueDictionary

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_core import routes
from tycoon_core.errors import InvalidInput, NotFound
from tycoon_core.files import make_private_folder
from tycoon_core.messages.inputs import UPLOAD_FOLDER, UploadQuery
from tycoon_core.messages.terms import Terms
from tycoon_core.tokens import BROKER

NOTES = "uploads"
_NAME = "[0-9]+-[0-9a-f]+"
_NOTE = re.compile(rf"{NOTES}/({_NAME})\.v1")
"""Format 1 is the name of the Unix user. The file is written again whenever a task starts."""
_OUTAGE_S = 600
_REMOVAL_S = 600
_REMOVE = 'test -O "$0" && ! test -L "$0" || exit 0; chmod -R u+rwX "$0"; rm -rf --one-file-system "$0"'


def note_path(terms: Terms) -> str:
    """Relative to the agent's folder, as is the archive's."""
    if not (name := re.fullmatch(UPLOAD_FOLDER.format(f"({_NAME})"), str(terms.cwd))):
        raise InvalidInput(f"{terms.cwd!r} is not a folder for uploads.")
    return f"{NOTES}/{name[1]}.v1"


def archive_path(terms: Terms) -> str:
    return f"{note_path(terms)}.tgz"


class Uploads:
    def __init__(self, folder: Path, session: Session, transport: AsyncTransport) -> None:
        self._folder, self._session, self._transport = folder, session, transport
        self._fetching = WeakValueDictionary[int, asyncio.Lock]()

    async def fetch(self, terms: Terms, unix_user: str) -> None:
        """Unless the archive or its folder is here already."""
        archive = self._folder / archive_path(terms)
        async with self._fetching.setdefault(terms.id, asyncio.Lock()):
            make_private_folder(archive.parent)
            (self._folder / note_path(terms)).write_text(unix_user)
            if archive.exists() or os.path.isdir(str(terms.cwd)):
                return
            draft = archive.with_suffix(".part")
            try:
                with open(draft, "wb") as file:
                    while file.tell() < terms.upload_bytes:
                        await asyncio.to_thread(file.write, await self._piece(terms.id, file.tell()))
                draft.rename(archive)
            finally:
                draft.unlink(missing_ok=True)

    async def _piece(self, job_id: int, offset: int) -> bytes:
        call = self._session.call(BROKER, routes.UPLOAD, UploadQuery(offset), patience_s=_OUTAGE_S, id=job_id)
        if not (piece := (await self._transport.run(call)).archive):
            raise NotFound("The broker has only a part of it.")
        return piece

    def drop_archive(self, terms: Terms) -> None:
        with contextlib.suppress(OSError, InvalidInput):
            (self._folder / archive_path(terms)).unlink()


def find_all(folder: Path) -> Iterator[str]:
    """As `note_path` gives them."""
    with contextlib.suppress(FileNotFoundError):
        yield from filter(_NOTE.fullmatch, (f"{NOTES}/{name}" for name in os.listdir(folder / NOTES)))


def remove(folder: Path, note: str) -> None:
    """The job's folder with all that it wrote there, and then the note."""
    if not (name := _NOTE.fullmatch(note)):
        return
    command = ["/bin/sh", "-c", _REMOVE, os.path.dirname(UPLOAD_FOLDER.format(name[1]))]
    # Without the user, nobody may remove it in their name. What takes too long goes on at the next census.
    with contextlib.suppress(subprocess.TimeoutExpired):
        with contextlib.suppress(KeyError, FileNotFoundError, PermissionError):
            user, is_root = pwd.getpwnam((folder / note).read_text()), os.geteuid() == 0
            subprocess.run(
                command,
                cwd="/",
                env={"PATH": os.defpath},
                capture_output=True,
                timeout=_REMOVAL_S,
                user=user.pw_uid if is_root else None,
                group=user.pw_gid if is_root else None,
                extra_groups=[] if is_root else None,
                check=False,
            )
        for suffix in (".tgz", ".part", ""):
            (folder / f"{note}{suffix}").unlink(missing_ok=True)
