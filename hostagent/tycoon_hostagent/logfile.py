"""A job's output on disk: one append-only file for each attempt, in frames that name their stream.

Format 1: a frame is one byte (1 for stdout, 2 for stderr), a four-byte big-endian length, and the bytes.

A log that has reached half its cap goes on in a folder beside that file, in segments that are named after
their offsets in the whole. The oldest of them are dropped, so both ends are kept and no offset ever changes.
"""

import contextlib
import os
import re
import shutil
import struct
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tycoon_core.units import format_size

FRAME_BYTES = 65536
STDOUT, STDERR = 1, 2
GAP = 0
"""In a page, the stream of the notice that stands for dropped output."""
_HEADER = struct.Struct(">BI")
_PAGE_BYTES = 1 << 20
_SEGMENTS_IN_CAP = 8
_END_BYTES = 2 * (FRAME_BYTES + _HEADER.size)
_LIKE_A_HEADER = re.compile(rb"(?=[\x01\x02]\x00[\x00\x01]..)", re.DOTALL)
_LEAST_CAP_BYTES = 1 << 20
"""Any frame must fit into a segment."""
_NAME = re.compile(r"([0-9_]+\.[0-9]+\.v1)(\.tail)?")
Page = tuple[list[tuple[int, bytes]], int, bool]


def log_path(job: int, task: int | None, attempt: int) -> str:
    """Relative to the agent's folder, where the keeper runs."""
    return f"logs/{job}.{attempt}.v1" if task is None else f"logs/{job}_{task}.{attempt}.v1"


def find_all(folder: Path) -> Iterator[str]:
    """As `log_path` gives them; one with segments comes twice."""
    with os.scandir(folder / "logs") as entries:
        yield from (f"logs/{name[1]}" for entry in entries if (name := _NAME.fullmatch(entry.name)))


def _file(path: str, start: int) -> str:
    return f"{path}.tail/{start}" if start else path


def _starts(path: str) -> list[int]:
    try:
        return [0, *sorted(int(name) for name in os.listdir(f"{path}.tail") if name.isdecimal())]
    except FileNotFoundError:
        return [0]


def size(path: str) -> int:
    """The offset of its end, which counts what was dropped."""
    start = _starts(path)[-1]
    try:
        return start + os.stat(_file(path, start)).st_size
    except FileNotFoundError:
        return start


def remove(path: str) -> None:
    if os.access(f"{path}.tail", os.F_OK):
        shutil.rmtree(f"{path}.tail")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


class Writer:
    """For a new log. A `cap_bytes` of 0 means no cap."""

    def __init__(self, path: str, cap_bytes: int) -> None:
        self.path = path
        self._cap_bytes = cap_bytes and max(cap_bytes, _LEAST_CAP_BYTES)
        self._starts: deque[int] = deque()
        self.size = self.dropped_bytes = 0

    def start_afresh(self) -> None:
        """A broker restored from an old copy hands out ids again; their output is not this job's."""
        with contextlib.suppress(OSError):
            remove(self.path)

    def append(self, stream: int, data: bytes) -> None:
        """Add a whole frame, or raise OSError and add nothing."""
        end, starts, cap_bytes = self.size + _HEADER.size + len(data), self._starts, self._cap_bytes
        if cap_bytes and end > (starts[-1] + cap_bytes // _SEGMENTS_IN_CAP if starts else cap_bytes // 2):
            starts.append(self.size)
        if starts:
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{self.path}.tail", 0o700)
            while end - self.dropped_bytes > cap_bytes:
                Path(_file(self.path, starts[0])).unlink(missing_ok=True)
                self.dropped_bytes += starts[1] - starts[0]
                starts.popleft()
        append(_file(self.path, starts[-1] if starts else 0), stream, data)
        self.size = end


def append(path: str, stream: int, data: bytes) -> None:
    """Add a whole frame, or raise OSError and leave the file as it was."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        frame = _HEADER.pack(stream, len(data)) + data
        written = os.write(descriptor, frame)
        if written < len(frame):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
            raise OSError("the disk is full")
    finally:
        os.close(descriptor)


def read_page(path: str, offset: int) -> Page:
    """Whole frames from `offset` on, joined by stream; the next offset; and whether more is already there.

    A negative offset stands for one near the end.
    """
    offset = _near_end(path) if offset < 0 else offset
    starts = _starts(path)  # Before reading, since a file is complete once another follows it.
    start = max(each for each in starts if each <= offset)
    following = min((each for each in starts if each > offset), default=None)
    runs, end, more = _read_frames(_file(path, start), offset - start)
    if runs or following is None:
        return runs, start + end, more or following is not None
    notice = (
        f"\n[tycoon: {format_size(following - offset)} of this log was dropped here, to keep it under "
        "the host's --max-log.]\n"
    )
    return [(GAP, notice.encode())], following, True


def _near_end(path: str) -> int:
    """Frames have no marks, so this is the first place in the last bytes from which they lead to the end."""
    start = _starts(path)[-1]
    with contextlib.suppress(FileNotFoundError), open(_file(path, start), "rb", buffering=0) as file:
        for _ in range(3):  # A frame may be half written.
            if (skipped := os.fstat(file.fileno()).st_size - _END_BYTES) <= 0:
                break
            data, frames = os.pread(file.fileno(), _END_BYTES, skipped), {_END_BYTES}
            for at in reversed([found.start() for found in _LIKE_A_HEADER.finditer(data)]):
                length = _HEADER.unpack_from(data, at)[1]
                if length <= FRAME_BYTES and at + _HEADER.size + length in frames:
                    frames.add(at)
            if len(frames) > 1:
                return start + skipped + min(frames)
    return start


def _read_frames(path: str, offset: int) -> Page:
    try:
        with open(path, "rb", buffering=0) as file:
            page = os.pread(file.fileno(), _PAGE_BYTES, offset)
    except FileNotFoundError:
        page = b""
    runs: list[tuple[int, list[bytes]]] = []
    at = 0
    while at + _HEADER.size <= len(page):
        stream, length = _HEADER.unpack_from(page, at)
        if stream not in (STDOUT, STDERR) or length > FRAME_BYTES:
            raise ValueError(f"no frame starts at {offset + at}")
        end = at + _HEADER.size + length
        if end > len(page):
            break
        if not runs or runs[-1][0] != stream:
            runs.append((stream, []))
        runs[-1][1].append(page[at + _HEADER.size : end])
        at = end
    return [(stream, b"".join(frames)) for stream, frames in runs], offset + at, len(page) == _PAGE_BYTES
