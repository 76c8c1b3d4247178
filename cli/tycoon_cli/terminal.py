"""Joins this process's terminal to a job's, and leaves it as it was found."""

import contextlib
import os
import re
import signal
import termios
import threading
import tty
from collections.abc import Iterator

from tycoon import Job
from tycoon.job_input import JobInput
from tycoon_cli import stdin
from tycoon_cli.foreground import is_in_foreground
from tycoon_core.errors import InvalidInput, TycoonError

SHELL = [
    "/bin/sh",
    "-c",
    '[ -x "$SHELL" ] || SHELL=$(getent passwd "$USER" | cut -d: -f7); export SHELL; exec "${SHELL:-/bin/sh}"',
]
"""The submitter's, or where the host lacks that, the one that the job's user has there."""
_ESCAPE = re.compile(rb"[\r\n]~\.")


def size() -> tuple[int, int]:
    if not (os.isatty(0) and is_in_foreground()):
        raise InvalidInput(
            "--pty needs a terminal as standard input, and to be in its foreground.",
            "Without --pty, a file or a pipe is passed on byte for byte.",
        )
    return termios.tcgetwinsize(0)


@contextlib.contextmanager
def attached(job: Job) -> Iterator[None]:
    """Every key goes to the job, Ctrl-C too. Enter, `~`, `.` cancels it, or says that it cannot."""
    modes, keys = termios.tcgetattr(0), job.stdin()

    def take_over(*_: object) -> None:
        with contextlib.suppress(termios.error):
            tty.setraw(0, termios.TCSANOW)  # What has been typed ahead is kept.
            keys.resize(*termios.tcgetwinsize(0))

    def restore() -> None:
        with contextlib.suppress(termios.error):  # It has hung up.
            termios.tcsetattr(0, termios.TCSANOW, modes)

    def suspend(*_: object) -> None:
        restore()
        os.kill(os.getpid(), signal.SIGSTOP)

    handlers = {signal.SIGWINCH: take_over, signal.SIGCONT: take_over, signal.SIGTSTP: suspend}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        take_over()
        threading.Thread(target=_copy_keys, args=(keys,), daemon=True).start()
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        restore()


def _copy_keys(keys: JobInput) -> None:
    last = b"\r"
    with contextlib.suppress(OSError):
        while data := stdin.read():
            if _ESCAPE.search(last := last[-2:] + data):
                _cancel()
            with contextlib.suppress(BrokenPipeError, TycoonError):  # The escape must still be heard.
                keys.write(data)
    _cancel()


def _cancel() -> None:
    """At the main thread itself, or it might sleep on in a long poll while another thread took the signal."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
