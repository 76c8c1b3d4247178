"""When a live broker does its upkeep. The larger the cluster, the further apart the rounds are."""

import asyncio
from collections.abc import Iterator

from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.host_links import HostLinks
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.slices import in_slices, sparingly
from tycoon_broker.upkeep import Upkeep, count_usage
from tycoon_core.service.tasks import Supervisor

_TICK_S = 0.5
_SAVE_S = 60
_USAGE_S = 300


class Rounds:
    def __init__(self, life: Lifecycle, upkeep: Upkeep, links: HostLinks, directory: DirectoryCopy) -> None:
        self._life, self._upkeep, self._links, self._directory = life, upkeep, links, directory

    def start(self, tasks: Supervisor) -> None:
        for work in (self._tick, self._follow_standings, self._make_passes, self._save, self._count_usage):
            tasks.start(work())

    async def _tick(self) -> None:
        def steps() -> Iterator[None]:
            yield from self._upkeep.tick()
            self._links.vetting.note_tenants()

        await asyncio.sleep(_TICK_S)
        while True:
            await sparingly(steps(), _TICK_S)

    async def _follow_standings(self) -> None:
        while True:
            await self._directory.refreshed.wait()
            self._directory.refreshed.clear()
            await sparingly(self._upkeep.follow_standings())

    async def _make_passes(self) -> None:
        """All the changes of one turn of the event loop share a pass over a long queue."""
        queue, wanted = self._life.queue, asyncio.Event()
        while True:
            queue.put_off = wanted.set
            await wanted.wait()
            wanted.clear()
            queue.put_off = None
            self._life.schedule()

    async def _save(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_S)
            self._life.records.save_averages()
            self._links.vetting.forget_tenants()

    async def _count_usage(self) -> None:
        while True:
            await asyncio.sleep(_USAGE_S)
            await in_slices(count_usage(self._life))
