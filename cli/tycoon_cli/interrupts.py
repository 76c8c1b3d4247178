"""Turns the first stop signal into a cancel, whenever it lands. The second ends the command."""

import signal
import time
from collections.abc import Callable

from tycoon import Job
from tycoon_cli import display, outcomes
from tycoon_core.errors import TycoonError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
"""Not SIGHUP: a dropped connection is no reason to lose a job, unless it has a terminal."""
_REPEAT_S = 0.5
"""Signals this close together count as one: timeout(1) sends two."""


def start_cancellable(
    start: Callable[[], Job], *, is_submitting: Callable[[], bool] = lambda: True, has_terminal: bool = False
) -> Job:
    """Start a job that a signal cancels. The caller goes on, and so sees the job's last output.

    While `start` only reads its input or packs a folder, a signal ends the command at once.
    """
    job: Job | None = None
    signalled_at: float | None = None

    def on_signal(*_: object) -> None:
        nonlocal signalled_at
        if not is_submitting():
            raise KeyboardInterrupt
        if signalled_at is None:
            signalled_at = time.monotonic()
            if job is not None:
                _cancel(job)
        elif time.monotonic() - signalled_at > _REPEAT_S:
            display.note("No longer waiting. `tycoon jobs` shows whether the job has stopped.")
            raise KeyboardInterrupt

    for number in STOP_SIGNALS + (signal.SIGHUP, signal.SIGQUIT) * has_terminal:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As in a script's background.
            signal.signal(number, on_signal)
    job = start()
    if signalled_at is not None:
        _cancel(job)
    return job


def _cancel(job: Job) -> None:
    try:
        info = job.cancel(wait=False)
    except TycoonError as error:
        raise TycoonError(f"Job {job.id} could not be cancelled. {error.detail}", error.hint) from None
    if info.reason == "host_unreachable":
        outcomes.note_state(info)
        raise KeyboardInterrupt
