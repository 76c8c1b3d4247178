"""An executor's unfinished calls. Each is either waiting here or held by the one thread that will settle it.

Futures are settled outside the lock, since their callbacks may submit more.
"""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from tycoon.futures.pickling import Parts
from tycoon_core.errors import TycoonError

_BATCH_BYTES = 1 << 20


class Call(NamedTuple):
    future: Future[Any]
    parts: Parts

    def begin(self) -> bool:
        """False if it was cancelled. One that a worker handed back has begun already."""
        return self.future.running() or self.future.set_running_or_notify_cancel()


class Backlog:
    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.needs_attention = threading.Event()
        self.waiting = deque[Call]()
        self.unfinished = 0
        self.is_closed = False
        self.failure: TycoonError | None = None
        self._is_cancelled = False
        self._last_end = time.monotonic()

    def idle_s(self) -> float:
        return 0 if self.unfinished else time.monotonic() - self._last_end

    def add(self, call: Call) -> None:
        with self.lock:
            if self.failure:
                raise _another(self.failure)
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self.waiting.append(call)
            self.unfinished += 1
            self.lock.notify()

    def take(self, most: int, workers: int, wait_s: float, gives_up: Callable[[], bool]) -> list[Call]:
        """No more than one worker's fair part. Empty if nothing came in time."""
        calls, size = list[Call](), 0
        with self.lock:
            self.lock.wait_for(lambda: self.waiting or gives_up(), min(wait_s, threading.TIMEOUT_MAX))
            most = 0 if gives_up() else min(most, -(-len(self.waiting) // workers))
            while self.waiting and len(calls) < most and size < _BATCH_BYTES:
                if (call := self.waiting.popleft()).begin():
                    calls.append(call)
                    size += len(call.parts[-1])
                else:
                    self.count_settled(1)
        return calls

    def put_back(self, calls: Sequence[Call]) -> None:
        """For calls that certainly have not started."""
        with self.lock:
            self.waiting.extendleft(reversed(calls))
            self.lock.notify(len(calls))
        self._settle_unwanted()

    def count_settled(self, count: int) -> None:
        with self.lock:
            self.unfinished -= count
            self._last_end = time.monotonic()
            if self.is_closed and not self.unfinished:
                self.needs_attention.set()

    def fail(self, calls: Sequence[Call], error: BaseException) -> None:
        for call in calls:
            if call.begin():
                call.future.set_exception(_another(error))
        self.count_settled(len(calls))

    def drop_cancelled(self) -> None:
        """So that nobody waits for workers on behalf of calls that are no longer wanted."""
        with self.lock:
            while self.waiting and self.waiting[0].future.cancelled():
                self.waiting.popleft().begin()
                self.count_settled(1)

    def close(self, *, cancel: bool = False, failure: TycoonError | None = None) -> None:
        with self.lock:
            self.is_closed = True
            self._is_cancelled |= cancel
            self.failure = self.failure or failure
        self._settle_unwanted()
        self.needs_attention.set()

    def _settle_unwanted(self) -> None:
        with self.lock:
            if not (self._is_cancelled or self.failure):
                return
            calls, self.waiting = self.waiting, deque()
        if self._is_cancelled:
            for call in calls:
                call.future.cancel()
        self.fail(calls, CancelledError() if self._is_cancelled or not self.failure else self.failure)


def _another(error: BaseException) -> BaseException:
    """An exception collects the traceback of each place that raises it, so futures do not share one."""
    twin = copy.copy(error)
    twin.__cause__ = error.__cause__
    return twin
