"""The broker's jobs and hosts in Redis. Only unfinished jobs are also kept in memory."""

from dataclasses import dataclass, field

import msgspec

from tycoon_core.errors import NotFound
from tycoon_core.messages.link import Offer, Status, Terms
from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Changes

FORMAT = 1
_PAGE = 1000
_EVERYONE = "*"
_encode = msgspec.msgpack.encode


class JobRecord(msgspec.Struct):
    """`epoch` is the host's when the job was sent there. `declined` holds the hosts that refused, and why."""

    terms: Terms
    status: Status
    host: str | None = None
    epoch: str | None = None
    declined: dict[str, str] = {}


@dataclass
class LiveJob:
    record: JobRecord
    payload: bytes | None
    """Encoded, which takes a fraction of the memory; None once the job has started."""
    host_revision: int = 0
    """The latest bid that the host has confirmed."""
    changes: Changes = field(default_factory=Changes)


_decode_job = msgspec.msgpack.Decoder(JobRecord).decode


class Records:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.live: dict[int, LiveJob] = {}
        self.last_id = 0

    async def load(self) -> dict[str, Offer]:
        """Read the unfinished jobs, and return the known hosts."""
        self.last_id = int(await self.store.read("GET", "last_id") or 0)
        ids = sorted(map(int, await self.store.read("SMEMBERS", "unfinished")))
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            payloads = await self.store.read("HMGET", "payloads", *page)
            for job_id, record, payload in zip(page, await self._fetch(page), payloads, strict=True):
                self.live[job_id] = LiveJob(record, payload)
        hosts = await self.store.read("HGETALL", "hosts")
        return {name.decode(): msgspec.msgpack.decode(offer, type=Offer) for name, offer in hosts.items()}

    def save_host(self, name: str, offer: Offer) -> None:
        self.store.write("HSET", "hosts", name, _encode(offer))

    def add(self, record: JobRecord, payload: bytes) -> LiveJob:
        """Enter the job whose id is `last_id + 1`. It is stored by the `save` that must follow."""
        self.last_id = job_id = record.terms.id
        job = self.live[job_id] = LiveJob(record, payload)
        self.store.write("SET", "last_id", job_id)
        self.store.write("SADD", "unfinished", job_id)
        self.store.write("HSET", "payloads", job_id, payload)
        return job

    def save(self, job: LiveJob) -> None:
        terms, status = job.record.terms, job.record.status
        self.store.write("HSET", "jobs", terms.id, _encode(job.record))
        if status.state != "pending" and job.payload is not None:
            job.payload = None
            self.store.write("HDEL", "payloads", terms.id)
        if status.finished:
            self.store.write("SREM", "unfinished", terms.id)
            for owner in (terms.owner, _EVERYONE):
                self.store.write("RPUSH", f"finished:{owner}", terms.id)
            self.store.then(lambda: self._drop(terms.id))
        job.changes.notify()

    def _drop(self, job_id: int) -> None:
        del self.live[job_id]

    async def find(self, job_id: int) -> LiveJob:
        """Any job. Changing a finished one has no effect."""
        if job := self.live.get(job_id):
            return job
        # A job submitted during the read would come back as a second copy of a live one.
        if job_id <= self.last_id and (stored := await self.store.read("HGET", "jobs", job_id)):
            return LiveJob(_decode_job(stored), None)
        raise NotFound(f"There is no job {job_id}.", "`tycoon jobs` lists yours.", code="unknown_job")

    async def last_finished(self, owner: str | None, count: int) -> list[JobRecord]:
        ids = await self.store.read("LRANGE", f"finished:{owner or _EVERYONE}", -count, -1) if count else []
        return await self._fetch(ids) if ids else []

    async def _fetch(self, ids: list[int]) -> list[JobRecord]:
        return [_decode_job(stored) for stored in await self.store.read("HMGET", "jobs", *ids)]
