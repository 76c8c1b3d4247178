"""One array of workers, with the port that they call and a thread for each that has.

A call is sent again only if it certainly did not start, so none runs twice.
"""

import contextlib
import math
import os
import socket
import threading
import time
from typing import NamedTuple

from tycoon.client import Client
from tycoon.futures.backlog import Backlog, Call
from tycoon.futures.channel import BROKEN, VERSIONS, Briefing, Channel, Hello, Report, Setup, tls_context
from tycoon.futures.errors import NoWorkers, WorkerLost
from tycoon.futures.pickling import Parts, settle, unpack_error
from tycoon.submission import Options, Word
from tycoon.workers import describe_end, module_folders, new_credentials, own_address, with_briefing
from tycoon_core.errors import Conflict, InvalidInput, TycoonError
from tycoon_core.messages.jobs import JobInfo

SILENCE_S = 60
_BATCH_S = 0.01
_MOST_IN_BATCH = 1024
_STRANGERS = 256
"""The most connections that have yet to prove themselves."""
_VERDICT_S = 5
_LEAVING_S = 10
_QUEUEING_S = 2
_NOT_NEEDED = os.EX_TEMPFAIL
"""An idle worker's exit code while others are busy. Only a task that failed can be run again."""


class Plan(NamedTuple):
    """What all of an executor's crews have in common."""

    command: list[Word]
    size: int
    initializer: Parts | None
    idle_s: float
    address: str | None


