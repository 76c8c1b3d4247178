"""The broker's routes for what goes into jobs. It passes standard input on, and keeps none of it."""

from collections.abc import Awaitable, Callable

import msgspec

from tycoon_broker.lifecycle import Lifecycle
from tycoon_core import permissions, routes, tokens
from tycoon_core.errors import Conflict, Forbidden, NotFound
from tycoon_core.messages.accounts import PEOPLE
from tycoon_core.messages.inputs import Input, Intake, Upload, UploadQuery
from tycoon_core.service.web import Api, Call


class InputRoutes:
    def __init__(self, life: Lifecycle, send: Callable[[str, int, Input], Awaitable[Intake]]) -> None:
        """`send` passes a piece of a job's input to a host."""
        self._life, self._records = life, life.records
        self._send = send

    def add_to(self, api: Api) -> None:
        api.add(routes.INPUT, self._input, PEOPLE)
        api.add(routes.UPLOAD, self._upload, ("host",))

    async def _input(self, call: Call, piece: Input) -> Intake:
        job = await self._records.find(call.job_id)
        permissions.check_may_spend(call.caller, job.record.terms, "write to it")
        if not job.finished and job.record.terms.feed not in ("pipe", "pty"):
            raise Conflict(f"Job {job.id} was not submitted with a pipe or a terminal.", code="no_input")

        def host() -> str | None:
            attempt = job.attempts.get(0) if job.state == "running" else None
            return attempt.host if attempt and attempt.host in self._life.links else None

        if not host():
            await job.changes.until(lambda: job.finished or host(), piece.wait_s)
            piece = msgspec.structs.replace(piece, wait_s=0)  # One call waits once.
        return await self._send(name, job.id, piece) if (name := host()) else Intake(closed=job.finished)

    async def _upload(self, call: Call, query: UploadQuery) -> Upload:
        job = self._records.live.get(call.job_id)
        if job is None or call.caller.name not in map(tokens.host_principal, job.hosts):
            raise Forbidden(f"Only a host that has been given job {call.job_id} may fetch its folder.")
        if not job.record.terms.upload_bytes:
            raise NotFound(f"Job {job.id} has no uploaded folder.", code="no_upload")
        return Upload(await self._records.upload(job.id, query.offset))
