"""A job's output on disk: one append-only file for each attempt, in frames that name their stream.

Format 1: a frame is one byte (1 for stdout, 2 for stderr), a four-byte big-endian length, and the bytes.
"""

import os
import struct

FRAME_BYTES = 65536
STDOUT, STDERR = 1, 2
_HEADER = struct.Struct(">BI")
_PAGE_BYTES = 1 << 20


def log_path(job: int, task: int | None, attempt: int) -> str:
    """Relative to the agent's folder, where the keeper runs."""
    return f"logs/{job}.{attempt}.v1" if task is None else f"logs/{job}_{task}.{attempt}.v1"


def size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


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


def read_page(path: str, offset: int) -> tuple[list[tuple[int, bytes]], int, bool]:
    """Whole frames from `offset` on, joined by stream; the next offset; and whether more is already there."""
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
