"""Reads /proc. Any process can vanish between two reads, so every reader has an answer for that."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_TICK_NS = 1_000_000_000 // os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    state: bytes
    parent: int
    session: int
    started: int
    """With the pid, this identifies a process even if pids are reused."""
    cpu_ns: int
    """Including the children that it has waited for."""


def read(path: str) -> bytes:
    """A whole file of /proc or a cgroup, or nothing if it is gone."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = b""
            while chunk := os.read(descriptor, 65536):
                data += chunk
            return data
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def read_ids(path: str) -> list[int]:
    return [int(word) for word in read(path).split()]


def process(pid: int) -> Process | None:
    """Given a thread's id, `state` is that thread's own."""
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return Process(
        pid,
        fields[0],
        int(fields[1]),
        int(fields[3]),
        int(fields[19]),
        sum(map(int, fields[11:15])) * _TICK_NS,
    )


def real_uid(pid: int) -> int | None:
    uids = read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(maxsplit=1)
    return int(uids[0]) if uids else None


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return []


def children(pid: int) -> list[int]:
    return [child for thread in threads(pid) for child in read_ids(f"/proc/{pid}/task/{thread}/children")]


def descend(roots: Iterable[int]) -> Iterator[int]:
    """The roots and all below them, each once, and parents before their children."""
    line = list(dict.fromkeys(roots))
    seen = set(line)
    for pid in line:
        yield pid
        new = [child for child in children(pid) if child not in seen]
        seen.update(new)
        line += new


def signal_all(pids: Iterable[int], signal: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal)
