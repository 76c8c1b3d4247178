"""Passes a job's standard input to the keeper, and notices when its writer is gone."""

import time

from tycoon_core.messages.inputs import Input, Intake
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.parts import Parts
from tycoon_hostagent.state import Outcome

_CHECK_S = 0.5
_ANSWER_S = 5
_HUNG_UP = Outcome("failed", "input_lost", "The command that held its terminal has gone.")
STARVED = {
    "pipe": Outcome("failed", "input_lost", "It read on after its input was cut off."),
    "withheld": Outcome(
        "failed",
        "input_lost",
        "It read its standard input, which had not begun in time to be copied to each task or retry. "
        "Redirect it from a file, or leave it out with --no-stdin.",
    ),
}


async def feed(parts: Parts, job: HostJob, piece: Input) -> Intake:
    if piece.patience_s:
        job.fed_at = time.monotonic()
    job.patience_s, deadline = piece.patience_s, time.monotonic() + piece.wait_s
    job.changes.notify()
    await job.changes.until(
        lambda: job.over or not (piece.data and job.fed and job.fed.is_full), piece.wait_s
    )
    before, window = job.fed, (piece.window.rows, piece.window.columns) if piece.window else None
    if not job.over:
        parts.keeper.send(protocol.Feed(job.key, piece.offset, piece.data, piece.end, window))
    if not await job.changes.until(lambda: job.over or job.fed is not before, _ANSWER_S):
        return Intake()
    if piece.end and job.state.terms.feed == "pty":  # A terminal's input ends with its job.
        await job.changes.until(lambda: job.over, max(0, deadline - time.monotonic()))
    # Whether a job that is over here runs again is for the broker to say.
    return Intake() if job.over or not job.fed else Intake(job.fed.offset, job.fed.closed)


async def watch_writer(parts: Parts, job: HostJob) -> None:
    """Time without a broker is not held against the writer, who cannot get through then."""
    kind = job.state.terms.feed

    def is_done() -> bool:
        return job.over or bool(kind == "pipe" and job.fed and job.fed.closed)

    def left_s() -> float:
        if kind == "withheld" or not job.patience_s:
            return 0
        return max(job.fed_at, parts.linked_at) + job.patience_s - time.monotonic()

    await job.changes.until(lambda: job.over or job.state.status.pid, None)
    job.fed_at = time.monotonic()
    while not is_done():
        if (wait_s := left_s()) > 0:
            await _rest(job, min(wait_s, job.patience_s))
        elif kind == "pty":
            job.stop(_HUNG_UP)
            return
        else:
            parts.keeper.send(protocol.Abandon(job.key))
            await _rest(job, _CHECK_S)


async def _rest(job: HostJob, seconds: float) -> None:
    patience_s = job.patience_s
    await job.changes.until(lambda: job.over or job.patience_s != patience_s, seconds)
