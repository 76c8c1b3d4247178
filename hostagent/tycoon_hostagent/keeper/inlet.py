"""The keeper's end of a job's standard input: a pipe or a terminal, and the count of what it has taken.

The count outlives the agent and the broker, so a piece that is sent again is never written twice.

A pipe is closed only at the true end of its input. Once its writer is gone, the job should go on unless it
needs more, and a pipe does not show who waits at it. So one NUL byte is left there, and a job that has taken
that byte is starved.
"""

import contextlib
import fcntl
import os
import selectors
import sys
import termios
from collections.abc import Callable

from tycoon_hostagent.keeper.protocol import Fed, Feed

_FULL_BYTES = 512 << 10
_IUTF8 = 0o40000
"""Erasing then takes a whole character. Python names this flag only from 3.13."""


class Inlet:
    def __init__(
        self,
        window: tuple[int, int] | None,
        selector: selectors.BaseSelector,
        tell: Callable[[Fed], None],
    ) -> None:
        """With a `window` it is a terminal. The caller closes `jobs_end`, once the job has its own copy."""
        self._selector, self._tell = selector, tell
        self.is_terminal = window is not None
        if window is None:
            self.jobs_end, self.descriptor = os.pipe()
        else:
            self.descriptor, self.jobs_end = os.openpty()
            termios.tcsetwinsize(self.descriptor, window)
            input_flags, *others = termios.tcgetattr(self.jobs_end)
            termios.tcsetattr(self.jobs_end, termios.TCSANOW, [input_flags | _IUTF8, *others])
        os.set_blocking(self.descriptor, False)
        self._waiting = bytearray()
        self._taken = 0
        self._is_open, self._is_whole, self._has_bait = True, False, False

    def feed(self, feed: Feed) -> None:
        if self._is_open and not self._is_whole and self._take_bait_back():
            if feed.window and self.is_terminal:
                termios.tcsetwinsize(self.descriptor, feed.window)
            if feed.offset <= self._taken and len(self._waiting) < _FULL_BYTES:
                new = memoryview(feed.data)[self._taken - feed.offset :]
                self._waiting += new
                self._taken += len(new)
            if feed.end and not self.is_terminal:
                self._is_whole = feed.offset + len(feed.data) == self._taken
            self._write()
        self._report()

    def abandon(self) -> None:
        """Call again and again while the writer is gone, since the job may first read what has arrived."""
        if not self._is_open or self._is_whole:
            self._report()
        elif not (self._has_bait or self._waiting or self._unread_bytes()):
            with contextlib.suppress(OSError):  # The job has closed its end.
                self._has_bait = bool(os.write(self.descriptor, b"\0"))

    @property
    def has_starved(self) -> bool:
        return self._has_bait and not self._unread_bytes()

    def close(self) -> None:
        if self._is_open:
            self._listen(False)
            self._is_open = False
            os.close(self.descriptor)

    def _unread_bytes(self) -> int:
        return int.from_bytes(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)

    def _take_bait_back(self) -> bool:
        if self._has_bait:
            with contextlib.suppress(OSError):
                reader = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY | os.O_NONBLOCK)
                with open(reader, "rb", buffering=0) as pipe:
                    self._has_bait = not pipe.read(1)
        return not self._has_bait

    def _write(self) -> None:
        try:
            if self._waiting:
                del self._waiting[: os.write(self.descriptor, self._waiting)]
        except BlockingIOError:
            pass
        except OSError:  # The job has closed its end.
            self._waiting.clear()
            self._is_whole = True
        self._listen(bool(self._waiting))
        if self._is_whole and not self._waiting:
            self.close()

    def _listen(self, wanted: bool) -> None:
        if wanted and self.descriptor not in self._selector.get_map():
            self._selector.register(self.descriptor, selectors.EVENT_WRITE, self._on_room)
        elif not wanted and self.descriptor in self._selector.get_map():
            self._selector.unregister(self.descriptor)

    def _on_room(self) -> None:
        was_full = len(self._waiting) >= _FULL_BYTES
        self._write()
        if was_full and len(self._waiting) < _FULL_BYTES:
            self._report()

    def _report(self) -> None:
        closed = self._is_whole or self._has_bait or not self._is_open
        self._tell(Fed(self._taken, closed, len(self._waiting) >= _FULL_BYTES))
