"""The broker's routes: check the caller, hand the event to the dispatcher, and wait for it to hold."""

import heapq
from collections.abc import AsyncIterator

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_broker import views
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.records import LiveJob, Records
from tycoon_core import permissions, routes, tokens
from tycoon_core.messages import jobs
from tycoon_core.messages.accounts import PEOPLE
from tycoon_core.messages.jobs import JobInfo, OutputPage, OutputQuery
from tycoon_core.service.web import Api, Call, digest

_HOST_CONFIRMS_S = 2
_FOLLOW_POLL_S = 30


class JobRoutes:
    def __init__(
        self,
        records: Records,
        dispatcher: Dispatcher,
        directory: DirectoryCopy,
        session: Session,
        transport: AsyncTransport,
    ) -> None:
        self._records = records
        self._store = records.store
        self._dispatcher = dispatcher
        self._directory = directory
        self._session = session
        self._transport = transport

    def add_to(self, api: Api) -> None:
        api.add(routes.SUBMIT, self._submit, PEOPLE)
        api.add(routes.JOBS, self._jobs, PEOPLE)
        api.add(routes.JOB, self._job, PEOPLE)
        api.add(routes.BID, self._bid, PEOPLE)
        api.add(routes.CANCEL, self._cancel, PEOPLE)
        api.add(routes.OUTPUT, self._output, PEOPLE)
        api.add(routes.LOGS, self._logs, PEOPLE)
        api.add(routes.HOSTS, self._hosts, (*PEOPLE, "host"))
        api.add(routes.QUOTE, self._quote, PEOPLE)

    def _view(self, call: Call, job: LiveJob) -> JobInfo:
        return views.job_view(self._dispatcher, job.record, call.caller)

    async def _submit(self, call: Call, spec: jobs.JobSpec) -> JobInfo:
        job_id = await self._store.once(
            call.key, digest(spec), lambda: self._dispatcher.on_submit(call.caller.name, spec), int
        )
        return self._view(call, await self._records.find(job_id))

    async def _jobs(self, call: Call, query: jobs.JobsQuery) -> list[JobInfo]:
        owner = None if query.everyone else call.caller.name
        live = [job.record for job in self._records.live.values() if owner in (None, job.record.terms.owner)]
        unfinished = [record for record in live if not record.status.finished]
        shown = heapq.nsmallest(query.limit, unfinished, key=lambda record: record.host is None)
        if len(unfinished) < len(live):
            await self._store.commit()  # A job that has just ended is about to be among the finished.
        shown += await self._records.last_finished(owner, query.finished)
        by_id = {record.terms.id: record for record in shown}
        return [views.job_view(self._dispatcher, by_id[job_id], call.caller) for job_id in sorted(by_id)]

    async def _job(self, call: Call, query: jobs.JobQuery) -> JobInfo:
        job = await self._records.find(call.job_id)
        await self._reach(job, query)
        return self._view(call, job)

    async def _reach(self, job: LiveJob, query: jobs.JobQuery) -> None:
        await job.changes.until(lambda: query.reached(job.record.status.state), query.wait_s)

    async def _bid(self, call: Call, request: jobs.BidRequest) -> JobInfo:
        job = await self._records.find(call.job_id)
        record = job.record
        permissions.check_may_bid(call.caller, record.terms, record.status)
        self._store.check_writable()
        self._dispatcher.on_bid(job, request)
        revision = record.terms.bid.revision

        def confirmed() -> bool:
            return job.host_revision >= revision

        await job.changes.until(
            lambda: confirmed() or record.status.finished or record.host not in self._dispatcher.links,
            _HOST_CONFIRMS_S,
        )
        self._dispatcher.on_bid_answered(job)
        if confirmed():  # A host keeps the bids that it has confirmed, and reports them again.
            return self._view(call, job)
        await self._store.commit()
        return views.job_view(self._dispatcher, record, call.caller, host_silent=not confirmed())

    async def _cancel(self, call: Call, _: None) -> JobInfo:
        job = await self._records.find(call.job_id)
        permissions.check_may_manage(call.caller, job.record.terms, "cancel")
        self._store.check_writable()
        self._dispatcher.on_cancel(job)
        await self._store.commit()
        return self._view(call, job)

    async def _output(self, call: Call, query: OutputQuery) -> OutputPage:
        job = await self._records.find(call.job_id)
        record = job.record
        permissions.check_may_manage(call.caller, record.terms, "read the output of")
        if record.status.state == "pending":
            await self._reach(job, jobs.JobQuery(query.wait_s, "started"))
            query = OutputQuery(query.offset)  # One call waits once.
        if record.host is None or record.status.state == "pending":
            return OutputPage([], query.offset, more=False, finished=record.status.finished)
        audience = tokens.host_principal(record.host)
        self._session.urls[audience] = self._dispatcher.books[record.host].offer.url
        return await self._transport.run(self._session.call(audience, routes.OUTPUT, query, id=call.job_id))

    async def _logs(self, call: Call, query: jobs.LogsQuery) -> AsyncIterator[bytes]:
        # The first page is read before the reply begins, so that a refusal is still an ordinary error.
        first = await self._output(call, OutputQuery())

        async def chunks(page: OutputPage) -> AsyncIterator[bytes]:
            while True:
                yield b"".join(piece.data for piece in page.pieces if query.stream in (None, piece.stream))
                if not page.continues(query.follow) or call.http.transport is None:
                    return
                page = await self._output(call, OutputQuery(page.offset, _FOLLOW_POLL_S * query.follow))

        return chunks(first)

    async def _hosts(self, call: Call, _: None) -> list[jobs.HostInfo]:
        self._store.check_writable()  # No host is up for work while jobs cannot be stored.
        return views.host_views(self._dispatcher)

    async def _quote(self, call: Call, needs: jobs.Needs) -> list[jobs.QuoteLine]:
        return views.quote(self._dispatcher, self._directory.standings[call.caller.name], needs)
