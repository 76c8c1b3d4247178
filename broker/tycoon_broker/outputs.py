"""A job's output as one sequence of pages, though it lies in a file for each attempt, on many hosts."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import msgspec

from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.views import position_of
from tycoon_core.errors import NotFound, TycoonError
from tycoon_core.messages.jobs import MOST_ENDED_LOGS, EndedLogsQuery, Output, OutputPage, OutputQuery

_PAGE_BYTES = 1 << 20
_PAGE_HOSTS = 32
Step = tuple[int, int]
"""A task's position and an attempt's number. The attempt may be yet to come."""


class Hosts(Protocol):
    async def read_output(self, host: str, job_id: int, query: OutputQuery) -> OutputPage: ...
    async def read_ended_logs(self, host: str, job_id: int, query: EndedLogsQuery) -> list[OutputPage]: ...


class Outputs:
    def __init__(self, life: Lifecycle, hosts: Hosts) -> None:
        self._life = life
        self._hosts = hosts

    async def page(self, job: LiveJob, query: OutputQuery) -> OutputPage:
        if not (steps := list(islice(_steps(job, query), MOST_ENDED_LOGS))):
            return OutputPage([], query.offset, more=False, finished=True, cursor=query.cursor)
        attempts = await self._life.records.attempts(job, steps)
        if not query.offset and (whole := self._small_and_ended(attempts[:-1])):
            written = [each for each in whole if each and each.status.output_bytes]
            found = await self._read_ended(job, written)
            pages = [
                found.get((each.position, each.number)) or await self._read_attempt(job, query, each)
                for each in written
            ]
            pieces = [piece for page in pages for piece in page.pieces]
            missing = [task for page in pages for task in page.missing]
            return OutputPage(pieces, 0, True, False, _cursor(steps[len(whole)]), missing)
        return await self._page_of_one(job, query, steps[0], attempts[0])

    async def _read_ended(self, job: LiveJob, attempts: list[Attempt]) -> dict[Step, OutputPage]:
        """With one call to each host. Whatever is amiss is left out, and shows when it is read on its own."""
        by_host, found = defaultdict[str, list[Step]](list), dict[Step, OutputPage]()
        for attempt in attempts:
            by_host[attempt.host].append((attempt.position, attempt.number))

        async def ask(host: str, steps: list[Step]) -> None:
            query = EndedLogsQuery([(job.task_id(position), number) for position, number in steps])
            with contextlib.suppress(TycoonError):
                pages = await self._hosts.read_ended_logs(host, job.id, query)
                found.update((step, page) for step, page in zip(steps, pages, strict=False) if page.pieces)

        await asyncio.gather(*(ask(*each) for each in by_host.items() if each[0] in self._life.links))
        return found

    def _small_and_ended(self, attempts: list[Attempt | None]) -> list[Attempt | None]:
        """The first few attempts whose output can be had whole, all at once."""
        size, hosts = 0, set[str]()
        for count, attempt in enumerate(attempts):
            if attempt and not self._went_with_host(attempt):
                if attempt.status.output_bytes is None:
                    return attempts[:count]
                if attempt.status.output_bytes:
                    size += attempt.status.output_bytes
                    hosts.add(attempt.host)
                if size >= _PAGE_BYTES or len(hosts) > _PAGE_HOSTS:
                    return attempts[:count]
        return attempts

    def _went_with_host(self, attempt: Attempt) -> bool:
        status = attempt.status
        return status.finished and status.output_bytes is None and attempt.host not in self._life.links

    async def _page_of_one(
        self, job: LiveJob, query: OutputQuery, step: Step, attempt: Attempt | None
    ) -> OutputPage:
        query = msgspec.structs.replace(query, cursor=_cursor(step))
        if query.wait_s and not self._is_readable(job, step):
            await job.changes.until(lambda: self._is_readable(job, step), query.wait_s)
            if self._is_readable(job, step):  # One call waits once.
                return await self.page(job, msgspec.structs.replace(query, wait_s=0))
            return OutputPage([], query.offset, more=False, finished=False, cursor=query.cursor)
        if attempt is None or attempt.status.state == "pending":
            page = OutputPage([], query.offset, more=False, finished=job.finished)
        elif query.follow and self._went_with_host(attempt):
            page = OutputPage([], query.offset, more=False, finished=True)
        elif query.follow and not self._is_readable(job, step):  # Its host is away.
            page = OutputPage([], query.offset, more=False, finished=False)
        else:
            page = await self._read_attempt(job, query, attempt)
        page.cursor = query.cursor
        if page.finished and attempt and job.may_repeat:
            # The host knows first that an attempt has ended, but only the broker what comes next.
            page.finished = await job.changes.until(lambda: attempt.status.finished, query.wait_s)
        if not page.more and (page.finished or not query.follow):
            if following := next((each for each in _steps(job, query) if each != step), None):
                return OutputPage(page.pieces, 0, True, False, _cursor(following), page.missing)
            page.finished &= query.follow or job.finished or not job.may_repeat
        return page

    def _is_readable(self, job: LiveJob, step: Step) -> bool:
        position, number = step
        attempt = job.attempts.get(position)
        if attempt and attempt.number == number:
            return attempt.status.state != "pending" and attempt.host in self._life.links
        return 0 < number <= job.tasks.attempt(position) or not _may_run(job, position)

    async def _read_attempt(self, job: LiveJob, query: OutputQuery, attempt: Attempt) -> OutputPage:
        host, task, ended = attempt.host, job.task_id(attempt.position), attempt.status.finished
        if attempt.status.output_bytes == 0:
            return OutputPage([], query.offset, more=False, finished=True)
        worth_waiting = query.follow and not job.finished and host in self._life.books.hosts
        if task is not None and query.task is None and not (host in self._life.links or worth_waiting):
            return OutputPage([], query.offset, more=False, finished=ended, missing=[task])
        wait_s = 0 if ended else query.wait_s
        page = await self._hosts.read_output(
            host, job.id, OutputQuery(query.offset, wait_s, task=task, attempt=attempt.number)
        )
        if page.finished and not page.pieces and query.offset < (attempt.status.output_bytes or 0):
            whose = f"job {job.id}" if task is None else f"task {task} of job {job.id}"
            detail = f"The log of {whose}, attempt {attempt.number}, has been removed from {host}."
            if query.task == task and not (query.follow and job.may_repeat):
                hint = "A host keeps logs as long as its `tycoon up --keep-records` says. No backup has them."
                raise NotFound(detail, hint, code="log_removed")
            page.pieces = [Output("stderr", f"[tycoon: {detail}]\n".encode())]  # Others may be left to read.
        return page


def _cursor(step: Step) -> str:
    return f"{step[0]}.{step[1]}"


def _may_run(job: LiveJob, position: int) -> bool:
    """A rank that has ended starts again if its gang does."""
    again = job.is_gang and (job.record.plan.retries > 0 or job.shape.holds)
    return not job.finished and (again or job.tasks.state(position) in ("pending", "running"))


def _steps(job: LiveJob, query: OutputQuery) -> Iterator[Step]:
    """What is left to read. When following, it stops at the first task that is not over."""
    tasks = job.tasks
    if query.task is None:
        first, last = 0, min(tasks.total - 1, tasks.reached)
    else:
        first = last = position_of(job, query.task)
    if first == last and (query.attempt or 0) > (tried := tasks.attempt(first)) and not _may_run(job, first):
        raise NotFound(f"There is no attempt {query.attempt}; the last was {tried}.", code="unknown_attempt")
    start, resumed = map(int, query.cursor.split(".")) if query.cursor else (first, 0)
    for position in range(max(first, start), last + 1):
        latest, number = tasks.attempt(position), resumed if position == start else 0
        unfinished = _may_run(job, position)
        if query.attempt or not query.follow:
            if (number := query.attempt or number or latest or 1) <= latest or unfinished:
                yield position, number
        else:
            to_come = unfinished and tasks.state(position) != "running"
            yield from ((position, each) for each in range(number or 1, latest + 1 + to_come))
        if query.follow and unfinished and not (query.attempt and query.attempt < latest):
            return
