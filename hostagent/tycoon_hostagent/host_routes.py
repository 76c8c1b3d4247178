"""The host's own routes. They need neither the broker nor the bank, so owners can always change a bid."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from tycoon_core import permissions, routes, tokens
from tycoon_core.errors import InvalidInput, NotFound
from tycoon_core.messages.accounts import PEOPLE, Member
from tycoon_core.messages.hosts import PricePoint, PricesQuery, Relink
from tycoon_core.messages.inputs import Input, Intake
from tycoon_core.messages.jobs import EndedLogsQuery, JobInfo, JobQuery, Output, OutputPage, OutputQuery
from tycoon_core.messages.specs import BidRequest
from tycoon_core.messages.status import Status, add_up, job_info
from tycoon_core.messages.terms import make_bid
from tycoon_core.service.web import Api, Call
from tycoon_hostagent import feeding, logfile
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.jobs import Jobs
from tycoon_hostagent.keeper.protocol import Watch
from tycoon_hostagent.parts import Parts


class HostRoutes:
    def __init__(self, name: str, parts: Parts, jobs: Jobs, relink: Callable[[str], None]) -> None:
        self._relink = relink
        self._name = name
        self._parts = parts
        self._jobs = jobs
        self._reading = WeakValueDictionary[int, asyncio.Lock]()

    def api(self) -> Api:
        api = Api(self._parts.session.name, self._parts.session.cluster, self._authenticate)
        api.add(routes.JOB, self._show, PEOPLE)
        api.add(routes.BID, self._bid, PEOPLE)
        api.add(routes.HOST_ADDRESSES, self._addresses, PEOPLE)
        api.add(routes.PRICES, self._prices, (*PEOPLE, "broker"))
        api.add(routes.OUTPUT, self._output, ("broker",))
        api.add(routes.ENDED_LOGS, self._ended_logs, ("broker",))
        api.add(routes.INPUT, self._input, ("broker",))
        api.add(routes.RELINK, self._move_link, ("broker",))
        return api

    async def _authenticate(self, token: str) -> Member:
        session = self._parts.session
        return tokens.authenticate(
            token, session.cluster, session.name, self._parts.host.members, session.now()
        )

    def _find(self, call: Call) -> list[HostJob]:
        """The job's attempts that are under way here, or else a plain job's last one."""
        attempts = self._jobs.roll.attempts_of(call.job_id)
        ended = [job for job in attempts[-1:] if job.state.terms.task is None]
        if found := [job for job in attempts if not job.state.status.finished] or ended:
            return found
        raise NotFound(
            f"Job {call.job_id} is not running on {self._name}.", "Ask the broker.", code="unknown_job"
        )

    def _view(self, call: Call, jobs: list[HostJob]) -> JobInfo:
        terms, status = jobs[0].state.terms, jobs[0].state.status
        if terms.task is None:
            info = job_info(terms, status, self._name, call.caller)
            info.attempt = terms.attempt
        else:  # This host knows only the tasks that it has now.
            status = add_up(Status(state="running"), [job.state.status for job in jobs])
            info = job_info(terms, status, None, call.caller)
            info.budget = None
        info.hosts = [self._name]
        return info

    async def _show(self, call: Call, query: JobQuery) -> JobInfo:
        jobs = self._find(call)
        await jobs[0].changes.until(lambda: query.reached(jobs[0].state.status.state), query.wait_s)
        return self._view(call, jobs)

    async def _bid(self, call: Call, request: BidRequest) -> JobInfo:
        jobs = self._find(call)
        terms = jobs[0].state.terms
        permissions.check_may_bid(call.caller, terms, jobs[0].state.status)
        if not request.is_plain:
            raise InvalidInput(
                "Only the broker steers a bid or raises a budget.", "At a host, bid a rate or an urgency."
            )
        await self._jobs.set_bid(jobs, make_bid(request, self._parts.session.now(), terms.bid))
        return self._view(call, jobs)

    async def _addresses(self, call: Call, _: None) -> dict[str, str]:
        return self._parts.host.peers

    async def _move_link(self, call: Call, request: Relink) -> Relink:
        self._relink(request.heads)
        return request

    async def _prices(self, call: Call, query: PricesQuery) -> list[PricePoint]:
        if call.http.match_info["name"] != self._name:
            raise NotFound(f"This is {self._name}, which knows only its own prices.", code="unknown_host")
        return self._jobs.floor.prices.points(self._parts.session.now(), query.since_s)

    async def _input(self, call: Call, piece: Input) -> Intake:
        for job in self._jobs.roll.attempts_of(call.job_id):
            if job.state.terms.feed in ("pipe", "pty") and not job.state.status.finished:
                return await feeding.feed(self._parts, job, piece)
        return Intake()

    async def _output(self, call: Call, query: OutputQuery) -> OutputPage:
        """One attempt's output."""
        wanted = (query.task, query.attempt or 1)
        path = self._log(call.job_id, *wanted)
        attempts = self._jobs.roll.attempts_of(call.job_id)
        job = next(
            (job for job in attempts if (job.state.terms.task, job.state.terms.attempt) == wanted), None
        )
        if job and query.wait_s and logfile.size(path) <= query.offset:
            writes = job.writes
            self._parts.keeper.send(Watch(job.key, query.offset))
            await job.changes.until(lambda: job.writes != writes or job.state.status.finished, query.wait_s)
        # Judged before reading, so that `finished` never hides output written in between.
        finished = job is None or job.state.status.finished
        try:
            (page,) = await self._read(call.job_id, [path], query.offset)
        except ValueError:
            raise InvalidInput("That offset did not come from a page of this job's output.") from None
        page.finished &= finished
        return page

    async def _ended_logs(self, call: Call, query: EndedLogsQuery) -> list[OutputPage]:
        return await self._read(call.job_id, [self._log(call.job_id, *each) for each in query.attempts], 0)

    def _log(self, job_id: int, task: int | None, attempt: int) -> str:
        return f"{self._parts.folder}/{logfile.log_path(job_id, task, attempt)}"

    async def _read(self, job_id: int, paths: list[str], offset: int) -> list[OutputPage]:
        # One call for a job at a time, so that its many readers are not all ahead of another job's one.
        async with self._reading.setdefault(job_id, asyncio.Lock()):
            return await asyncio.to_thread(lambda: [_page(path, offset) for path in paths])


def _page(path: str, offset: int) -> OutputPage:
    runs, offset, more = logfile.read_page(path, offset)
    pieces = [
        Output("stdout" if stream == logfile.STDOUT else "stderr", data, stream == logfile.GAP)
        for stream, data in runs
    ]
    return OutputPage(pieces, offset, more, not more)
