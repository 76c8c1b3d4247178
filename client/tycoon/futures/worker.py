"""One task of an executor's array. Calls run in the main thread, while another keeps the connection."""

import contextlib
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

from tycoon.futures.channel import BROKEN, VERSIONS, Briefing, Channel, Hello, Report, Setup, tls_context
from tycoon.futures.pickling import Outcome, Parts, Runner
from tycoon.workers import take_briefing

_CONNECT_S = 20
_SILENCE_S = 300
_BATCH_S = 0.05
"""After this long, finished calls are reported and those not yet begun are handed back."""
_TIDY_UP_S = 5


class _Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._runner = Runner()
        self._chores = queue.SimpleQueue[Callable[[], object]]()
        self._chore_done = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def work(self) -> NoReturn:
        threading.Thread(target=self._keep_connection, daemon=True).start()
        pid = os.getpid()
        while True:
            self._chores.get()()
            _flush()
            if os.getpid() != pid:  # A function has forked, and returned in the child too.
                os._exit(0)
            os.eventfd_write(self._chore_done, 1)

    def _keep_connection(self) -> NoReturn:
        code = 1
        try:
            self._set_up()
            while isinstance(order := self._channel.receive(), list):
                self._run_batch(order)
            code = order
            self._chores.put(partial(sys.exit, code))
            time.sleep(_TIDY_UP_S)  # A thread that some function left behind must not keep the job alive.
        except BROKEN as error:
            os.write(2, f"The executor has gone ({error!r}).\n".encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _set_up(self) -> None:
        task, attempt = int(os.environ["TYCOON_TASK_ID"]), int(os.environ["TYCOON_ATTEMPT"])
        self._channel.send(Hello(task, attempt, socket.gethostname()))
        setup: Setup = self._channel.receive()
        sys.path[:] = dict.fromkeys([*map(os.path.abspath, setup.path), *sys.path])
        outcomes: list[Outcome] = []
        if parts := setup.initializer:
            self._chores.put(lambda: outcomes.append(self._runner.initialize(parts)))
            self._await_chore(None)
        self._channel.send(outcomes[0] if outcomes else b"")

    def _run_batch(self, calls: list[Parts]) -> None:
        # Each thread takes from its own end of a deque, which needs no lock.
        first, rest, outcomes, began = calls[0], deque(calls[1:]), deque[Outcome](), time.monotonic()

        def run() -> None:
            outcomes.append(self._runner.run(first))
            for parts in _drain(rest.popleft):
                outcomes.append(self._runner.run(parts))

        def report(returned: int, taken: int) -> None:
            if taken or returned:
                ready = [outcomes.popleft() for _ in range(taken)]
                self._channel.send(Report(ready, returned, time.monotonic() - began))

        self._chores.put(run)
        if not self._await_chore(_BATCH_S):
            returned = len(list(_drain(rest.pop)))
            # The last outcome is kept until the chore is over, since it tells the executor to send more.
            report(returned, min(len(outcomes), len(calls) - returned - 1))
            self._await_chore(None)
        report(0, len(outcomes))

    def _await_chore(self, wait_s: float | None) -> bool:
        if self._channel.has_ended(wait_s, unless=self._chore_done):
            raise EOFError("it closed the connection")
        try:
            return bool(os.eventfd_read(self._chore_done))
        except BlockingIOError:
            return False


def _drain(take: Callable[[], Parts]) -> Iterator[Parts]:
    with contextlib.suppress(IndexError):
        while True:
            yield take()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A function may have closed or replaced it.
            stream.flush()


def main() -> None:
    briefing = take_briefing(Briefing)
    if briefing.versions != VERSIONS:
        sys.exit(f"The executor has {briefing.versions}, but {sys.executable} here has {VERSIONS}.")
    try:
        connection = socket.create_connection((briefing.address, briefing.port), _CONNECT_S)
        channel = Channel(connection, tls_context(briefing.credentials, is_server=False), _SILENCE_S)
    except OSError as error:
        sys.exit(
            f"The worker cannot reach its executor at {briefing.address}, port {briefing.port} ({error}). "
            "If that program still runs, start it where hosts can connect to it, or give it an `address`."
        )
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _Worker(channel).work()


if __name__ == "__main__":
    main()
