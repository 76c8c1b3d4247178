"""Two heads on one Redis, and a Redis that fails over. Whatever was acknowledged is there once afterwards."""

import asyncio
import contextlib
import itertools
import os
import signal
import threading
from collections import Counter

import pytest
import redis

import tycoon
from harness import eventually, is_alive, running_cluster
from monitoring import failing, figure_comes, get, logged
from sentinel import replica_set
from tycoon_broker.rewriting import rewrite_files
from tycoon_core.service.vault import Deposed, Vault


@pytest.fixture(scope="module")
def replicas():
    with replica_set() as made:
        yield made


@pytest.fixture(scope="module")
def heads(replicas):
    with running_cluster("--cpus", "1", "--redis", replicas.url) as first:
        first.cli("backup", first.home / "lab.zip")
        second = first.guest()
        assert b"stands by" in second.cli("standby", first.home / "lab.zip", "--port", "0").stdout
        yield first, second


def states(head):
    services = head.json("status", check=False)["services"]
    return {each["state"] for each in services if each["name"] in ("bank", "broker")}


def pids(head):
    return [int((head.home / "run" / f"{name}.pid").read_text()) for name in ("bank", "broker")]


def leader_first(heads):
    """Once one head leads both services, and the first head's clients know of both."""
    for head in heads:
        head.cli("up")
    if states(heads[1]) != {"standby"}:
        heads[1].cli("down")
        heads[0].cli("up")
        heads[1].cli("up")
    heads[0].client().balance()
    return heads


@contextlib.contextmanager
def traffic(payer, payee):
    """Transfers and jobs, each tried once. Yields those that are acknowledged, and checks them at the end."""
    paid, submitted, done = [], {}, threading.Event()

    def keep_asking():
        for number in itertools.takewhile(lambda _: not done.wait(0.05), range(2000)):
            with contextlib.suppress(tycoon.Unavailable):
                payer.transfer(payee, 1, memo=str(number))
                paid.append(str(number))
            with contextlib.suppress(tycoon.Unavailable):
                submitted[str(number)] = payer.submit(["true"], name=str(number), bid=0).id

    def flows():
        counts = len(paid), len(submitted)
        eventually(lambda: len(paid) > counts[0] + 1 and len(submitted) > counts[1] + 1, 90)

    (thread := threading.Thread(target=keep_asking)).start()
    try:
        flows()
        yield flows
        flows()
    finally:
        done.set()
        thread.join()
    memos = Counter(line.memo for line in payer.statement(limit=10_000).lines if line.kind == "transfer")
    assert set(memos.values()) == {1}
    assert set(paid) <= memos.keys()
    assert payer.balance().balance == 5000 - len(memos)
    assert {payer.wait(job, 60).state for job in submitted.values()} == {"succeeded"}
    listed = [(job.name, job.id) for job in payer.jobs(finished=10_000)]
    assert len(dict(listed)) == len(listed)
    assert submitted.items() <= dict(listed).items()
    assert payer.audit().problems == []


def test_standby_takes_over_from_a_killed_head_and_its_jobs_run_on(heads):
    first, second = leader_first(heads)
    job = first.client().submit(["sleep", "600"])
    pid = job.wait(until="started").pid
    with traffic(first.user(income=0, balance=5000), first.client().account):
        first.kill("bank", "broker")
    assert (states(second), job.show().pid) == ({"up"}, pid)
    assert second.cli("doctor").stdout.count(b"answers") == 3
    assert first.json("show", str(job.id))["state"] == "running"  # A new process, which knows from the home.
    first.cli("up")
    eventually(lambda: states(first) == {"standby"})
    assert b"stands by" in first.cli("doctor", check=False).stdout
    assert (failing(first, "bank"), get(first, "bank", "/livez")[0]) == ({"leader"}, 200)
    figure_comes(first, "broker", 0, "tycoon_check", "leader")
    assert logged(second, "broker", event="takeover")
    assert (job.cancel().state, is_alive(pid)) == ("cancelled", False)


def test_frozen_head_is_replaced_and_stands_by_when_it_wakes(heads):
    first, second = leader_first(heads)
    with traffic(first.user(income=0, balance=5000), first.client().account) as flows:
        try:
            for pid in (frozen := pids(first)):
                os.kill(pid, signal.SIGSTOP)
            flows()
            assert second.client().submit(["true"]).wait(60).exit_code == 0
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)
        eventually(lambda: states(first) == {"standby"})
    assert pids(first) == frozen


