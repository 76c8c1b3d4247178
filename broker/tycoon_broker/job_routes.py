"""The broker's routes for jobs: check the caller, tell the dispatcher, and wait for the change to hold."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

from tycoon_broker import explain, views
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.each_line import Lines
from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.outputs import Outputs
from tycoon_broker.previews import previews
from tycoon_broker.roster import Roster
from tycoon_core import permissions, routes
from tycoon_core.dependencies import parse_dependencies
from tycoon_core.errors import InvalidInput, NotFound, TycoonError, Unavailable
from tycoon_core.messages import jobs, specs
from tycoon_core.messages.accounts import PEOPLE, Member
from tycoon_core.messages.advice import Explanation, Outlook
from tycoon_core.messages.events import Preview, PreviewQuery
from tycoon_core.messages.jobs import JobInfo, OutputPage, OutputQuery
from tycoon_core.service.web import Api, Call, digest
from tycoon_core.text import text_bytes

T = TypeVar("T")
_HOST_CONFIRMS_S = 2
_FOLLOW_POLL_S = 30


class JobRoutes:
    def __init__(
        self,
        life: Lifecycle,
        roster: Roster,
        dispatcher: Dispatcher,
        outputs: Outputs,
        directory: DirectoryCopy,
    ) -> None:
        self._directory = directory
        self._life, self._records, self._store = life, life.records, life.records.store
        self._roster = roster
        self._dispatcher = dispatcher
        self._outputs = outputs

    def add_to(self, api: Api) -> None:
        api.add(routes.SUBMIT, self._submit, PEOPLE)
        api.add(routes.JOBS, self._jobs, PEOPLE)
        api.add(routes.JOB, self._job, PEOPLE)
        api.add(routes.BID, self._bid, PEOPLE)
        api.add(routes.CANCEL, self._cancel, PEOPLE)
        api.add(routes.RERUN, self._rerun, PEOPLE)
        api.add(routes.TASKS, self._tasks, PEOPLE)
        api.add(routes.WHY, self._why, PEOPLE)
        api.add(routes.OUTLOOK, self._outlook, PEOPLE)
        api.add(routes.PREVIEW, self._preview, PEOPLE)
        api.add(routes.OUTPUT, self._output, PEOPLE)
        api.add(routes.LOGS, self._logs, PEOPLE)

    def _view(self, call: Call, job: LiveJob) -> JobInfo:
        return views.job_view(self._life, job, call.caller)

    async def _once_stored(self, reply: T, *shown: LiveJob) -> T:
        """A job's end is told only once it is on disk, since after a takeover it could end differently."""
        if any(job.finished and job.id in self._records.live for job in shown):
            await self._store.commit()
        return reply

    async def _shown(self, call: Call, job: LiveJob) -> JobInfo:
        return await self._once_stored(self._view(call, job), job)

    async def _managed(self, call: Call, action: str, *, tasks: bool = False) -> LiveJob:
        job = await self._records.find(call.job_id, tasks=tasks)
        permissions.check_may_manage(call.caller, job.record.terms, action)
        return job

    async def _overseen(self, call: Call, action: str) -> LiveJob:
        """A team's administrators may do this too, though they may not read its jobs' commands or output."""
        job = await self._records.find(call.job_id)
        teams = self._life.quotas.teams
        administered = teams.administered_by(call.caller.name)
        if not any(team.name in administered for team in teams.chain(job.record.terms.team)):
            permissions.check_may_manage(call.caller, job.record.terms, action)
        return job

    async def _awaited(self, ids: Iterable[int]) -> list[LiveJob]:
        try:
            return [await self._records.find(job_id) for job_id in ids]
        except NotFound as missing:
            why = ", so no job can wait for it." if missing.code == "job_too_old" else " to wait for."
            raise InvalidInput(missing.detail[:-1] + why, missing.hint, code="bad_dependency") from None

    async def _submit(self, call: Call, spec: specs.JobSpec) -> JobInfo:
        lines = None if spec.lines is None else await asyncio.to_thread(Lines, text_bytes(spec.lines))
        awaited = await self._awaited(parse_dependencies(spec.after))
        try:
            self._life.quotas.teams.choose(call.caller.name, spec.team)
        except TycoonError:
            await self._directory.catch_up()
        job_id = await self._store.once(
            call.key,
            digest(spec),
            lambda: self._dispatcher.on_submit(call.caller.name, spec, lines, awaited),
            int,
        )
        try:
            return await self._shown(call, await self._records.find(job_id))
        except Unavailable as error:  # One that has ended already is read back from Redis.
            hint = f"It was taken: see `tycoon show {job_id}`."
            raise Unavailable(error.detail, hint, code="outcome_unknown") from None

    async def _jobs(self, call: Call, query: jobs.JobsQuery) -> list[JobInfo]:
        owner = None if query.everyone else call.caller.name
        live = (self._records.live if owner is None else self._records.live_of[owner]).values()
        unfinished = [job for job in live if not job.finished]
        shown = heapq.nsmallest(query.limit, unfinished, key=lambda job: not job.attempts)
        if len(unfinished) < len(live):
            await self._store.commit()  # A job that has just ended is about to be among the finished.
        shown += await self._records.last_finished(owner, query.finished)
        by_id = {job.id: job for job in shown}
        return await self._once_stored([self._view(call, by_id[job_id]) for job_id in sorted(by_id)], *shown)

    async def _job(self, call: Call, query: jobs.JobQuery) -> JobInfo:
        job = await self._records.find(call.job_id)
        await job.changes.until(lambda: query.reached(job.state), query.wait_s)
        return await self._shown(call, job)

    async def _bid(self, call: Call, request: specs.BidRequest) -> JobInfo:
        job = await self._records.find(call.job_id)
        permissions.check_may_bid(call.caller, job.record.terms, job.record.status)
        self._store.check_writable()
        self._dispatcher.on_bid(job, request)
        revision, told = job.record.terms.bid.revision, list(job.hosts.items())

        def unconfirmed() -> list[str]:
            return [name for name, at in told if at.revision < revision and job.hosts.get(name) is at]

        await job.changes.until(lambda: not self._life.links.keys() & unconfirmed(), _HOST_CONFIRMS_S)
        self._dispatcher.on_bid_answered(job)
        # A host keeps the bids that it has confirmed, and reports them again.
        if job.is_array or not request.is_plain or not told or unconfirmed():
            await self._store.commit()
        view = views.job_view(self._life, job, call.caller, host_silent=bool(unconfirmed()))
        return await self._once_stored(view, job)

    async def _cancel(self, call: Call, _: None) -> JobInfo:
        job = await self._overseen(call, "cancel")
        try:
            self._store.check_writable()
        except Unavailable as trouble:
            if trouble.code != "disk_full":  # The job may be what fills it, and its host is told at once.
                raise
        self._dispatcher.on_cancel(job)
        await self._store.commit()
        return await self._shown(call, job)

    async def _rerun(self, call: Call, _: None) -> JobInfo:
        # Without the lock, two copies of one finished job could both come to life.
        async with self._records.changing_finished:
            job = await self._records.find(call.job_id, tasks=True)
            permissions.check_may_spend(call.caller, job.record.terms, "run it again")
            kept, awaited = None, []
            if job.finished:
                await self._store.commit()
                kept = await self._records.kept_for_rerun(job.id)
                awaited = await self._awaited(job.record.after)
            await self._store.once(
                call.key, b"rerun %d" % job.id, lambda: self._dispatcher.on_rerun(job, kept, awaited), int
            )
        return await self._shown(call, job)

    async def _tasks(self, call: Call, query: jobs.TasksQuery) -> list[jobs.TaskInfo]:
        job = await self._managed(call, "list the tasks of", tasks=True)
        states = {at: job.tasks.state(at) for at in islice(views.task_positions(job, query), query.limit)}
        attempts = await self._records.attempts(job, [(at, job.tasks.attempt(at)) for at in states])
        tasks = zip(states.items(), attempts, strict=True)
        return await self._once_stored([views.task_view(job, *task, attempt) for task, attempt in tasks], job)

    async def _why(self, call: Call, _: None) -> Explanation:
        job = await self._overseen(call, "ask about")
        as_owner = views.job_view(self._life, job, Member(job.record.terms.owner, "user", b""))
        answer = explain.explain(self._life, self._roster, job, as_owner)
        answer.job = self._view(call, job)
        return await self._once_stored(answer, job)

    async def _outlook(self, call: Call, _: None) -> Outlook:
        job = await self._managed(call, "ask about")
        outlook = self._life.bids.outlook(job, self._view(call, job), self._life.clock())
        return await self._once_stored(outlook, job)

    async def _preview(self, call: Call, query: PreviewQuery) -> list[Preview]:
        job = await self._managed(call, "ask about")
        return [] if job.finished else previews(self._life, job, self._view(call, job), query.bid)

    async def _output(self, call: Call, query: OutputQuery) -> OutputPage:
        job = await self._managed(call, "read the output of", tasks=True)
        return await self._once_stored(await self._outputs.page(job, query), job)

    async def _logs(self, call: Call, logs: jobs.LogsQuery) -> AsyncIterator[bytes]:
        query = OutputQuery(task=logs.task, attempt=logs.attempt, follow=logs.follow)
        # The first page is read before the reply begins, so that a refusal is still an ordinary error.
        first = await self._output(call, query)

        async def chunks(page: OutputPage) -> AsyncIterator[bytes]:
            is_whole = True
            while True:
                is_whole &= not page.missing
                yield b"".join(piece.data for piece in page.pieces if logs.stream in (None, piece.stream))
                if not (following := page.next_query(query, _FOLLOW_POLL_S)) or call.http.transport is None:
                    break
                page = await self._output(call, following)
            if not is_whole:
                raise Unavailable("Some tasks' hosts are away.", code="output_missing")

        return chunks(first)
