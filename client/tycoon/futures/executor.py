"""A `concurrent.futures.Executor` whose workers are the tasks of one array.

One thread supervises, for as long as there is a job or a call. Whatever stops it fails every call.
"""

import itertools
import logging
import math
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack

from tycoon.amounts import Duration, seconds
from tycoon.client import Client
from tycoon.futures.backlog import Backlog, Call
from tycoon.futures.crew import Crew, Plan
from tycoon.futures.errors import NoWorkers
from tycoon.futures.pickling import pack
from tycoon.job import Job
from tycoon.submission import Options, Word, make_needs
from tycoon.workers import MOST_BY_DEFAULT, check_count, check_seconds, worker_command, worker_options
from tycoon_core.errors import TooMany, TycoonError, Unavailable
from tycoon_core.messages.jobs import JobInfo

P = ParamSpec("P")
T = TypeVar("T")
_TICK_S = 0.25
_NOTICE_S = 15
_STUCK_S = 300
"""How long calls wait without a worker, when it is not the market that keeps them waiting."""
_log = logging.getLogger("tycoon")
_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()


class _Packed(NamedTuple):
    """A function that is pickled once for all the calls of a `map`."""

    data: bytes


def default_size(market: Client, options: Options) -> int:
    """As many workers as the hosts have room for, within reason."""
    needs, room = make_needs(options), 0
    for host in market.hosts():
        wanted = ((host.cores, needs.cpus), (host.mem_bytes, needs.mem_bytes), (len(host.cards), needs.gpus))
        room += (host.state == "up") * min(int(has / each) for has, each in wanted if each)
    return max(1, min(room, MOST_BY_DEFAULT))


