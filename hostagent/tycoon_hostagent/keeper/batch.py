"""A spare runs a batch of tasks one after another, and the keeper files their output.

A task makes way for the next only if it has succeeded in time and left nothing behind: no process, no unread
output, no mark in the slot's counters or on the script. Any other task, and the last, becomes a plain job.

After the program in its orders file, the spare keeps the pid of the task under way and a note on each that is
done. The pipes are empty whenever a note is added, so output belongs to the task after the last note.
"""

import contextlib
import fcntl
import os
import signal
import struct
import sys
import termios
import time
from collections.abc import Callable, Collection, Sequence

from tycoon_core.messages.batches import BATCH_S, Done
from tycoon_hostagent import logfile
from tycoon_hostagent.keeper.protocol import Launch, Program, Step

_PID = struct.Struct("q")
_NOTE = struct.Struct("qddd")
_EMPTY = bytes(4)
_SPARE_AND_TASK = b"2\n"
_READ_BYTES = 256
_DRAIN_PAUSE_S = 0.00005


class Runner:
    """The spare's side. Make it while the spare may still open the slot's files."""

    def __init__(self, program: Program, orders: int, script: bytes | None) -> None:
        self._orders, self._pid_at = orders, os.lseek(orders, 0, os.SEEK_END)
        os.write(orders, _PID.pack(0))
        self._script, self._script_marks = script, _marks(script)
        self._census = os.open(program.census_file, os.O_RDONLY)
        witnesses = (os.open(path, os.O_RDONLY) for path in program.witness_files if os.path.exists(path))
        self._witnesses = {each: os.pread(each, _READ_BYTES, 0) for each in witnesses}

    def run(self, steps: Sequence[Step], spawn: Callable[[Step], int]) -> int:
        """Returns the pid of the task that is to be the job."""
        deadline, started_at, own_cpu_s = time.monotonic() + BATCH_S, time.time(), time.process_time()
        for step in steps[:-1]:
            os.pwrite(self._orders, _PID.pack(pid := spawn(step)), self._pid_at)
            if not (_has_succeeded(pid, deadline) and self._is_as_found() and _has_drained(deadline)):
                return pid
            os.pwrite(self._orders, _PID.pack(0), self._pid_at)  # The keeper must never wait for it now.
            usage, ended_at, own_now_s = os.wait4(pid, 0)[2], time.time(), time.process_time()
            cpu_s = usage.ru_utime + usage.ru_stime + own_now_s - own_cpu_s
            os.write(self._orders, _NOTE.pack(pid, started_at, ended_at, cpu_s))
            started_at, own_cpu_s = ended_at, own_now_s
        return spawn(steps[-1])

    def _is_as_found(self) -> bool:
        return (
            os.pread(self._census, _READ_BYTES, 0) == _SPARE_AND_TASK
            and all(os.pread(each, _READ_BYTES, 0) == before for each, before in self._witnesses.items())
            and _marks(self._script) == self._script_marks
        )


def _marks(script: bytes | None) -> tuple[int, ...] | None:
    if script:
        with contextlib.suppress(OSError):
            return (file := os.stat(script)).st_ino, file.st_mode, file.st_size, file.st_ctime_ns
    return None


def _has_succeeded(pid: int, deadline: float) -> bool:
    """It is left unreaped, for the keeper."""
    while (left_s := deadline - time.monotonic()) > 0:
        signal.sigtimedwait((signal.SIGCHLD,), left_s)
        if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_code == os.CLD_EXITED and not ended.si_status
    return False


def _has_drained(deadline: float) -> bool:
    for pipe in (1, 2):
        while fcntl.ioctl(pipe, termios.FIONREAD, _EMPTY) != _EMPTY:
            if time.monotonic() > deadline:
                return False
            time.sleep(_DRAIN_PAUSE_S)
        os.set_blocking(pipe, True)  # The tasks share the flag.
    return True


class Batch:
    """The keeper's side, until the spare has named the job. It owns `orders`."""

    def __init__(self, launch: Launch, orders: int, first_log: logfile.Writer) -> None:
        self._launch, self._orders = launch, orders
        self._logs = {0: first_log}
        self._notes_at = len(launch.program) + _PID.size

    def orphan(self) -> int:
        """The pid of the task that was under way when the spare was killed, or 0."""
        return int.from_bytes(os.pread(self._orders, _PID.size, self._notes_at - _PID.size), sys.byteorder)

    def _count(self) -> int:
        noted = (os.fstat(self._orders).st_size - self._notes_at) // _NOTE.size
        return max(0, min(noted, len(self._launch.follower_logs)))

    def log(self) -> logfile.Writer:
        """That of the task which is under way."""
        if (count := self._count()) not in self._logs:
            path, cap_bytes = self._launch.follower_logs[count - 1], self._launch.max_log_bytes
            self._logs[count] = logfile.Writer(path, cap_bytes)
            self._logs[count].start_afresh()
        return self._logs[count]

    def close(self, unfinished: Collection[logfile.Writer]) -> list[Done]:
        """`unfinished` are the logs for which output still waits."""
        notes = os.pread(self._orders, self._count() * _NOTE.size, self._notes_at)
        os.close(self._orders)
        done = [Done(*note) for note in _NOTE.iter_unpack(notes)]
        for number, log in self._logs.items():
            if number < len(done):
                done[number].output_bytes = None if log in unfinished else log.size
                done[number].is_clipped = log.dropped_bytes > 0
        return done
