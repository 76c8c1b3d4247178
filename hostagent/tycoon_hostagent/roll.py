"""The attempts that this host knows, and what it tells the broker about them."""

import contextlib
import time
from collections.abc import Callable, Iterable

from tycoon_core.messages import link
from tycoon_core.messages.terms import job_of
from tycoon_hostagent import disk
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.keeper.protocol import Failure
from tycoon_hostagent.parts import Parts

_TRY_AGAIN_S = 2
_NO_ROOM, _NO_KEEPER = "short of disk space", "starting its job keeper"


class Roll:
    def __init__(self, parts: Parts, send: Callable[[link.FromHost], None]) -> None:
        self._parts, self.send = parts, send
        self._logs = f"{parts.folder}/logs"
        self._by_job: dict[int, dict[int, HostJob]] = {}
        self._declined_for: str | None = None
        self._no_room_until = 0.0
        self.price_micros = 0.0
        for state in parts.inherited:
            self.add(HostJob.of(state))
        parts.inherited.clear()

    def add(self, job: HostJob) -> None:
        self._by_job.setdefault(job.state.terms.id, {})[job.key] = job

    def remove(self, job: HostJob) -> None:
        del (siblings := self._by_job[job.state.terms.id])[job.key]
        if not siblings:
            del self._by_job[job.state.terms.id]
        self._parts.state.delete(job.state)

    def get(self, key: int) -> HostJob | None:
        return self._by_job.get(job_of(key), {}).get(key)

    def get_unfinished(self, key: int) -> HostJob | None:
        job = self.get(key)
        return None if job is None or job.state.status.finished else job

    def attempts_of(self, job_id: int) -> list[HostJob]:
        return list(self._by_job.get(job_id, {}).values())

    def all(self) -> list[HostJob]:
        return [job for siblings in self._by_job.values() for job in siblings.values()]

    def unfinished(self) -> list[HostJob]:
        return [job for job in self.all() if not job.state.status.finished]

    def report(self, jobs: Iterable[HostJob]) -> None:
        self.send(link.Reports(self.price_micros, [job.report() for job in jobs]))

    def present_trouble(self) -> str | None:
        if not self._parts.keeper.connected:
            return _NO_KEEPER
        with contextlib.suppress(FileNotFoundError):  # With its home deleted, the agent is about to end.
            if time.monotonic() < self._no_room_until or not disk.has_room(self._logs):
                return _NO_ROOM
        return None

    def trouble(self) -> str | None:
        """Why no new job is taken. A job's refusal shows here at least once, so that its end is news too."""
        declined_for, self._declined_for = self._declined_for, None
        return self.present_trouble() or declined_for

    def decline(self, job: HostJob, failure: Failure) -> None:
        self.remove(job)
        if failure.no_room:  # Perhaps on another disk than the one that is watched, such as that of /tmp.
            self._no_room_until = time.monotonic() + _TRY_AGAIN_S
            self.decline_for_now(job.key, _NO_ROOM)
        else:
            self.send(link.Declined(job.key, failure.detail))

    def decline_for_now(self, key: int, trouble: str) -> None:
        self._declined_for = trouble
        self.send(link.Declined(key, trouble, for_now=True))