class Executor(futures.Executor):
    """Runs functions on up to `max_workers` workers. `options` are those of `Client.submit`, for their array.

    Workers leave after `idle_timeout` without a call, and come back for the next. Calls fail once they have
    waited for `start_timeout` with no worker at all. `python` is the interpreter on the hosts, and `address`
    the one at which they reach this machine.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        idle_timeout: Duration = 60,
        start_timeout: Duration | None = None,
        python: Word | None = None,
        address: str | None = None,
        client: Client | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._options = worker_options(options, "executor")
        self._start_s = math.inf if start_timeout is None else seconds(start_timeout)
        check_seconds("start_timeout", self._start_s)
        check_seconds("idle_timeout", idle_s := seconds(idle_timeout))
        if max_workers is not None:
            check_count("max_workers", max_workers, 1)
        if not (initializer is None or callable(initializer)):
            raise TypeError("initializer must be a callable")
        first_call = (pack(initializer, tuple(initargs), {}),) if initializer else None
        self._market, self._owns_client = client or Client(), client is None
        self._max_workers = int(max_workers or default_size(self._market, options))
        command = worker_command(python, "tycoon.futures.worker")
        self._plan = Plan(command, self._max_workers, first_call, idle_s, address)
        self._backlog, self._pid = Backlog(), os.getpid()
        self._stalled_at = self._stuck_at = math.inf
        self._has_warned = False
        crew = Crew(self._market, self._backlog, self._plan, self._options)
        self.job: Job = crew.job
        """The workers' array. When they come back after an idle spell, it is a new one with the same bid."""
        self._supervisor: threading.Thread | None = None
        self._start_supervisor(crew)
        _executors.add(self)

    @property
    def is_shut_down(self) -> bool:
        """Whether it takes no more calls, for any reason."""
        return self._backlog.is_closed

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        if os.getpid() != self._pid:
            raise RuntimeError("an executor cannot be used in a forked child of the process that made it")
        future = futures.Future[T]()
        try:
            parts = (fn.data, pack(args, kwargs)) if isinstance(fn, _Packed) else (pack(fn, args, kwargs),)
        except pickle.PicklingError as error:
            future.set_exception(error)
            return future
        with self._backlog.lock:
            self._backlog.add(Call(future, parts))
            if not self._supervisor:
                self._start_supervisor(None)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        """Short calls travel in batches anyway. A `chunksize` also saves making a future for each."""
        check_count("chunksize", chunksize, 1)
        packed: Any = _Packed(pack(fn if chunksize == 1 else partial(_run_chunk, fn)))
        if chunksize == 1:
            return super().map(packed, *iterables, timeout=timeout, **more)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        return (result for chunk in super().map(packed, chunks, timeout=timeout, **more) for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        self._backlog.close(cancel=cancel_futures)
        if wait and (supervisor := self._supervisor):
            try:
                supervisor.join()
            except KeyboardInterrupt:
                self.terminate_workers()
                raise

    def terminate_workers(self) -> None:
        """Shut down at once: cancel the calls that wait, and fail those that run."""
        self._backlog.close(cancel=True, failure=NoWorkers("The workers were terminated.", code="cancelled"))
        with self._backlog.lock:
            self._backlog.lock.wait_for(lambda: not self._supervisor, 30)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):  # Local workers would have had the signal too.
            self.terminate_workers()
        else:
            self.shutdown()

    def _start_supervisor(self, crew: Crew | None) -> None:
        self._supervisor = threading.Thread(target=self._supervise, args=[crew], name="tycoon", daemon=True)
        self._supervisor.start()

    def _supervise(self, crew: Crew | None) -> None:
        backlog = self._backlog
        while True:
            backlog.needs_attention.clear()
            backlog.drop_cancelled()
            try:
                is_done = backlog.is_closed and not backlog.unfinished
                if backlog.failure or is_done or backlog.idle_s() > self._plan.idle_s:
                    leaving, crew = crew, None
                    if leaving:
                        leaving.dismiss()
                elif backlog.waiting and not (crew and crew.present == self._plan.size):
                    crew = self._staff(crew)
                else:
                    self._stalled_at = self._stuck_at = math.inf
            except TycoonError as error:
                backlog.close(failure=error)
            except BaseException as error:
                failure = NoWorkers(f"The executor failed: {error!r}")
                failure.__cause__ = error
                backlog.close(failure=failure)
            with backlog.lock:
                if not crew and (backlog.failure or not backlog.unfinished):
                    if self._owns_client:
                        self._market.close()
                    self._supervisor, self._stalled_at, self._stuck_at = None, math.inf, math.inf
                    backlog.lock.notify_all()
                    return
            backlog.needs_attention.wait(_TICK_S)

    def _staff(self, crew: Crew | None) -> Crew | None:
        """Calls wait and workers are missing."""
        try:
            if not crew:
                crew = Crew(
                    self._market, self._backlog, self._plan, _carried_on(self._options, self.job.show())
                )
                self.job = crew.job
                return crew
            if not (info := crew.replenish()):
                crew.dismiss()
                return None
            is_queueing = info.state == "pending" and info.reason not in ("no_host", "host_unreachable")
            why = f"Job {info.id} is {info.state}{f' ({info.reason})' if info.reason else ''}."
            hint = f"See `tycoon why {info.id}`."
        except (Unavailable, TooMany) as error:
            is_queueing, why, hint = False, error.detail, error.hint
        if crew and crew.present:
            self._stalled_at = self._stuck_at = math.inf
        else:
            self._bear_with(why, hint, is_queueing=is_queueing)
        return crew

    def _bear_with(self, why: str, hint: str, *, is_queueing: bool) -> None:
        now = time.monotonic()
        self._stalled_at = min(self._stalled_at, now)
        self._stuck_at = math.inf if is_queueing else min(self._stuck_at, now)
        stalled_s = now - self._stalled_at
        if stalled_s > self._start_s or (self._start_s == math.inf and now - self._stuck_at > _STUCK_S):
            raise NoWorkers(f"No worker has come in {stalled_s:.0f} s. {why}", hint, code="start_timeout")
        if stalled_s > _NOTICE_S and not self._has_warned:
            self._has_warned = True
            _log.warning("The executor waits for its first worker. %s %s", why, hint)


def _carried_on(options: Options, last: JobInfo) -> Options:
    """The next job bids as the last one came to, within what that left of the budget."""
    budget = None if last.budget is None else round(max(last.budget - last.spent, 0), 6)
    share, max_price = (last.goal.share, last.goal.max_price) if last.goal else (None, None)
    bid = None if last.urgency else last.max_bid if last.goal else last.bid
    return {
        **options,
        "urgency": last.urgency,
        "bid": bid,
        "budget": budget,
        "share": share,
        "max_price": max_price,
        "after": None,
    }


def _run_chunk(function: Callable[..., T], rows: list[tuple[Any, ...]]) -> list[T]:
    return [function(*row) for row in rows]


def _finish_all() -> None:
    """As with the standard executors, a program ends once its calls have, unless Ctrl-C ended it."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for executor in list(_executors):
        executor.__exit__(KeyboardInterrupt if was_interrupted else None)


# The hook that concurrent.futures uses. By the time of `atexit`, no thread can be started for a late worker.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_executors.clear)
