"""Passes this process's standard input on to a job. Only its true end is ever passed on as its end."""

import contextlib
import os
import select
import signal
import stat
import threading
import time

from tycoon import Job
from tycoon.submission import Stdin
from tycoon_cli import display, status_line
from tycoon_cli.foreground import is_in_foreground
from tycoon_cli.interrupts import STOP_SIGNALS
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.messages.inputs import CHUNK_BYTES, MAX_STDIN_BYTES

_FIRST_BYTE_S = 2
_BACKGROUND_S = 0.2


def read() -> bytes:
    while True:
        with contextlib.suppress(BlockingIOError):  # Another program that shares it made it non-blocking.
            return os.read(0, CHUNK_BYTES)
        select.select([0], [], [])


class StdinRelay:
    def __init__(self, *, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._is_terminal = os.isatty(0)
        self._is_streamed = self.has_chosen = False

    def choose(self, runs_once: bool) -> Stdin:
        """What the job is submitted with."""
        chosen = self._choose(runs_once) if self._is_wanted else None
        self._is_streamed, self.has_chosen = chosen == "pipe", True
        return chosen

    def _choose(self, runs_once: bool) -> Stdin:
        status = os.fstat(0)
        is_null = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev
        if is_null or (self._is_terminal and not (runs_once and is_in_foreground())):
            return None
        if runs_once:
            return "pipe"
        # Many a script is handed a pipe that nobody will ever write to or close.
        if not select.select([0], [], [], _FIRST_BYTE_S)[0]:
            return "withheld"
        whole = bytearray()
        try:
            while len(whole) <= MAX_STDIN_BYTES and (data := read()):
                whole += data
        except OSError as error:
            raise InvalidInput(f"Cannot read standard input: {error.strerror}.", "See --no-stdin.") from None
        return bytes(whole) or None

    def pass_on(self, job: Job) -> None:
        status_line.clear()  # It would erase what is typed, and its timer would pass for a signal to stop.
        if self._is_streamed:
            signalled, alarm = os.pipe()
            os.set_blocking(alarm, False)
            signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
            threading.Thread(target=self._copy, args=(job, signalled), daemon=True).start()

    def _copy(self, job: Job, signalled: int) -> None:
        # With SIGTTIN blocked, a read from the background fails where it would stop the whole command.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN, *STOP_SIGNALS})
        try:
            with job.stdin() as pipe:
                while data := self._read():
                    pipe.write(data)
                # Ctrl-C also ends the program that feeds this one, and a terminal that hangs up seems to end.
                is_signalled = (
                    signal.sigpending() & {*STOP_SIGNALS} or select.select([signalled], [], [], 0)[0]
                )
                if is_signalled or self._is_terminal != os.isatty(0):
                    pipe.abandon()
        except BrokenPipeError:
            pass
        except (OSError, TycoonError) as error:
            with contextlib.suppress(OSError):
                display.note(f"The input of job {job.id} is cut off, so it fails if it reads on. {error}")

    def _read(self) -> bytes:
        while True:
            try:
                if self._is_terminal:  # A read that is under way would take what is typed for the shell.
                    select.select([0], [], [])
                return read()
            except OSError:
                if not (self._is_terminal and os.isatty(0)):
                    raise
                time.sleep(_BACKGROUND_S)
