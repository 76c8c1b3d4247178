"""Writes to a running job's standard input: each byte once and in order, through restarts of any service."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Self

from tycoon_core.errors import Conflict, TycoonError
from tycoon_core.messages.inputs import CHUNK_BYTES, PATIENCE_S, Input, Intake, Window

_CALLS_IN_PATIENCE = 4
_AGAIN_S = 0.05


class JobInput:
    """For one writer. Leaving a `with` block closes it, unless by an exception, which abandons it.

    A thread sends what is written, and tells the host that the writer is still there. Once the host has
    heard nothing for `patience_s`, the input counts as cut off.
    """

    def __init__(self, send: Callable[[Input], Intake], patience_s: float = PATIENCE_S) -> None:
        self._send, self._patience_s = send, patience_s
        self._changed = threading.Condition()
        self._unsent = bytearray()
        self._offset = 0
        self._window: Window | None = None
        self._is_whole = self._is_over = False
        self._error: TycoonError | None = None
        threading.Thread(target=self._run, name="tycoon-stdin", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.abandon() if kind else self.close()

    def write(self, data: bytes) -> int:
        """Waits while the job does not read. Raises BrokenPipeError once it takes no more."""
        view = memoryview(data).cast("B")
        for start in range(0, len(view), CHUNK_BYTES):
            with self._changed:
                self._changed.wait_for(lambda: self._is_over or len(self._unsent) < 2 * CHUNK_BYTES)
                if self._is_over or self._is_whole:
                    raise self._error or BrokenPipeError("The job takes no more input.")
                self._unsent += view[start : start + CHUNK_BYTES]
                self._changed.notify_all()
        return len(view)

    def resize(self, rows: int, columns: int) -> None:
        """For a job with a terminal."""
        with self._changed:
            self._window = Window(rows, columns)
            self._changed.notify_all()

    def close(self) -> None:
        """End the input, and wait until the host has all of it. A terminal's input ends only with its job."""
        with self._changed:
            self._is_whole = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_over)
        if self._error:
            raise self._error

    def abandon(self) -> None:
        """Cut the input off. The job sees no end of file, and fails if it reads on."""
        if not self._is_over:
            self._end()
            with contextlib.suppress(TycoonError):  # The host's patience then runs out instead.
                self._send(Input(patience_s=0))

    def _end(self, error: TycoonError | None = None) -> None:
        with self._changed:
            self._is_over, self._error = True, error
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while piece := self._next_piece():
                intake = self._send(piece)
                if intake.closed:
                    break
                if intake.offset is None:
                    time.sleep(_AGAIN_S)
                else:
                    self._strike_off(piece, intake.offset)
        except TycoonError as error:
            self._end(error)
        finally:
            self._end(self._error)

    def _next_piece(self) -> Input | None:
        wait_s = min(self._patience_s, PATIENCE_S) / _CALLS_IN_PATIENCE
        with self._changed:
            self._changed.wait_for(
                lambda: self._unsent or self._window or self._is_whole or self._is_over, wait_s
            )
            data = bytes(self._unsent[:CHUNK_BYTES])
            end = self._is_whole and len(data) == len(self._unsent)
            piece = Input(self._offset, data, end, self._window, wait_s, self._patience_s)
            return None if self._is_over else piece

    def _strike_off(self, piece: Input, taken: int) -> None:
        if not 0 <= taken - self._offset <= len(piece.data):
            self.abandon()
            raise Conflict(
                f"The job has taken {taken:,} bytes of input where {self._offset:,} were sent.",
                "It has started again, or has another writer.",
                code="input_lost",
            )
        with self._changed:
            del self._unsent[: taken - self._offset]
            self._offset = taken
            if self._window is piece.window:
                self._window = None
            self._changed.notify_all()