def test_acknowledged_writes_outlive_the_loss_of_the_primary_and_a_replica_that_lags(heads, replicas):
    first, _ = leader_first(heads)
    lost = eventually(replicas.primary)
    lagging = next(server for server in replicas.servers if server != lost)
    with traffic(first.user(income=0, balance=5000), first.client().account) as flows:
        replicas.kill(lagging)
        flows()
        replicas.kill(lost)
        replicas.start(lagging)
    assert eventually(replicas.primary) not in (lost, lagging)
    replicas.start(lost)


def test_replicas_rewrite_their_files_with_the_primary(replicas):
    def rewrites():
        infos = [server.info() for server in replicas.servers]
        is_idle = all(info and not info["aof_rewrite_in_progress"] for info in infos)
        return is_idle and [info["aof_rewrites"] for info in infos]

    async def rewrite():
        vault = Vault(replicas.url, "test", "rewriting")
        await rewrite_files(vault.client)
        await vault.close()

    def all_have_rewritten():
        """Sentinel takes a moment to see that a replica is back."""
        asyncio.run(rewrite())
        return all(new > old for new, old in zip(eventually(rewrites), before, strict=True))

    eventually(replicas.is_whole, 60)
    before = eventually(rewrites)
    eventually(all_have_rewritten, 30)


def test_no_write_is_acknowledged_while_sentinel_promotes_a_replica_of_a_primary_that_is_up(heads, replicas):
    first, _ = leader_first(heads)
    eventually(replicas.is_whole, 60)
    old = eventually(replicas.primary)

    def fail_over():
        with contextlib.suppress(redis.ResponseError):  # It has yet to see a replica that it could promote.
            return replicas.sentinels[-1].ask("SENTINEL", "failover", "books")

    with traffic(first.user(income=0, balance=5000), first.client().account):
        eventually(fail_over, 60)
        eventually(lambda: replicas.primary() not in (old, None), 60)


def test_primary_that_has_been_replaced_is_neither_believed_nor_taken_for_a_loss(replicas):
    async def ask_too_old(vault):
        assert await vault.take_over(b"")
        await vault.apply(0, 1, [2, "INCR", vault.key("count")])
        await vault.client.set(vault.key("fence"), vault.me.fence(0))
        vault._server = vault._server._replace(replicas=3)  # As if its replicas had left for another.
        for attempt in (vault.ask("GET", vault.key("count")), vault.apply(1, 2, [])):
            with pytest.raises(tycoon.Unavailable, match="failing over"):
                await attempt
        await vault.close()

    asyncio.run(ask_too_old(Vault(replicas.url, "test", "replaced")))


def test_write_is_not_acknowledged_until_enough_replicas_have_it_and_then_applies_once(replicas):
    async def write():
        strict = Vault(f"{replicas.url}?replicas=3", "test", "strict")
        with pytest.raises(tycoon.Unavailable, match="of its replicas confirmed, and it takes 3"):
            await strict.take_over(b"")
        await strict.close()
        old, new = (Vault(replicas.url, "test", "twice") for _ in range(2))
        batch = [2, "INCR", old.key("count")]
        assert await old.take_over(b"")
        assert not await new.take_over(b"")
        for _ in range(2):
            await old.apply(0, 1, batch)
        assert await new.take_over(await new.ask("GET", new.key("fence")))
        with pytest.raises(Deposed):
            await old.apply(1, 2, batch)
        await new.ask("SET", new.key("fence"), old.me.fence(1))
        with pytest.raises(tycoon.Conflict, match="lost writes"):
            await new.apply(0, 1, batch)
        for vault in (old, new):
            await vault.close()

    asyncio.run(write())
    assert eventually(replicas.primary).ask("GET", "tycoon:test:twice:count") == b"1"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("?replicas=5", b"must reach 5"), ("?replica=1", b"no option 'replica'"), ("/x", b"whole numbers")],
)
def test_sentinel_url_that_cannot_keep_the_promise_is_refused(heads, replicas, ending, cause):
    refused = heads[0].guest().cli("up", "--port", "0", "--redis", replicas.url + ending, check=False)
    assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
