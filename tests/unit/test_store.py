"""A store's batches and waits, on a Redis that the tests hold up."""

import asyncio

import pytest

from tycoon_core.errors import Unavailable
from tycoon_core.service import store as stores
from tycoon_core.service.store import Store
from tycoon_core.service.used_keys import _Filter


class Vault:
    client = open = None
    key = staticmethod(str)

    def __init__(self):
        self.batches, self.syncs = [], asyncio.Semaphore(0)

    async def apply(self, durable, reaches, batch):
        await self.syncs.acquire()
        self.batches.append(batch)


def run(scenario):
    async def with_store():
        store = Store(vault := Vault())
        flushing = asyncio.create_task(store._flush())
        await scenario(store, vault)
        flushing.cancel()

    asyncio.run(with_store())


def test_commit_waits_for_what_a_later_writer_writes_and_that_is_called_once():
    async def scenario(store, vault):
        def writer():
            store.write_fields("books", {"ada": 1, "bob": 2})

        store.write_later(writer)
        store.write_later(writer)
        vault.syncs.release()
        await store.commit()
        assert vault.batches == [[6, "HSET", "books", "ada", 1, "bob", 2]]

    run(scenario)


def test_each_commit_gives_up_in_time_and_the_writes_still_apply(monkeypatch):
    monkeypatch.setattr(stores, "_COMMIT_TIMEOUT_S", 0.001)

    async def scenario(store, vault):
        for key in "ab":
            store.write("SET", key, 1)
            with pytest.raises(Unavailable, match="not confirmed"):
                await store.commit()
        monkeypatch.undo()
        abandoned = asyncio.create_task(store.commit())
        await asyncio.sleep(0)
        abandoned.cancel()
        vault.syncs.release()
        vault.syncs.release()
        await store.commit()
        assert vault.batches == [[3, "SET", "a", 1], [3, "SET", "b", 1]]

    run(scenario)


def test_filter_knows_every_used_key_and_few_others_however_many_there_are(monkeypatch):
    monkeypatch.setattr(_Filter, "_FIRST_WORDS", 256)
    used = _Filter()
    used.complete = True
    for number in range(20_000):
        used.add(f"used {number}")
    assert all(used.may_hold(f"used {number}") for number in range(20_000))
    assert sum(used.may_hold(f"new {number}") for number in range(20_000)) < 600
