"""Finished jobs leave nothing behind once they are old enough, and never go early."""

import asyncio
import random
import time
from pathlib import Path

import pytest

import tycoon
from harness import eventually, running_cluster
from keeping import Service, running_redis
from lab import Lab
from tycoon_broker import records, retention
from tycoon_broker.records import RERUN_DAYS, Records
from tycoon_broker.retention import Retention
from tycoon_core.bounds import DAY_S
from tycoon_core.messages.usage import MAX_DAYS

KEEP_S = 90 * DAY_S
FIXED_KEYS = {"format", "fence", "last_id", "hosts", "running_s:jobs", "rewritten_s", "usage_days"}
FIXED_KEYS |= {"deleted_up_to"}


@pytest.fixture(scope="module")
def server():
    with running_redis() as server:
        yield server


class Broker(Service):
    """The lab's broker, whose writes also go to Redis."""

    def __init__(self, server, keep_s=KEEP_S):
        super().__init__(server.url, keep_s)
        self.lab = Lab()

    async def load(self):
        self.records = Records(self.store, self.keep_s)
        await self.records.load()
        self.sweeper = self.lab.records.sweeper = self.records.sweeper
        self.drop = Retention(self.records, lambda: self.lab.now).drop
        self.lab.store.write, self.records.live = self.store.write, self.lab.records.live
        if not self.lab.hosts:
            self.lab.connect("a", cores=4)

    def run(self, state="succeeded", **options):
        job = self.lab.submit(**options)
        while not job.finished:
            self.lab.end(job, state)
        self.records.last_id = job.id
        return job

    async def finished(self, owner=None):
        await self.store.commit()
        return [job.id for job in await self.records.last_finished(owner, 1000)]


def test_old_jobs_of_every_kind_go_whole_and_young_ones_stay(server, monkeypatch):
    monkeypatch.setattr(retention, "_BATCH", 3)

    async def scenario():
        dice, kinds = random.Random(1), [{}, {"retries": 2}, {"array": "1-3"}, {"array": "0-1", "retries": 1}]
        async with Broker(server) as broker:
            ended = {}
            for day in range(0, 200, 25):
                for _ in range(7):
                    state, owner = dice.choice(["succeeded", "failed"]), dice.choice(["ada", "bob"])
                    ended[broker.run(state, owner=owner, **dice.choice(kinds)).id] = day, owner
                await broker.sweep(25 * DAY_S)
                young = {job: owner for job, (at, owner) in ended.items() if day + 25 - at < 90}
                assert await broker.finished() == list(young)
                assert await broker.finished("bob") == [job for job in young if young[job] == "bob"]
            await broker.sweep(KEEP_S)
            assert await broker.keys() - FIXED_KEYS == {"usage:1970-01-01"}
            broker.lab.now += DAY_S
            await broker.sweep(MAX_DAYS * DAY_S + 1)
            assert await broker.keys() <= FIXED_KEYS

    asyncio.run(scenario())


def test_unfinished_jobs_stay_and_one_that_waits_outlives_what_it_no_longer_waits_for(server):
    async def scenario():
        async with Broker(server) as broker:
            lab = broker.lab
            short, long = lab.submit(), lab.submit()
            waiting = lab.submit(after=[short.id, long.id])
            lab.end(short)
            await broker.sweep(10 * KEEP_S)
            restarted = Records(broker.store)
            await restarted.load()
            assert list(restarted.live) == [long.id, waiting.id]
            assert list(restarted.live[waiting.id].record.after) == [long.id]
            with pytest.raises(tycoon.NotFound, match="too old"):
                await restarted.find(short.id)
            restarted.last_id += 100  # As after a restore.
            with pytest.raises(tycoon.NotFound, match="There is no job"):
                await restarted.find(waiting.id + 1)

    asyncio.run(scenario())


def test_an_array_that_runs_again_ages_from_its_last_end(server):
    async def scenario():
        async with Broker(server) as broker:
            job = broker.run("failed", array="1-2")
            await broker.sweep(RERUN_DAYS * DAY_S - 60)
            broker.lab.broker.on_rerun(job, await broker.records.kept_for_rerun(job.id))
            broker.lab.store.sync()
            await broker.sweep(KEEP_S)
            while not job.finished:
                broker.lab.end(job, "failed")
            await broker.sweep(RERUN_DAYS * DAY_S + 1)
            assert await broker.records.kept_for_rerun(job.id) is None
            found = await broker.records.find(job.id, tasks=True)
            assert all(await broker.records.attempts(found, [(0, 1), (1, 2)]))
            await broker.sweep(KEEP_S)
            with pytest.raises(tycoon.NotFound, match="too old"):  # Rather than seem to have no output.
                await broker.records.attempts(found, [(0, 1)])

    asyncio.run(scenario())


