"""Copies a job's exact bytes to this process's own stdout and stderr."""

import os
import select
from collections.abc import Iterable

from tycoon_core.messages.jobs import Output

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


def relay(pieces: Iterable[Output]) -> None:
    for piece in pieces:
        descriptor, left = _DESCRIPTORS[piece.stream], memoryview(piece.data)
        while left:
            try:
                left = left[os.write(descriptor, left) :]
            except BlockingIOError:  # Another program that shares the descriptor made it non-blocking.
                select.select([], [descriptor], [])