class Crew:
    def __init__(self, market: Client, backlog: Backlog, plan: Plan, options: Options) -> None:
        self._market, self._backlog, self._plan = market, backlog, plan
        self._channels: set[Channel] = set()
        self._departed: set[tuple[int, int]] = set()
        """The task and attempt of each worker that was ready for calls and has gone."""
        self._last_departure = math.inf
        self._path = module_folders(options)
        self._is_dismissed = False
        self._is_admitting = True
        self._strangers = threading.Semaphore(_STRANGERS)
        address, credentials = plan.address or own_address(market), new_credentials()
        self._context = tls_context(credentials, is_server=True)
        self._listener = _listen(address)
        try:
            briefing = Briefing(VERSIONS, address, self._listener.getsockname()[1], credentials)
            options = with_briefing({**options, "array": range(plan.size)}, briefing)
            self.job = market.submit(plan.command, **options)
        except BaseException:
            self._listener.close()
            raise
        threading.Thread(target=self._accept, name="tycoon-accept", daemon=True).start()

    @property
    def present(self) -> int:
        return len(self._channels)

    def replenish(self) -> JobInfo | None:
        """Start again the workers that have gone. None means that it takes a new crew."""
        info = self.job.show()
        assert info.tasks
        if info.state == "cancelled" or info.tasks.cancelled or info.reason == "stopping":
            if self.present:  # Their calls are about to fail with a reason of their own.
                return info
            raise NoWorkers(f"The workers' job {info.id} was cancelled.", code=info.reason or "cancelled")
        was_deserted = not self.present
        is_long_deserted = was_deserted and time.monotonic() - self._last_departure > _LEAVING_S
        if not (info.finished or is_long_deserted or (info.tasks.failed and self._departed)):
            return info
        tasks = self.job.tasks()
        if any(task.state == "cancelled" for task in tasks):  # Just now. A rerun would undo that.
            return info
        proven = {task.state for task in tasks if (task.task, task.attempt) in self._departed}
        if "failed" in proven:
            with contextlib.suppress(Conflict):
                return self.job.rerun()
        elif "running" in proven and is_long_deserted:  # The broker waits days for a silent host.
            return None
        elif info.finished and was_deserted:
            if proven:
                return None
            why = describe_end(self._market, info.id, tasks[0])
            raise NoWorkers(f"No worker of job {info.id} could start. {why}", code=tasks[0].reason or "")
        return info

    def dismiss(self) -> None:
        """End the job. Calls that are still running fail."""
        patience_s = 0 if self._backlog.failure else self._time_to_leave_s()
        if not patience_s:  # First, or tasks that still wait would start in the place of those that leave.
            with contextlib.suppress(TycoonError):
                self.job.cancel(wait=False)
        with self._backlog.lock:
            self._is_dismissed, self._is_admitting = True, bool(patience_s)
            self._backlog.lock.notify_all()
            for channel in () if patience_s else self._channels:
                channel.cut()
        with contextlib.suppress(TycoonError):  # Without a broker, workers still leave on their own.
            try:
                self.job.wait(patience_s or _LEAVING_S)
            except TimeoutError:
                self.job.cancel(wait=bool(patience_s))
        with self._backlog.lock:
            self._is_admitting = False
            self._listener.shutdown(socket.SHUT_RDWR)
            self._backlog.lock.wait_for(lambda: not self._channels, _LEAVING_S)

    def _time_to_leave_s(self) -> float:
        """The job succeeds only if each absent worker comes to be sent away. 0 if too many wait for that."""
        if self.present == self._plan.size:
            return _LEAVING_S
        with contextlib.suppress(TycoonError):
            if (info := self.replenish()) and info.tasks and info.tasks.pending <= self.present:
                return _QUEUEING_S if info.tasks.pending else _LEAVING_S
        return 0

    def _accept(self) -> None:
        while True:
            self._strangers.acquire()
            try:
                connection = self._listener.accept()[0]
                threading.Thread(
                    target=self._greet, args=[connection], name="tycoon-worker", daemon=True
                ).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, or shut down.
                self._strangers.release()
                if not self._listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    break
                time.sleep(0.1)
        self._listener.close()

    def _greet(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, self._context, SILENCE_S)
        except OSError:
            return
        finally:
            self._strangers.release()
        try:
            with self._backlog.lock:
                if not self._is_admitting:
                    return
                self._channels.add(channel)
            with contextlib.suppress(*BROKEN):
                self._employ(channel, channel.receive())
        finally:
            with self._backlog.lock:
                self._channels.discard(channel)
                self._backlog.lock.notify_all()
            channel.close()

    def _employ(self, channel: Channel, hello: Hello) -> None:
        worker = f"task {hello.task} of job {self.job.id} on {hello.host}"
        channel.send(Setup(self._path, None if self._is_dismissed else self._plan.initializer))
        if not isinstance(outcome := channel.receive(), bytes):
            failure = NoWorkers(f"The initializer raised {outcome[1]}", code="initializer_failed")
            failure.__cause__ = unpack_error(outcome, worker)
            self._backlog.close(failure=failure)
            return
        held: list[Call] = []
        try:
            self._feed(channel, held, worker)
        except BaseException as error:
            if held := [call for call in held if not call.future.done()]:
                is_loss = isinstance(error, BROKEN)
                self._backlog.fail(held, self._explain_loss(hello, worker, error) if is_loss else error)
        self._departed.add((hello.task, hello.attempt))
        self._last_departure = time.monotonic()

    def _feed(self, channel: Channel, held: list[Call], worker: str) -> None:
        """`held` is kept to the calls that this worker owes an outcome."""
        backlog, most, idle_since = self._backlog, 1, time.monotonic()
        while not self._is_dismissed:
            calls = backlog.take(most, self.present, self._plan.idle_s / 4, lambda: self._is_dismissed)
            if channel.has_ended():
                backlog.put_back(calls)
                return
            if calls:
                held += calls
                channel.send([call.parts for call in calls])
                while held:
                    report = self._collect(channel, held, worker)
                pace_s = max(report.elapsed_s / len(calls), 1e-9)
                most = 1 if report.elapsed_s > 4 * _BATCH_S else int(_BATCH_S / pace_s)
                most = max(1, min(most, 4 * len(calls), _MOST_IN_BATCH))
                idle_since = time.monotonic()
            elif backlog.unfinished and time.monotonic() - idle_since > self._plan.idle_s:
                channel.send(_NOT_NEEDED)
                return
        channel.send(0)

    def _collect(self, channel: Channel, held: list[Call], worker: str) -> Report:
        report: Report = channel.receive()
        if report.returned:
            returned, held[-report.returned :] = held[-report.returned :], []
            self._backlog.put_back(returned)
        for call, outcome in zip(held, report.outcomes, strict=False):
            settle(call.future, outcome, worker)
        del held[: len(report.outcomes)]
        self._backlog.count_settled(len(report.outcomes))
        return report

    def _explain_loss(self, hello: Hello, worker: str, error: BaseException) -> TycoonError:
        """The connection ends a moment before the broker knows why."""
        deadline, pause_s = time.monotonic() + _VERDICT_S, 0.02
        lost = f"The call was lost with its worker, {worker}."
        with contextlib.suppress(TycoonError):
            while not self._backlog.failure and time.monotonic() < deadline:
                task = self.job.tasks(limit=hello.task + 1)[-1]
                if task.attempt > hello.attempt:  # Nothing else starts a task again unasked.
                    return WorkerLost(lost, "It was preempted.", code="preempted")
                if task.state != "running":
                    why = describe_end(self._market, self.job.id, task)
                    return WorkerLost(f"{lost} {why}", code=task.reason or "exit_code")
                time.sleep(pause_s := min(2 * pause_s, 1))
        return self._backlog.failure or WorkerLost(
            lost, f"Its connection broke: {error!r}.", code="host_lost"
        )


def _listen(address: str) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InvalidInput(
            f"The executor cannot listen on {address} ({error}).", "`address` must be one of this machine's."
        ) from None
