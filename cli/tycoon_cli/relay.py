"""Copies a job's exact bytes to this process's own stdout and stderr."""

import os
import select
from collections.abc import Iterable

from tycoon_cli import status_line
from tycoon_core.messages.jobs import Output

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


def relay(pieces: Iterable[Output]) -> bool:
    """Returns whether they were whole."""
    is_whole = True
    for piece in pieces:
        status_line.clear()
        is_whole &= not piece.is_gap
        descriptor, left = _DESCRIPTORS[piece.stream], memoryview(piece.data)
        while left:
            try:
                left = left[os.write(descriptor, left) :]
            except BlockingIOError:  # Another program that shares the descriptor made it non-blocking.
                select.select([], [descriptor], [])
    return is_whole
