"""Keeps a board up to date and sends its bids, from threads, so that a silent broker blocks no key."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from tycoon.operations import Operations
from tycoon.transport import Transport
from tycoon_cli.top.board import Board, Detail
from tycoon_core import routes
from tycoon_core.errors import Conflict, Forbidden, TycoonError
from tycoon_core.market import Urgency
from tycoon_core.messages.events import ChangesQuery, Event, PreviewQuery
from tycoon_core.messages.jobs import NEAR_END, JobInfo, OutputQuery, TasksQuery
from tycoon_core.money import MAX_CREDITS, MICROS, format_credits
from tycoon_core.tokens import BROKER

T = TypeVar("T")
_EVERY_S = 1
_GATHER_S = 0.1
_TIMEOUT_S = 4
_LOG_BYTES = 16 << 10
_MOST_DOUBLINGS = 50
_MOST_WISHES = 20
_MOST_PAGES = 1000
"""A busy cluster may always have more."""


class Watcher:
    """Hold `lock` to read or change the board. `on_change` is called from any thread."""

    def __init__(self, operations: Operations, transport: Transport, *, everyone: bool) -> None:
        self._operations, self._transport = operations, transport
        self.board = Board(operations.session.name, everyone=everyone)
        self.lock = threading.Lock()
        self.on_change: Callable[[], None] = lambda: None
        self.failure: BaseException | None = None
        self._query = ChangesQuery(everyone=everyone)
        self._wishes: deque[tuple[int, int | Urgency]] = deque(maxlen=_MOST_WISHES)
        self._has_wish, self._has_moved = threading.Event(), threading.Event()

    def _call(self, route: routes.Route[T], query: msgspec.Struct | None = None, **path: Any) -> T:
        return self._transport.run(
            self._operations.session.call(BROKER, route, query, timeout_s=_TIMEOUT_S, **path)
        )

    def load(self) -> None:
        self._read_changes(0)
        self.board.overview = self._call(routes.OVERVIEW)

    def start(self) -> None:
        for step in (self._follow, self._look_closer, self._bid):
            threading.Thread(target=self._repeat, args=[step], daemon=True).start()

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while True:
                step()
        except Exception as bug:  # The main thread raises it, once the terminal is back as it was.
            self.failure = bug
            self.on_change()

    def _read_changes(self, wait_s: float) -> None:
        """All that a reset brings is shown at once, so that the selection survives it."""
        query, events = msgspec.structs.replace(self._query, wait_s=wait_s), list[Event]()
        if query.everyone != self.board.everyone:
            query = ChangesQuery(everyone=not query.everyone)
        for _ in range(_MOST_PAGES):
            page = self._call(routes.CHANGES, query)
            events += page.events
            query = msgspec.structs.replace(query, cursor=page.cursor, wait_s=0)
            if not (page.more and events and events[0].kind == "reset"):
                break
        self._query = query
        with self.lock:
            self.board.apply(events)
            self.board.trouble = ""
        if events:
            self.on_change()
        if wait_s and not page.more:
            time.sleep(_GATHER_S)

    def _follow(self) -> None:
        try:
            self._read_changes(_EVERY_S)
        except TycoonError as error:
            self.board.trouble = error.detail
            self.on_change()
            time.sleep(_EVERY_S)

    def look_again(self) -> None:
        """The selection has moved."""
        self._has_moved.set()

    def _look_closer(self) -> None:
        self._has_moved.clear()
        with self.lock:
            job = self.board.selected() if self.board.view == "jobs" else None
        with contextlib.suppress(TycoonError):  # Following the changes tells of an outage.
            self.board.overview = self._call(routes.OVERVIEW)
        if job:
            self._explain(job)
        self.on_change()
        if self._has_moved.wait(_EVERY_S):
            time.sleep(_GATHER_S)  # Jobs that the selection only passes over are not asked about.

    def _explain(self, job: JobInfo) -> None:
        if (detail := self.board.detail).job != job.id:
            detail = self.board.detail = Detail(job.id)
        with contextlib.suppress(TycoonError):
            detail.why = [] if job.finished else self._call(routes.WHY, id=job.id).lines
            is_open = job.owner == self.board.account and not job.finished
            detail.previews = self._call(routes.PREVIEW, PreviewQuery(job.bid), id=job.id) if is_open else []
        try:
            self._read_log(job, detail)
        except Forbidden:
            detail.log_note = "Its output is for its owner and administrators."
        except TycoonError as error:
            detail.log_note = error.detail

    def _read_log(self, job: JobInfo, detail: Detail) -> None:
        """Of an array or a gang, the first task that runs, or once none does, the first that failed."""
        task, attempt = None, job.attempt
        if job.tasks:
            query = TasksQuery(
                "running" if job.tasks.running else "failed" if job.tasks.failed else None, limit=1
            )
            tasks = self._call(routes.TASKS, query, id=job.id)
            task, attempt = (tasks[0].task, tasks[0].attempt) if tasks else (detail.task, detail.attempt)
        if (task, attempt) != (detail.task, detail.attempt):
            detail.task, detail.attempt, detail.offset, detail.log = task, attempt, NEAR_END, b""
        if attempt:
            page = self._call(
                routes.OUTPUT, OutputQuery(detail.offset, task=task, attempt=attempt), id=job.id
            )
            detail.log = b"".join([detail.log, *(piece.data for piece in page.pieces)])[-_LOG_BYTES:]
            detail.offset = NEAR_END if page.more else page.offset  # It writes faster than anyone reads.
        detail.log_note = ""

    def wish(self, job: JobInfo, change: int | Urgency) -> None:
        """Double the bid so many times, or bid an urgency. Keys during a call add up. Hold `lock`."""
        last_id, last = self._wishes[-1] if self._wishes else (0, 0)
        if last_id == job.id and isinstance(change, int) and isinstance(last, int):
            self._wishes[-1] = job.id, max(-_MOST_DOUBLINGS, min(last + change, _MOST_DOUBLINGS))
        else:
            self._wishes.append((job.id, change))
        self._has_wish.set()

    def _bid(self) -> None:
        self._has_wish.wait()
        with self.lock:
            job_id, change = self._wishes.popleft()
            job = self.board.jobs.get(job_id)
            if not self._wishes:
                self._has_wish.clear()
        try:
            # The board may lag behind the last key. Without a broker it is all that there is.
            job = job if job and self.board.trouble else self._call(routes.JOB, id=job_id)
            info = self._transport.run(self._operations.set_bid(job_id, self._next_bid(job, change)))
        except TycoonError as refusal:
            self.board.note = f"{refusal.detail} {refusal.hint}"
        else:
            with self.lock:
                if self.board.trouble:  # A host's answer knows only its own part of the job.
                    self.board.put(msgspec.structs.replace(job, bid=info.bid, urgency=info.urgency))
            fixed = ", a fixed rate now" if job.urgency and not info.urgency else ""
            self.board.note = f"Job {job_id} bids {format_credits(info.bid)} credits/h{fixed}."
        self.on_change()

    def _next_bid(self, job: JobInfo, change: int | Urgency) -> float | Urgency:
        """A key that is held down must neither empty an account nor end a goal unseen."""
        by_hand = f"Use `tycoon bid {job.id}`."
        if job.goal:
            raise Conflict(f"The broker steers the bid of job {job.id} to a goal.", by_hand)
        if not isinstance(change, int):
            return change
        if change <= 0:
            return min(job.bid, max(round(job.bid * 2.0**change, 6), 1 / MICROS))
        if (detail := self.board.detail).job != job.id or not (previews := detail.previews):
            previews = self._call(routes.PREVIEW, PreviewQuery(job.bid), id=job.id)
        rates = {each.urgency: each.bid for each in previews}
        if job.bid >= rates["critical"]:
            raise Conflict("These keys stop at the rate of critical urgency.", by_hand)
        return round(min(job.bid * 2.0**change or rates["low"], rates["critical"], MAX_CREDITS), 6)
