"""Brings the broker's stored data to the present format.

Format 1 had one attempt at one task for each job, though its finished jobs need no change. Format 2 lacks
only followers. Everything is written in one batch with the new stamp, so a crash leaves either format whole.
"""

import msgspec

from tycoon_broker.jobs import Attempt, JobRecord
from tycoon_broker.records import FORMAT, Records
from tycoon_broker.tasks import TaskTable
from tycoon_core.messages.status import Status
from tycoon_core.service.store import Store


class _FirstFormat(JobRecord):
    epoch: str | None = None


async def upgrade(store: Store) -> None:
    if int(await store.read("GET", "format")) == 1:
        await _part_attempts_from_jobs(store)
    store.write("SET", "format", FORMAT)
    await store.commit()


async def _part_attempts_from_jobs(store: Store) -> None:
    placed = []
    for job_id in await store.read("SMEMBERS", "unfinished"):
        record = msgspec.msgpack.decode(await store.read("HGET", "jobs", job_id), type=_FirstFormat)
        if record.host:
            placed.append(record)
    for record in placed:
        terms, status, tasks = record.terms, record.status, TaskTable(1)
        attempt = Attempt(
            terms.id, 0, tasks.start(), 1, record.host or "", record.epoch or "", status, terms.budget_micros
        )
        Records(store).save_attempt(attempt)
        record.status, record.epoch = Status(started_at=status.started_at), None
        record.launches, record.row = 1, bytes(tasks.rows)
        store.write("HSET", "jobs", terms.id, msgspec.msgpack.encode(record))
