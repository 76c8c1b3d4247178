"""Makes a job's working folder of its upload. It runs as the job's user, and trusts nothing in the archive.

An entry is only ever made anew, and only directly in a folder that was made here. So neither a name nor a
link leads out. The working folder appears whole or not at all, and all of a job's tasks at a host share it.
"""

import errno
import fcntl
import os
import shutil
import tarfile
import zlib
from typing import BinaryIO

from tycoon_core.messages.inputs import MAX_FOLDER_BYTES, MAX_FOLDER_FILES
from tycoon_hostagent import disk


def provide(archive: BinaryIO | None, folder: str) -> None:
    """Raises ValueError for an archive that no client would send."""
    private, draft = os.path.dirname(folder), f"{folder}.part"
    os.makedirs(private, 0o700, exist_ok=True)
    lock = os.open(private, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(lock).st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "It belongs to another user")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.isdir(folder):
            return
        if archive is None:
            raise FileNotFoundError(errno.ENOENT, "It has just been removed")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            unpack(archive, draft)
            os.rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    finally:
        os.close(lock)


def unpack(archive: BinaryIO, target: str) -> None:
    os.mkdir(target, 0o700)
    folders, size_bytes = {""}, 0
    try:
        with tarfile.open(fileobj=archive, mode="r:gz") as tar:
            for count, entry in enumerate(tar):
                if (name := entry.name.removeprefix("./")) == ".":
                    continue
                parent, _, last = name.rpartition("/")
                if name.startswith("/") or parent not in folders or last in ("", ".", ".."):
                    raise ValueError(f"{entry.name[:200]!r} is not directly in a folder that came before it")
                size_bytes += abs(entry.size)
                if count > MAX_FOLDER_FILES or size_bytes > MAX_FOLDER_BYTES:
                    raise ValueError("it is over the limits on files or their size")
                if not disk.has_room(target):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                _make(tar, entry, f"{target}/{name}")
                if entry.isdir():
                    folders.add(name)
    except (tarfile.TarError, zlib.error, EOFError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _make(tar: tarfile.TarFile, entry: tarfile.TarInfo, path: str) -> None:
    if entry.isdir():
        os.mkdir(path)
        os.chmod(path, entry.mode & 0o777 | 0o700)
    elif entry.issym():
        os.symlink(entry.linkname, path)
    elif entry.isreg() and (content := tar.extractfile(entry)):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file)
        os.chmod(path, entry.mode & 0o777)
        os.utime(path, (entry.mtime, entry.mtime))  # Or make would build everything again.
    else:
        raise ValueError(f"{entry.name[:200]!r} is no folder, plain file or symbolic link")
