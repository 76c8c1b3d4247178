"""What goes into a job beside its command: standard input, a terminal's size, and an uploaded folder."""

from typing import Annotated, Literal

import msgspec

from tycoon_core.messages.accounts import Request

MAX_STDIN_BYTES = 4 << 20
"""Of an input that is sent with its job."""
CHUNK_BYTES = 512 << 10
PATIENCE_S = 60
MAX_ARCHIVE_BYTES = 32 << 20
MAX_FOLDER_BYTES = 256 << 20
MAX_FOLDER_FILES = 50_000
UPLOAD_FOLDER = "/var/tmp/tycoon-job-{}/work"

Feed = Literal["pipe", "pty", "withheld"]
"""`withheld`: there was an input that the job cannot be given, so it fails if it reads."""
_Cells = Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]


class Window(msgspec.Struct, frozen=True):
    rows: _Cells = 24
    columns: _Cells = 80


class Input(Request):
    """`data` belongs at `offset` in the whole input, so a repeat adds nothing. With `end`, it is the last.

    The call waits up to `wait_s` for the job to start, or to make room. If the next one does not come within
    `patience_s`, the input counts as cut off.
    """

    offset: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] = 0
    data: Annotated[bytes, msgspec.Meta(max_length=CHUNK_BYTES)] = b""
    end: bool = False
    window: Window | None = None
    wait_s: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0
    patience_s: Annotated[float, msgspec.Meta(ge=0, le=86400)] = PATIENCE_S


class Intake(msgspec.Struct):
    """The job has taken `offset` bytes, or with None cannot be reached yet. `closed`: it takes no more."""

    offset: int | None = None
    closed: bool = False


class UploadQuery(Request):
    offset: Annotated[int, msgspec.Meta(ge=0, le=MAX_ARCHIVE_BYTES)] = 0


class Upload(msgspec.Struct):
    """A piece of a gzipped tar file. It is small, since a thousand hosts may each ask for one at once."""

    archive: bytes
