"""Packs a folder for upload, leaving out what git would. The same files always give the same bytes."""

import gzip
import heapq
import io
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tycoon.ignoring import Rule, is_ignored, parse
from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.messages.inputs import MAX_ARCHIVE_BYTES, MAX_FOLDER_BYTES, MAX_FOLDER_FILES
from tycoon_core.units import format_size

_IGNORE_FILES = (".gitignore", ".tycoonignore")
_NAMED = 5
_LEAVE_OUT = "List what the job does not need in .gitignore or .tycoonignore."
_Entry = tuple[str, os.stat_result]


def pack(folder: str) -> bytes:
    root = Path(folder).resolve()
    if Path(os.path.expanduser("~")).resolve().is_relative_to(root):
        raise InvalidInput(
            f"{str(root)!r} holds your whole home, keys and all.", "Upload a project's folder."
        )
    try:
        entries = _within_limits(_walk(root))
        return _archive(root, entries)
    except OSError as error:
        path = os.fsdecode(error.filename or root)
        raise InvalidInput(f"Cannot upload {path!r}: {error.strerror or error}.", _LEAVE_OUT) from None


def _read_rules(folder: Path, *files: str) -> list[Rule]:
    texts = (os.fsdecode(path.read_bytes()) for name in files if (path := folder / name).is_file())
    return [rule for text in texts for rule in parse(text, len(folder.parts))]


def _outer_rules(root: Path) -> list[Rule]:
    """Those of the repository that the folder lies in."""
    top = next((each for each in (root, *root.parents) if os.path.lexists(each / ".git")), root)
    rules = _read_rules(top, ".git/info/exclude")
    for folder in reversed([each for each in root.parents if each.is_relative_to(top)]):
        rules += _read_rules(folder, *_IGNORE_FILES)
    # Whoever uploads a folder that its repository ignores does not mean to send nothing.
    return [] if is_ignored(rules, root.parts, is_folder=True) else rules


def _walk(root: Path) -> Iterator[_Entry]:
    """Folders come before what is in them. Sockets, pipes and devices mean nothing on another machine."""
    line = [(root, _outer_rules(root))]
    for folder, outer in line:
        rules = outer + _read_rules(folder, *_IGNORE_FILES)
        for name in sorted(set(os.listdir(folder)) - {".git"}):
            status = os.lstat(path := folder / name)
            kind = stat.S_IFMT(status.st_mode)
            if is_ignored(rules, path.parts, kind == stat.S_IFDIR):
                continue
            if kind == stat.S_IFDIR:
                line.append((path, rules))
            if kind in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                yield str(path.relative_to(root)), status


def _within_limits(found: Iterator[_Entry]) -> list[_Entry]:
    entries: list[_Entry] = []
    for entry in found:
        entries.append(entry)
        if len(entries) > MAX_FOLDER_FILES:
            counts = Counter(name.partition("/")[0] for name, _ in entries).most_common(_NAMED)
            fullest = ", ".join(f"{name!r} ({count:,} so far)" for name, count in counts)
            raise TooLarge(
                f"An upload has at most {MAX_FOLDER_FILES:,} files. Most are in {fullest}.", _LEAVE_OUT
            )
    if (size_bytes := sum(map(_size, entries))) > MAX_FOLDER_BYTES:
        raise _too_large(f"{format_size(MAX_FOLDER_BYTES)}, and this has {format_size(size_bytes)}", entries)
    return entries


def _size(entry: _Entry) -> int:
    return entry[1].st_size * stat.S_ISREG(entry[1].st_mode)


def _too_large(limit: str, entries: list[_Entry]) -> TooLarge:
    largest = ", ".join(
        f"{entry[0]!r} ({format_size(_size(entry))})" for entry in heapq.nlargest(_NAMED, entries, key=_size)
    )
    return TooLarge(f"An upload has at most {limit}. The largest files are {largest}.", _LEAVE_OUT)


def _archive(root: Path, entries: list[_Entry]) -> bytes:
    class Bounded(io.BytesIO):
        def write(self, data: Any, /) -> int:
            if self.tell() + memoryview(data).nbytes > MAX_ARCHIVE_BYTES:
                raise _too_large(f"{format_size(MAX_ARCHIVE_BYTES)} once it is compressed", entries)
            return super().write(data)

    with (
        gzip.GzipFile(fileobj=(packed := Bounded()), mode="wb", compresslevel=1, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name, status in entries:
            entry = tarfile.TarInfo(name)
            entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), status.st_mtime
            if stat.S_ISREG(status.st_mode):
                with open(root / name, "rb") as file:
                    entry.size = os.fstat(file.fileno()).st_size
                    tar.addfile(entry, file)
                continue
            entry.type = tarfile.DIRTYPE if stat.S_ISDIR(status.st_mode) else tarfile.SYMTYPE
            entry.linkname = _link_target(root, root / name) if entry.issym() else ""
            tar.addfile(entry)
    return packed.getvalue()


def _link_target(root: Path, link: Path) -> str:
    """One that names a place in the folder by its full path must lead to that place in the copy."""
    target = os.readlink(link)
    return os.path.relpath(target, link.parent) if Path(target).is_relative_to(root) else target