@pytest.mark.parametrize(("jump_s", "keep_s"), [(730 * DAY_S, KEEP_S), (-730 * DAY_S, KEEP_S), (0, 0)])
def test_neither_a_clock_jump_nor_keeping_for_ever_deletes_a_job(server, monkeypatch, jump_s, keep_s):
    async def scenario():
        async with Broker(server, keep_s) as broker:
            broker.lab.now = time.time()
            first = broker.run("failed", array="1-2")
            broker.lab.now += jump_s
            monkeypatch.setattr(time, "time", lambda: broker.lab.now)
            await broker.sweep(60)
            second = broker.run()
            await broker.store.commit()
        async with broker:
            third = broker.run()
            await broker.sweep(60)
            assert await broker.records.kept_for_rerun(first.id)
            # Redis's own expiry follows its wall clock.
            assert {await broker.store.read("TTL", key) for key in await broker.keys()} == {-1}
            await broker.sweep(0 if keep_s else 9999 * DAY_S)
            assert await broker.finished() == [first.id, second.id, third.id]

    asyncio.run(scenario())


def test_the_first_formats_lists_keep_their_order_and_then_age(server, monkeypatch):
    monkeypatch.setattr(records, "_PAGE", 2)

    async def scenario():
        async with Broker(server) as broker:
            jobs = [broker.run(owner=owner) for owner in ["ada", "bob"] * 6][::-1]
            for job in jobs:
                for owner in (job.record.terms.owner, "*"):
                    broker.store.write("DEL", f"ended:{owner}")
                    broker.store.write("RPUSH", f"finished:{owner}", job.id)
            await broker.store.commit()
        async with broker:
            await broker.sweep(KEEP_S - 60)
            assert await broker.finished() == [job.id for job in jobs]
            assert await broker.finished("bob") == [job.id for job in jobs[::2]]
            await broker.sweep(60)
            assert await broker.keys() - FIXED_KEYS == {"usage:1970-01-01"}

    asyncio.run(scenario())


def test_a_deleted_environment_leaves_the_disk_within_a_day():
    def is_on_disk():
        try:
            return any(b"hunter2" in path.read_bytes() for path in Path(server.folder).glob("*/*aof*"))
        except FileNotFoundError:
            return True

    async def scenario():
        async with Broker(server) as broker:
            broker.run(env={"SECRET": "hunter2"})
            await broker.sweep(DAY_S / 2)
            assert is_on_disk()
        async with broker:
            await broker.sweep(DAY_S / 2)

    with running_redis() as server:
        asyncio.run(scenario())
        eventually(lambda: not is_on_disk())


def test_a_redis_that_forbids_rewriting_gets_one_warning_a_day(server, caplog):
    async def scenario():
        async with Broker(server) as broker:
            await broker.sweep(DAY_S)
            await broker.sweep(60)

    server.client.execute_command("ACL", "SETUSER", "default", "-bgrewriteaof")
    try:
        asyncio.run(scenario())
    finally:
        server.client.execute_command("ACL", "SETUSER", "default", "+bgrewriteaof")
    assert caplog.text.count("Deleted environments stay") == 1


def test_a_cluster_with_short_retention_forgets_jobs_and_entries_and_says_so():
    def refusal(call, *words, **options):
        try:
            call(*words, **options)
        except tycoon.TycoonError as error:
            return error

    with running_cluster("--cpus", "1", "--keep-records", "1s", "--keep-journal", "1s") as cluster:
        market, bob = cluster.client(), cluster.user(income=0, balance=0)
        first, job = market.transfer(bob.account, 5), market.submit(["true"])
        gone = eventually(lambda: refusal(market.show, job.id))
        assert (gone.code, market.jobs()) == ("job_too_old", [])
        assert "keeps finished jobs for 1s" in gone.hint
        assert refusal(market.show, job.id + 1).code == "unknown_job"
        late = refusal(market.submit, ["true"], after=[job.id])
        assert (late.code, "too old" in late.detail) == ("bad_dependency", True)
        eventually(lambda: market.audit().checkpoint >= first.entry)
        eventually(lambda: not bob.statement().lines)
        statement = bob.statement()
        assert (statement.earlier, statement.account.balance) == (5, 5)
        assert market.transfer(bob.account, 1).entry > first.entry
        assert market.audit().ok
