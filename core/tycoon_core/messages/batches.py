"""A batch: brief tasks of one array that a host runs one after another, as one attempt."""

from typing import Annotated

import msgspec

MOST_FOLLOWERS = 512
BATCH_S = 0.25
"""After this a host starts no more of a batch's tasks, and hands the rest back."""
CLIPPED = "Its log went over the host's --max-log, so only its start and its end are kept."
_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Follower(msgspec.Struct, array_like=True, gc=False):
    """A task that may take its attempt's place, once the one before it has succeeded."""

    task: int
    attempt: int
    line: bytes | None = None


class Done(msgspec.Struct, array_like=True, gc=False):
    """A task that succeeded and made way for its follower. `output_bytes` is None while the disk is full."""

    pid: _Count
    started_at: _Figure
    ended_at: _Figure
    cpu_s: _Figure
    output_bytes: _Count | None = 0
    is_clipped: bool = False
