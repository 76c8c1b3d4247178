"""Copies jobs' output from their pipes to their logs. On a full disk it waits, and with it the job."""

import contextlib
import errno
import os
import selectors
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tycoon_hostagent import disk, logfile
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.keeper.kept_job import KeptJob

_LAST_WORDS_BYTES = 512 << 10
"""What a job that has ended may still write into the disk's reserve, so that it need not wait to be over."""


class Output(NamedTuple):
    job: KeptJob
    pipe: int
    stream: int
    log: logfile.Writer
    data: bytes


class Copier:
    def __init__(self, selector: selectors.BaseSelector, tell: Callable[[protocol.FromKeeper], None]) -> None:
        self._selector, self._tell = selector, tell
        self.stalled: list[Output] = []

    def listen(self, job: KeptJob, pipe: int, stream: int) -> None:
        self._selector.register(pipe, selectors.EVENT_READ, partial(self._copy, job, pipe, stream))

    def watch(self, job: KeptJob, size: int) -> None:
        job.watched = True
        if job.log.size > size:
            self._announce(job)

    def allow_last_words(self, job: KeptJob) -> None:
        job.last_words_end = job.log.size + _LAST_WORDS_BYTES

    def retry(self) -> None:
        stalled, self.stalled = self.stalled, []
        for output in stalled:
            if output.pipe in output.job.pipes and self._write(output):
                self.listen(output.job, output.pipe, output.stream)
        for job in dict.fromkeys(output.job for output in stalled):
            self._note_log(job)

    def close(self, job: KeptJob, pipe: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(pipe)
        os.close(pipe)
        job.pipes.remove(pipe)
        job.fate.drained = not job.pipes

    def _copy(self, job: KeptJob, pipe: int, stream: int) -> None:
        log = job.batch.log() if job.batch else job.log  # Before the read lets the next task begin.
        try:
            data = os.read(pipe, logfile.FRAME_BYTES)
        except BlockingIOError:
            return
        except OSError:  # So ends a terminal's output.
            data = b""
        if not data:
            self.close(job, pipe)
            if job.fate.drained and job.fate.exit:
                self._tell(job.fate)
        elif not self._write(Output(job, pipe, stream, log, data)):
            self._selector.unregister(pipe)

    def _write(self, output: Output) -> bool:
        job, log, folder = output.job, output.log, os.path.dirname(output.log.path)
        try:
            if log.size >= job.last_words_end and not disk.has_room(folder, log.size):
                raise OSError(errno.ENOSPC, "Only the reserve is left")
            log.append(output.stream, output.data)
        except OSError:
            if os.path.isdir(folder):
                self.stalled.append(output)
                return False
        if log.dropped_bytes and not job.fate.clipped:
            self._note_log(job)
        self._announce(job)
        return True

    def _note_log(self, job: KeptJob) -> None:
        now = any(output.job is job for output in self.stalled), job.log.dropped_bytes > 0
        if now != (job.fate.stalled, job.fate.clipped):
            job.fate.stalled, job.fate.clipped = now
            self._tell(job.fate)

    def _announce(self, job: KeptJob) -> None:
        if job.watched:
            job.watched = False
            self._tell(protocol.Wrote(job.fate.job))
