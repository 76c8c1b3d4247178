"""The host's own routes. They need neither the broker nor the bank, so owners can always change a bid."""

import asyncio

from tycoon_core import permissions, routes, tokens
from tycoon_core.errors import InvalidInput, NotFound
from tycoon_core.messages import link
from tycoon_core.messages.accounts import PEOPLE, Member
from tycoon_core.messages.jobs import BidRequest, JobInfo, JobQuery, Output, OutputPage, OutputQuery
from tycoon_core.service.web import Api, Call
from tycoon_hostagent import logfile
from tycoon_hostagent.floor import HostJob
from tycoon_hostagent.jobs import Jobs
from tycoon_hostagent.keeper.protocol import Watch
from tycoon_hostagent.parts import Parts


class HostRoutes:
    def __init__(self, name: str, parts: Parts, jobs: Jobs) -> None:
        self._name = name
        self._parts = parts
        self._jobs = jobs

    def api(self) -> Api:
        api = Api(self._parts.session.name, self._parts.session.cluster, self._authenticate)
        api.add(routes.JOB, self._show, PEOPLE)
        api.add(routes.BID, self._bid, PEOPLE)
        api.add(routes.OUTPUT, self._output, ("broker",))
        return api

    async def _authenticate(self, token: str) -> Member:
        session = self._parts.session
        return tokens.authenticate(
            token, session.cluster, session.name, self._parts.host.members, session.now()
        )

    def _find(self, call: Call) -> HostJob:
        if job := self._jobs.known.get(call.job_id):
            return job
        raise NotFound(
            f"Job {call.job_id} is not running on {self._name}.", "Ask the broker.", code="unknown_job"
        )

    def _view(self, call: Call, job: HostJob) -> JobInfo:
        return link.job_info(job.state.terms, job.state.status, self._name, call.caller)

    async def _show(self, call: Call, query: JobQuery) -> JobInfo:
        job = self._find(call)
        await job.changes.until(lambda: query.reached(job.state.status.state), query.wait_s)
        return self._view(call, job)

    async def _bid(self, call: Call, request: BidRequest) -> JobInfo:
        job = self._find(call)
        terms = job.state.terms
        permissions.check_may_bid(call.caller, terms, job.state.status)
        self._jobs.set_bid(job, link.make_bid(request, self._parts.session.now(), terms.bid))
        return self._view(call, job)

    async def _output(self, call: Call, query: OutputQuery) -> OutputPage:
        job, path = (
            self._jobs.known.get(call.job_id),
            f"{self._parts.folder}/{self._jobs.log_path(call.job_id)}",
        )
        if job and query.wait_s and logfile.size(path) <= query.offset:
            writes = job.writes
            self._parts.keeper.send(Watch(call.job_id, query.offset))
            await job.changes.until(lambda: job.writes != writes or job.state.status.finished, query.wait_s)
        # Judged before reading, so that `finished` never hides output written in between.
        finished = job is None or job.state.status.finished
        try:
            runs, offset, more = await asyncio.to_thread(logfile.read_page, path, query.offset)
        except ValueError:
            raise InvalidInput("That offset did not come from a page of this job's output.") from None
        pieces = [Output("stdout" if stream == logfile.STDOUT else "stderr", data) for stream, data in runs]
        return OutputPage(pieces, offset, more, finished and not more)
