"""What the agent and the keeper say over their Unix socket: msgpack, each message behind its length.

A keeper can be older than its agent, so these messages are a stored format: see VERSION. A field with
a default can be added within a version, if it is safe for an older keeper to ignore it.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from tycoon_core.messages.batches import Done

VERSION = 1
EDITION = BATCHES_EDITION = 2
"""From 1 a keeper knows of input, terminals, uploads and output files, and from 2 of batches."""
SOCKET_NAME = "keeper.sock"
EXPENDABLE_SCORE = b"1000"
"""An `oom_score_adj` that counts as all the memory at stake, so no size puts another process ahead."""


class Prepare(msgspec.Struct, tag=True):
    """Have a process wait in this slot, so that a job has only to be spawned.

    The process enters through `entry_files`, and once the job runs it leaves through `exit_files`.
    `thaw_files` say what to write where, to resume the slot when its agent is lost.
    """

    slot: str
    entry_files: list[str]
    exit_files: list[str]
    cpus: list[int]
    thaw_files: dict[str, str] = {}


class OutputFile(msgspec.Struct):
    """A file that the job's user opens for these of the job's descriptors."""

    path: bytes
    descriptors: list[int]
    is_emptied: bool


class Step(msgspec.Struct, array_like=True):
    """What a task of a batch has of its own. Without `argv` it has the program's. `env` is added to that."""

    argv: list[bytes] | None
    env: dict[bytes, bytes]
    output_files: list[OutputFile]


class Program(msgspec.Struct):
    """`expendable`: when memory runs out, the kernel is to kill this job before any that is not.

    `most_for_user` lowers the job's RLIMIT_NPROC, unless it is 0. The file `archive` becomes `cwd`.
    With `followers`, `own_env` is for the first task alone, `census_file` counts the slot's processes, and a
    task that changes one of the `witness_files` is the last.
    """

    account: str
    unix_user: str
    argv: list[bytes]
    script: bytes | None
    env: dict[bytes, bytes]
    cwd: bytes | None
    umask: int
    expendable: bool = False
    most_for_user: int = 0
    output_files: list[OutputFile] = []
    helpers: dict[bytes, bytes] = {}
    stdin: bytes | None = None
    archive: str = ""
    own_env: dict[bytes, bytes] = {}
    followers: list[Step] = []
    census_file: str = ""
    witness_files: list[str] = []


class Launch(msgspec.Struct, tag=True):
    """`program` is an encoded Program, which the keeper passes on unread."""

    job: int
    place: Prepare
    log_path: str
    has_script: bool
    program: bytes
    pausable: bool = False
    """The agent may pause the job, if need be with SIGSTOP."""
    max_log_bytes: int = 0
    is_fed: bool = False
    """Its input is a pipe, or with `window` a terminal of so many rows and columns."""
    window: tuple[int, int] | None = None
    follower_logs: list[str] = []


class Feed(msgspec.Struct, tag=True):
    """Answered with a Fate. `data` belongs at `offset`, and is dropped if it leaves a gap or has no room."""

    job: int
    offset: int
    data: bytes
    end: bool
    window: tuple[int, int] | None


class Fed(msgspec.Struct):
    offset: int
    closed: bool
    is_full: bool


class Abandon(msgspec.Struct, tag=True):
    """Nobody writes to the job's pipe for now. Repeated for as long as that is so."""

    job: int


class Watch(msgspec.Struct, tag=True):
    """Answer with Wrote, once, when the job's log is longer than `size`."""

    job: int
    size: int


class Release(msgspec.Struct, tag=True):
    """The agent has stored the job's end."""

    job: int


class Failure(msgspec.Struct):
    """`declined`: the fault lies with this host and this account, and another host may do.

    `no_room`: a disk is full, so waiting may do as well.
    """

    detail: str
    declined: bool = False
    no_room: bool = False


class Exit(msgspec.Struct):
    """`code` is negative for a signal. `at` is on the monotonic clock."""

    code: int
    cpu_ns: int
    at: float


class Fate(msgspec.Struct, tag=True):
    """All that is known of a job, sent whenever it changes. `drained`: all output is in the log.

    `stalled`: its output waits for room on the disk. `clipped`: its log has lost a part to the cap.
    `starved`: it has read beyond an input that was cut off. All is of the task after those `done`.
    """

    job: int
    pid: int
    started: bool = False
    failure: Failure | None = None
    exit: Exit | None = None
    drained: bool = False
    stalled: bool = False
    clipped: bool = False
    starved: bool = False
    fed: Fed | None = None
    done: list[Done] = []


class Wrote(msgspec.Struct, tag=True):
    job: int


class Inventory(msgspec.Struct, tag=True):
    """A keeper's first message. As long as `lineage` is the same, a job not listed was never launched."""

    version: int
    lineage: str
    pid: int
    fates: list[Fate]
    caps_logs: bool = False
    edition: int = 0


ToKeeper = Prepare | Launch | Watch | Release | Feed | Abandon
FromKeeper = Inventory | Fate | Wrote


def frame(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4) + data


class Unframer:
    def __init__(self, incoming: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._buffer += data
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4])):
            message = self._decoder.decode(self._buffer[4:end])
            del self._buffer[:end]
            yield message
