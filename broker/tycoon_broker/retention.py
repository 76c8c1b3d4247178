"""Deletes what the broker has kept long enough.

Only finished jobs are deleted, and no unfinished job waits for one of those: when a job ends, those that
waited for it either end too or strike it off, in the same batch of writes.
"""

from collections.abc import Callable

from tycoon_broker import usage
from tycoon_broker.records import ENDED, RERUN_DAYS, RERUNNABLE, Records
from tycoon_broker.rewriting import rewrite_files
from tycoon_core.bounds import DAY_S
from tycoon_core.messages.usage import MAX_DAYS

_BATCH = 100
_USAGE_DAYS = "usage_days"
_REWRITE_EVERY_S = DAY_S


class Retention:
    def __init__(self, records: Records, wall_clock: Callable[[], float]) -> None:
        """`wall_clock` only names the day whose usage is being counted."""
        self._records, self._store, self._sweeper = records, records.store, records.sweeper
        self._wall_clock = wall_clock

    async def run(self) -> None:
        await self._sweeper.run(self.drop)

    async def drop(self, cutoff_s: float) -> bool:
        records, store, clock = self._records, self._store, self._sweeper.clock
        store.write("ZADD", _USAGE_DAYS, clock.now_s(), usage.key_of(self._wall_clock()))
        async with records.changing_finished:
            await store.commit()  # An array that is being run again must have left the lists.
            if jobs := await self._due(ENDED, cutoff_s):
                await records.delete(list(map(int, jobs)))
            for job_id in (reruns := await self._due(RERUNNABLE, clock.cutoff_s(RERUN_DAYS * DAY_S))):
                records.drop_rerun(int(job_id))
            await store.commit()
        for day in (days := await self._due(_USAGE_DAYS, min(cutoff_s, clock.cutoff_s(MAX_DAYS * DAY_S)))):
            store.write("UNLINK", day.decode())
            store.write("ZREM", _USAGE_DAYS, day)
        if _BATCH in (len(jobs), len(reruns), len(days)):
            return True
        await self._rewrite_if_due()
        return False

    async def _due(self, key: str, cutoff_s: float) -> list[bytes]:
        return list(await self._store.read("ZRANGEBYSCORE", key, "-inf", repr(cutoff_s), "LIMIT", 0, _BATCH))

    async def _rewrite_if_due(self) -> None:
        """Of itself, Redis does so only when its file has doubled, which on a quiet cluster takes years."""
        store, now_s = self._store, self._sweeper.clock.now_s()
        is_due = now_s - float(await store.read("GET", "rewritten_s") or 0) >= _REWRITE_EVERY_S
        if is_due and await rewrite_files(store.redis):
            store.write("SET", "rewritten_s", now_s)
