"""The broker's jobs and hosts in Redis. Only unfinished jobs are also kept in memory."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import chain, groupby
from typing import TypeVar

import msgspec

from tycoon_broker import log_lines
from tycoon_broker.books import HostRules
from tycoon_broker.burdens import Burdens
from tycoon_broker.each_line import Lines
from tycoon_broker.habits import Habit
from tycoon_broker.jobs import Attempt, JobRecord, LiveJob, task_table
from tycoon_broker.news import News
from tycoon_broker.rents import GoingPrices
from tycoon_broker.tasks import ROW
from tycoon_core.errors import NotFound
from tycoon_core.messages.jobs import FINISHED
from tycoon_core.messages.link import Offer
from tycoon_core.service.store import Store
from tycoon_core.service.sweeping import Sweeper
from tycoon_core.units import format_duration

T = TypeVar("T")
FORMAT = 3
RERUN_DAYS = 30
ENDED = "ended:*"
"""Finished jobs, and below those that can be run again, each with the running time at which it ended."""
RERUNNABLE = "rerunnable"
_PAGE = 1000
_PIECE_BYTES = 256 << 10
_encode = msgspec.msgpack.encode
_decode_job = msgspec.msgpack.Decoder(JobRecord).decode
_decode_attempt = msgspec.msgpack.Decoder(Attempt).decode


class Records:
    def __init__(self, store: Store, keep_s: float = 0) -> None:
        self.store = store
        self.sweeper = Sweeper(store, "jobs", keep_s)
        self.changing_finished = asyncio.Lock()
        """Held from reading a finished job until it has been run again or deleted."""
        self.live: dict[int, LiveJob] = {}
        self.live_of: defaultdict[str, dict[int, LiveJob]] = defaultdict(dict)
        """The same, by owner."""
        self.burdens = Burdens()
        self.last_id = self._deleted_up_to = 0
        self.ended = dict.fromkeys(FINISHED, 0)
        """The jobs that have ended under this leader, by state."""
        self.offers: dict[str, Offer] = {}
        self.rules: dict[str, HostRules] = {}
        self.going_prices = GoingPrices()
        self.habits: dict[str, Habit] = {}
        self.news: News | None = None

    async def load(self) -> None:
        read = self.store.read
        await self._adopt_lists()
        latest = await read("ZRANGE", ENDED, -1, -1)
        await self.sweeper.load(float(await read("ZSCORE", ENDED, latest[0])) if latest else 0)
        self.last_id = int(await read("GET", "last_id") or 0)
        self._deleted_up_to = int(await read("GET", "deleted_up_to") or 0)
        ids = sorted(map(int, await read("SMEMBERS", "unfinished")))
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            payloads = await read("HMGET", "payloads", *page)
            for record, payload in zip(await self._fetch(page), payloads, strict=True):
                job = self.live[record.terms.id] = await self._with_tasks(record)
                job.payload = payload
                if job.is_array and (lines := await read("HGET", "lines", job.id)):
                    job.lines = Lines.unpack(lines)
                self.live_of[record.terms.owner][job.id] = job
                self.burdens.add(job)
        for attempt in (await self._table("attempts", Attempt)).values():
            self.live[attempt.job].add(attempt)
        for field, portion in (await self._table("portions", float)).items():
            job_id, host = field.split()
            self.live[int(job_id)].hosts[host].portion = portion
        if going := await read("GET", "going_prices"):
            self.going_prices = msgspec.msgpack.decode(going, type=GoingPrices)
        if habits := await read("GET", "habits"):
            self.habits = msgspec.msgpack.decode(habits, type=dict[str, Habit])
        self.offers, self.rules = await self._table("hosts", Offer), await self._table("rules", HostRules)

    async def _adopt_lists(self) -> None:
        """Format 1 listed finished jobs without stamps. They keep their order, and begin to age now."""
        while left := await self.store.read("LLEN", "finished:*"):
            ids = await self.store.read("LRANGE", "finished:*", 0, _PAGE - 1)
            stamped = defaultdict[str, list[float]](list)
            for at, record in enumerate(await self._fetch(ids)):
                for owner in (record.terms.owner, "*"):
                    stamped[owner] += ((at - left) * 1e-9, record.terms.id)
            for owner, pairs in stamped.items():
                self.store.write("ZADD", f"ended:{owner}", *pairs)
                if owner != "*":
                    self.store.write("UNLINK", f"finished:{owner}")
            self.store.write("LTRIM", "finished:*", len(ids), -1)
            await self.store.commit()

    async def _table(self, key: str, kind: type[T]) -> dict[str, T]:
        stored = await self.store.read("HGETALL", key)
        return {name.decode(): msgspec.msgpack.decode(data, type=kind) for name, data in stored.items()}

    async def _with_tasks(self, record: JobRecord) -> LiveJob:
        rows = await self.store.read("GET", f"tasks:{record.terms.id}") if record.plan.array else None
        return LiveJob(record, task_table(record, rows))

    def save_offer(self, host: str, offer: Offer | None) -> None:
        if offer is None:
            self.store.write("HDEL", "hosts", host)
        else:
            self.store.write("HSET", "hosts", host, _encode(offer))

    def save_averages(self) -> None:
        self.store.write("SET", "going_prices", _encode(self.going_prices))
        self.store.write("SET", "habits", _encode(self.habits))

    def save_rules(self, host: str, rules: HostRules) -> None:
        self.rules[host] = rules
        self.store.write("HSET", "rules", host, _encode(rules))

    def add(self, job: LiveJob) -> None:
        """Enter a new job, or an array that is run again. It is stored by the `save` that must follow."""
        assert job.payload is not None
        self.live[job.id], self.last_id = job, max(self.last_id, job.id)
        self.live_of[job.record.terms.owner][job.id] = job
        self.burdens.add(job)
        self.store.write("SET", "last_id", self.last_id)
        self.store.write("SADD", "unfinished", job.id)
        self.store.write("HSET", "payloads", job.id, job.payload)
        if job.lines:
            self.store.write("HSET", "lines", job.id, job.lines.packed)
        self.store.then(partial(log_lines.job_submitted, job.record, job.tasks.total))

    def reopen(self, job: LiveJob) -> None:
        self.add(job)
        self.drop_rerun(job.id, keep_upload=True)
        for key in _listings(job.record):
            self.store.write("ZREM", key, job.id)

    def save(self, job: LiveJob) -> None:
        if not job.is_array:
            job.record.row = bytes(job.tasks.rows)
        self.store.write("HSET", "jobs", job.id, _encode(job.record))
        job.changes.notify()
        if self.news:
            self.news.note(job.id, job.record.terms.owner, has_ended=job.finished)

    def save_tasks(self, job: LiveJob, *positions: int) -> None:
        """These tasks' rows, or with none all."""
        if not positions:
            self.store.write("SET", f"tasks:{job.id}", bytes(job.tasks.rows))
        elif job.is_array:
            for _, neighbours in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
                run = [position * ROW.size for _, position in neighbours]
                rows = bytes(job.tasks.rows[run[0] : run[-1] + ROW.size])
                self.store.write("SETRANGE", f"tasks:{job.id}", run[0], rows)

    def save_attempt(self, attempt: Attempt) -> None:
        self.store.write("HSET", "attempts", attempt.key, _encode(attempt))

    def save_portion(self, job: LiveJob, host: str) -> None:
        """A host that is away goes on bidding its portion, so a restarted broker must know it."""
        if presence := job.hosts.get(host):
            self.store.write("HSET", "portions", f"{job.id} {host}", _encode(float(presence.portion)))
        else:
            self.store.write("HDEL", "portions", f"{job.id} {host}")

    def close_attempt(self, attempt: Attempt, *, keep: bool) -> None:
        self.store.write("HDEL", "attempts", attempt.key)
        if keep:
            self.save_history([attempt])

    def save_history(self, ended: list[Attempt]) -> None:
        """Attempts of one job."""
        fields = ((b"%d.%d" % (attempt.position, attempt.number), _encode(attempt)) for attempt in ended)
        self.store.write("HSET", f"history:{ended[0].job}", *chain.from_iterable(fields))

    def save_upload(self, job: LiveJob, archive: bytes) -> None:
        """It is kept while the job can run or be run again, and only in Redis."""
        self.store.write("SET", f"upload:{job.id}", archive)

    async def upload(self, job_id: int, offset: int) -> bytes:
        return bytes(await self.store.read("GETRANGE", f"upload:{job_id}", offset, offset + _PIECE_BYTES - 1))

    def drop_payload(self, job: LiveJob) -> None:
        if job.payload is not None:
            job.payload = None
            self.store.write("HDEL", "payloads", job.id)

    def close(self, job: LiveJob) -> None:
        """Store a job that has just finished."""
        stamp = self.sweeper.clock.now_s()
        if job.is_array and not job.is_gang and job.record.status.state != "succeeded":
            kept = _encode((job.payload, job.lines.packed if job.lines else None))
            self.store.write("SET", f"rerun:{job.id}", kept)
            self.store.write("ZADD", RERUNNABLE, stamp, job.id)
        elif job.record.terms.upload_bytes:
            self.store.write("UNLINK", f"upload:{job.id}")
        if job.lines:
            self.store.write("HDEL", "lines", job.id)
        self.burdens.remove(job)
        self.drop_payload(job)
        self.save(job)
        self.store.write("SREM", "unfinished", job.id)
        for key in _listings(job.record):
            self.store.write("ZADD", key, stamp, job.id)
        self.store.then(lambda: self._drop(job))
        self.ended[job.record.status.state] += 1
        self.store.then(
            partial(log_lines.job_ended, job.record.terms, job.record.host, copy(job.record.status))
        )

    def _drop(self, job: LiveJob) -> None:
        if job.finished:
            self.live.pop(job.id, None)
            self.live_of[job.record.terms.owner].pop(job.id, None)

    def drop_rerun(self, job_id: int, *, keep_upload: bool = False) -> None:
        if not keep_upload:
            self.store.write("UNLINK", f"upload:{job_id}")
        self.store.write("UNLINK", f"rerun:{job_id}")
        self.store.write("ZREM", RERUNNABLE, job_id)

    async def delete(self, ids: list[int]) -> None:
        """Everything about these finished jobs. Hold `changing_finished`."""
        for record in await self._fetch(ids):
            job_id = record.terms.id
            self.store.write("ZREM", _listings(record)[0], job_id)
            # Redis frees a large array's history in the background.
            self.store.write("UNLINK", f"history:{job_id}")
            if record.plan.array or record.plan.request:
                self.store.write("UNLINK", f"tasks:{job_id}")
                self.drop_rerun(job_id)
        self._deleted_up_to = max(self._deleted_up_to, *ids)
        self.store.write("SET", "deleted_up_to", self._deleted_up_to)
        self.store.write("HDEL", "jobs", *ids)
        self.store.write("ZREM", ENDED, *ids)

    async def find(self, job_id: int, *, tasks: bool = False) -> LiveJob:
        """Any job. Changing a finished one has no effect, and it has its task table only if asked for."""
        if job := self.live.get(job_id):
            return job
        # A job submitted during the read would come back as a second copy of a live one.
        if job_id > self.last_id or not (stored := await self.store.read("HGET", "jobs", job_id)):
            raise self._missing(job_id)
        record = _decode_job(stored)
        if tasks and record.plan.array:
            job = await self._with_tasks(record)
            await self._check_kept(job_id)
        else:
            job = LiveJob(record, task_table(record))
        return self.live.get(job_id, job)

    async def _check_kept(self, job_id: int) -> None:
        """After reading part of a job: had it been deleted meanwhile, it would seem never to have run."""
        if job_id not in self.live and not await self.store.read("HEXISTS", "jobs", job_id):
            raise self._missing(job_id)

    def _missing(self, job_id: int) -> NotFound:
        if not 0 < job_id <= self._deleted_up_to:  # Not `last_id`: a restore skips ids.
            return NotFound(f"There is no job {job_id}.", "`tycoon jobs` lists yours.", code="unknown_job")
        keep_s = self.sweeper.keep_s
        return NotFound(
            f"Job {job_id} is too old: it has ended, and its record has been deleted.",
            f"This cluster keeps finished jobs for {format_duration(keep_s)}." if keep_s else "",
            code="job_too_old",
        )

    async def kept_for_rerun(self, job_id: int) -> tuple[bytes, bytes | None] | None:
        """The payload and the lines of an array that did not succeed."""
        kept = await self.store.read("GET", f"rerun:{job_id}")
        return kept and msgspec.msgpack.decode(kept, type=tuple[bytes, bytes | None])

    async def attempts(self, job: LiveJob, wanted: Sequence[tuple[int, int]]) -> list[Attempt | None]:
        """Attempts by position and number, whether under way or ended."""
        found = {(at, number): _in_memory(job, at, number) for at, number in wanted}
        if ended := [(at, number) for (at, number), attempt in found.items() if number and not attempt]:
            await self.store.commit()
            stored = await self.store.read("HMGET", f"history:{job.id}", *(f"{p}.{n}" for p, n in ended))
            if not all(stored):
                await self._check_kept(job.id)
            found.update(zip(ended, (data and _decode_attempt(data) for data in stored), strict=True))
        return [found[each] for each in wanted]

    async def last_finished(self, owner: str | None, count: int) -> list[LiveJob]:
        ids = await self.store.read("ZRANGE", f"ended:{owner or '*'}", -count, -1) if count else []
        return await self.finished(ids)

    async def finished(self, ids: list[int]) -> list[LiveJob]:
        """Without their task tables, and without those that have been deleted."""
        return [LiveJob(record, task_table(record)) for record in (await self._fetch(ids) if ids else [])]

    async def _fetch(self, ids: list[int]) -> list[JobRecord]:
        return [_decode_job(stored) for stored in await self.store.read("HMGET", "jobs", *ids) if stored]


def _listings(record: JobRecord) -> tuple[str, str]:
    return f"ended:{record.terms.owner}", ENDED


def _in_memory(job: LiveJob, position: int, number: int) -> Attempt | None:
    """A plain job's only attempt has no history: the job's own record tells all."""
    if (attempt := job.attempts.get(position)) and attempt.number == number:
        return attempt
    record = job.record
    if job.finished and record.host and number == 1 == job.tasks.attempt(0):
        return Attempt(job.id, 0, 0, 1, record.host, "", record.status)
    return None
