"""An idempotency key holds for as long as is promised, through restarts, and is then forgotten."""

import asyncio
import contextlib
import itertools
import time

from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.vault import Vault

KEEP_S = 0.3


@contextlib.asynccontextmanager
async def leading(url):
    vault, tasks = Vault(url, "keys", "test"), Supervisor()
    assert await vault.take_over(await vault.ask("GET", vault.key("fence")) or b"")
    tasks.start((store := Store(vault, KEEP_S)).run())
    yield store
    await tasks.end_all()
    await vault.close()


def test_key_is_kept_at_least_as_long_as_asked_and_not_for_ever(cluster):
    async def results():
        numbers, began = itertools.count(), time.monotonic()
        for _ in range(2):
            async with leading(url) as store:
                result = await store.once("key", b"", lambda: next(numbers), int)
        async with leading(url) as store, asyncio.timeout(60):
            while not result:
                await asyncio.sleep(0.01)
                result = await store.once("key", b"", lambda: next(numbers), int)
        return result, time.monotonic() - began

    url = cluster.service("redis")["url"]
    result, lasted_s = asyncio.run(results())
    assert result == 1
    assert lasted_s >= KEEP_S
