"""A process forked ahead of need. It waits inside its slot, takes on the job's identity, and spawns it.

Forking and entering a cgroup take milliseconds; done early, neither delays a job. The job is inside its
slot from its first instruction, and inherits no variable, file or signal setting from the services.

An exec would have the job wait while the kernel takes this interpreter's memory apart, and an early exit
would kill a program that asks to die with its parent. So the spare stays, asleep, until the job has ended.
It never reaps the job: that is left to the keeper, which therefore loses nothing if a spare is killed.
"""

import contextlib
import errno
import gc
import os
import pwd
import resource
import select
import signal
import socket
from typing import NoReturn

import msgspec

from tycoon_core import timeslice
from tycoon_hostagent.keeper import spawning
from tycoon_hostagent.keeper.protocol import Failure, Prepare, Program

_CONTROL, _ORDERS = 3, 4
_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)
_LEAVE_AFTER_MS = 50
_REHEARSAL = msgspec.msgpack.encode(
    Program("", "", [b"-"], None, {b"N%d" % n: b"v" * n for n in range(64)}, b"/", 0)
)
_decode_program = msgspec.msgpack.Decoder(Program).decode


class Spare:
    """The keeper's handle. `control` yields the job's pid or a Failure."""

    def __init__(self, place: Prepare, *, early: bool) -> None:
        self.thaw_files = place.thaw_files
        opened: list[int] = []
        try:
            opened += os.pipe()
            opened += os.pipe()
            opened += (end.detach() for end in socket.socketpair())
            opened.append(os.memfd_create("orders"))
            self.pid = os.fork()
        except OSError:
            for descriptor in opened:
                os.close(descriptor)
            raise
        self.stdout, stdout, self.stderr, stderr, self.control, control, self.orders = opened
        if not self.pid:
            _live(place, early, stdout, stderr, control, self.orders)
        for descriptor in (stdout, stderr, control):
            os.close(descriptor)
        for descriptor in (self.stdout, self.stderr, self.control):
            os.set_blocking(descriptor, False)  # A job can read its own output before the keeper does.

    def launch(self, program: bytes, script_folder: str, stdin: int | None = None) -> None:
        """The caller closes `orders`."""
        # Through a memory file, so that a large program never makes the keeper wait for a reader.
        os.pwrite(self.orders, program, 0)
        word = b">" + os.fsencode(script_folder)
        if stdin is None:
            os.write(self.control, word)
        else:
            with socket.socket(fileno=os.dup(self.control)) as control:
                socket.send_fds(control, [word], [stdin])

    def dismiss(self) -> None:
        """The process exits when it finds its control socket closed."""
        for descriptor in (self.stdout, self.stderr, self.control, self.orders):
            os.close(descriptor)


def _live(place: Prepare, early: bool, stdout: int, stderr: int, control: int, orders: int) -> NoReturn:
    try:
        gc.disable()
        timeslice.shorten()
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_BLOCK, spawning.SIGNALS)
        for target, source in {1: stdout, 2: stderr, _CONTROL: control, _ORDERS: orders}.items():
            os.dup2(source, target, inheritable=target < _CONTROL)
        os.closerange(_ORDERS + 1, _FILE_LIMITS[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, _FILE_LIMITS)
        try:
            if early:
                _rehearse()  # Outside the slot, so that the job is not charged for it.
            ways_out = [os.open(path, os.O_WRONLY) for path in place.exit_files]  # While still allowed to.
            _enter(place)
            word, given, *_ = socket.recv_fds(orders_from := socket.socket(fileno=_CONTROL), 4096, 1)
            orders_from.detach()
            for descriptor in given:
                spawning.make_stdin(descriptor)
            if word:
                program = _decode_program(os.pread(_ORDERS, os.fstat(_ORDERS).st_size, 0))
                pid = spawning.start(program, word[1:], _ORDERS)
                with contextlib.suppress(ConnectionError):
                    os.write(_CONTROL, msgspec.msgpack.encode(pid))
                _outlast(pid, ways_out)
        except spawning.Refused as refusal:
            os.write(_CONTROL, msgspec.msgpack.encode(refusal.failure))
        except Exception as error:
            os.write(_CONTROL, msgspec.msgpack.encode(failure_of(error)))
    finally:
        os._exit(127)


def failure_of(error: Exception) -> Failure:
    no_room = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return Failure(f"The host could not set the job up: {error!r}.", declined=no_room, no_room=no_room)


def _enter(place: Prepare) -> None:
    for path in place.entry_files:
        with open(path, "wb", buffering=0) as file:
            file.write(b"0")
    os.sched_setaffinity(0, place.cpus)


def _outlast(pid: int, ways_out: list[int]) -> None:
    os.closerange(0, _ORDERS + 1)
    with contextlib.suppress(OSError):
        os.chdir("/")
        # Left in the slot of a starved job, this process would be slow to pass on the job's end.
        ended = select.poll()
        ended.register(os.pidfd_open(pid))
        if not ended.poll(_LEAVE_AFTER_MS):
            for descriptor in ways_out:
                os.write(descriptor, b"0")
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def _rehearse() -> None:
    """Take the page faults of a fresh fork, and load the name services, while nobody is waiting."""
    _decode_program(_REHEARSAL)
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid())
        os.getgrouplist(user.pw_name, user.pw_gid)
