"""The file to which a job may write how far it has got, one for each slot.

Anyone who knows a file's name can write to it, and only its job is told the name. Nobody but the agent can
list the folder or put anything else in a file's place, so the agent never follows a user's link.
"""

import contextlib
import fcntl
import hmac
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable

from tycoon_core.messages.status import Status
from tycoon_core.progress import parse_progress

_TAIL_BYTES = 256
_MOST_BYTES = 1 << 20


class ProgressFiles:
    def __init__(self, earlier_folder: str, secret: bytes) -> None:
        self._secret = secret
        self._first: dict[str, tuple[float, float]] = {}
        self.folder = earlier_folder
        self._folder: int | None = None
        with contextlib.suppress(OSError):  # With /tmp full, the next file tries again.
            self._open_folder()

    def _open_folder(self) -> int:
        """Held open, so that a folder which someone makes after a cleaner has removed ours is never used."""
        if self._folder is None:
            if not self._owns_folder():
                self.folder = tempfile.mkdtemp(prefix="tycoon-progress-", dir="/tmp")
                os.chmod(self.folder, 0o711)
            self._folder = os.open(self.folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # systemd-tmpfiles passes over a folder that is locked.
                fcntl.flock(self._folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return self._folder

    def _owns_folder(self) -> bool:
        try:
            found = os.lstat(self.folder)
        except OSError:
            return False
        return found.st_uid == os.geteuid() and found.st_mode == stat.S_IFDIR | 0o711

    def _name(self, slot: str) -> str:
        return hmac.digest(self._secret, slot.encode(), "sha256")[:12].hex()

    def create(self, slot: str) -> str:
        """The path to give the job. If there can be no file, its reports go nowhere and do not fail."""
        name = self._name(slot)
        try:
            descriptor = os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=self._open_folder())
        except OSError:
            return os.devnull
        os.fchmod(descriptor, 0o622)
        os.close(descriptor)
        return f"{self.folder}/{name}"

    def update(self, slot: str, status: Status, *, from_scratch: bool) -> None:
        """Take a new report into `status`. A later attempt may resume from a checkpoint, not from 0."""
        progress = self._read(slot)
        if progress is None or progress == status.progress:
            return
        status.progress = progress
        first_s, first = self._first.setdefault(slot, (status.work_s, progress))
        if progress <= first:
            first_s, first = 0, 0 if from_scratch else progress
        if progress > first:
            pace_s = (status.work_s - first_s) / (progress - first)
            status.estimate_s = status.work_s + (1 - progress) * pace_s

    def _read(self, slot: str) -> float | None:
        try:
            descriptor = os.open(self._name(slot), os.O_RDWR, dir_fd=self._open_folder())
        except OSError:
            return None
        try:
            file = os.fstat(descriptor)
            tail = os.pread(descriptor, _TAIL_BYTES, max(0, file.st_size - _TAIL_BYTES))
            if (
                file.st_blocks * 512 > _MOST_BYTES
            ):  # It is the agent's file, so no quota of the job's applies.
                os.ftruncate(descriptor, 0)
        finally:
            os.close(descriptor)
        return parse_progress(tail.decode(errors="replace"))

    def remove(self, slot: str) -> None:
        self._first.pop(slot, None)
        with contextlib.suppress(OSError):
            os.unlink(self._name(slot), dir_fd=self._open_folder())

    def keep_only(self, slots: Iterable[str]) -> None:
        """A killed agent leaves the files of its spare slots."""
        with contextlib.suppress(OSError):
            folder = self._open_folder()
            for name in set(os.listdir(folder)) - set(map(self._name, slots)):
                os.unlink(name, dir_fd=folder)

    def remove_all(self) -> None:
        if self._owns_folder():
            shutil.rmtree(self.folder, ignore_errors=True)
