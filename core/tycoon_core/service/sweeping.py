"""Deleting what a service has kept in Redis long enough.

Redis's own expiry is of no use here: it follows the wall clock.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from tycoon_core.ages import RunningTime, sweep_every_s
from tycoon_core.errors import Unavailable

if TYPE_CHECKING:
    from tycoon_core.service.store import Store


class Sweeper:
    """One kind of data's retention, and the running time by which that data is stamped."""

    def __init__(self, store: "Store", name: str, keep_s: float) -> None:
        self._store = store
        self._key = f"running_s:{name}"
        self.keep_s = keep_s
        self.clock = RunningTime()

    async def load(self, latest_stamp_s: float = 0) -> None:
        """Call before stamping anything: a stamp from an unloaded clock would look old at once.

        Give the latest stamp if stamps must stay in order over a crash.
        """
        self.clock = RunningTime(max(float(await self._store.read("GET", self._key) or 0), latest_stamp_s))

    async def run(self, drop: Callable[[float], Awaitable[bool]]) -> None:
        """`drop` deletes a small batch of what is stamped up to a cutoff, and says whether more is due."""
        while True:
            await asyncio.sleep(sweep_every_s(self.keep_s))
            with contextlib.suppress(Unavailable):
                await self.sweep(drop)

    async def sweep(self, drop: Callable[[float], Awaitable[bool]]) -> None:
        more = True
        while more:
            self._store.check_writable()
            self._store.write("SET", self._key, self.clock.now_s())
            more = await drop(self.clock.cutoff_s(self.keep_s))
            await self._store.commit()
