"""Services are killed outright and brought back. Jobs run once, and nothing that was promised is lost."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tycoon
from harness import eventually, is_alive, kill, running_cluster
from tycoon.home import Home
from tycoon_cli.cluster import lifecycle, settings


@pytest.fixture(scope="module")
def fragile_cluster():
    with running_cluster("--cpus", "1") as cluster:
        yield cluster


@pytest.fixture
def cluster(fragile_cluster):
    """Made whole again after each test."""
    yield fragile_cluster
    fragile_cluster.revive()
    fragile_cluster.cancel_all()
    assert fragile_cluster.client().audit().problems == []


class Gated:
    """A running job that notes each of its starts, and exits with code 3 when told to."""

    def __init__(self, client, folder, **options):
        self._folder = folder
        os.mkfifo(folder / "gate")
        script = "echo start >> starts; echo before; cat gate; exit 3"
        self.job = client.submit(["sh", "-c", script], cwd=folder, **options)
        self.started = self.job.wait(until="started")
        self.pid = self.started.pid
        eventually(self.job.logs)

    def release(self):
        (self._folder / "gate").write_text("after\n")
        eventually(lambda: not is_alive(self.pid))

    def check_ran_once(self):
        ended = self.job.wait(30)
        assert (ended.state, ended.exit_code, ended.pid) == ("failed", 3, self.pid)
        assert self.job.logs() == "before\nafter\n"
        assert (self._folder / "starts").read_text() == "start\n"
        return ended


def test_restarted_agent_can_cancel_the_job_it_adopted(cluster, market, tmp_path):
    gated = Gated(market, tmp_path)
    cluster.kill("agent")
    cluster.cli("up")
    assert (gated.job.show().state, is_alive(gated.pid)) == ("running", True)
    assert gated.job.cancel().state == "cancelled"
    assert not is_alive(gated.pid)


def test_what_is_asked_while_the_agent_is_down_happens_on_its_return(cluster, market, tmp_path):
    gated = Gated(market, tmp_path)
    cluster.kill("agent")
    eventually(lambda: market.hosts()[0].state == "down")
    assert gated.job.cancel().reason == "host_unreachable"
    waiting, withdrawn = market.submit(["echo", "hi"]), market.submit(["touch", tmp_path / "ran"])
    assert (waiting.show().reason, withdrawn.cancel().state) == ("no_host", "cancelled")
    cluster.cli("up")
    assert (gated.job.wait(30).state, is_alive(gated.pid)) == ("cancelled", False)
    assert (waiting.wait(30).exit_code, waiting.logs()) == (0, "hi\n")
    assert not (tmp_path / "ran").exists()


def test_job_that_ends_while_its_agent_is_down_keeps_its_result(cluster, tmp_path):
    client, agent = cluster.user(income=0, balance=100), cluster.service("agent")["pid"]
    keeper = cluster.keeper()
    gated = Gated(client, tmp_path)
    kill(agent)
    gated.release()
    eventually(lambda: not is_alive(keeper))
    cluster.cli("up")
    ended = gated.check_ran_once()
    assert ended.started_at == gated.started.started_at
    eventually(lambda: client.balance().held == 0)
    assert client.balance().balance == 100 - ended.spent


@pytest.mark.parametrize(
    "victims", [["broker"], ["bank"], ["redis"], ["redis", "bank", "broker", "agent"]], ids="+".join
)
def test_jobs_and_money_outlive_the_services(cluster, market, tmp_path, victims):
    client = cluster.user(income=0, balance=100)
    gated = Gated(client, tmp_path)
    client.transfer(market.account, 10)
    gated.job.set_bid(7)
    cluster.kill(*victims)
    gated.release()
    cluster.cli("up")
    assert gated.check_ran_once().bid == 7
    following = client.submit(["true"])
    assert (following.id, following.wait(30).exit_code) == (gated.job.id + 1, 0)
    eventually(lambda: client.balance().held == 0)
    assert client.balance().balance == 90


def test_waiting_jobs_and_keys_outlive_the_broker(cluster, market):
    cluster.kill("agent")
    job = market.submit(["sh", "-c", "echo $WORD"], env={"WORD": "kept"}, idempotency_key="queued")
    cluster.kill("broker")
    cluster.cli("up")
    assert (job.wait(30).exit_code, job.logs()) == (0, "kept\n")
    assert (
        market.submit(["sh", "-c", "echo $WORD"], env={"WORD": "kept"}, idempotency_key="queued").id == job.id
    )


def test_following_output_goes_on_through_a_restart(cluster, market, tmp_path):
    gated = Gated(market, tmp_path)
    pieces = gated.job.output(follow=True)
    assert next(pieces).data == b"before\n"
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, pieces)
        try:
            cluster.kill("broker", "agent")
        finally:
            cluster.cli("up")
            gated.release()
        assert [piece.data for piece in rest.result()] == [b"after\n"]


def test_nothing_is_accepted_while_redis_is_down(cluster, market):
    client = cluster.user(income=0, balance=100)
    cluster.kill("redis")
    for read in (client.jobs, client.audit):
        with pytest.raises(tycoon.Unavailable):
            read()
    with pytest.raises(tycoon.Unavailable):
        client.transfer(market.account, 1)
    with pytest.raises(tycoon.Unavailable):
        client.submit(["true"])
    cluster.cli("up")
    assert (client.balance().balance, client.jobs()) == (100, [])


def test_jobs_start_while_the_bank_is_down(cluster, market):
    cluster.kill("bank")
    assert market.submit(["true"]).wait(30).exit_code == 0


def test_broker_that_starts_without_the_bank_says_so_until_it_is_back(cluster, market):
    def refusal():
        with pytest.raises(tycoon.Unavailable) as refused:
            market.hosts()
        return refused.value.detail

    cluster.kill("broker", "bank")
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        home = Home(cluster.home)
        started = pool.submit(lifecycle._restore, home, settings.require(home), {"broker"}, stack)
        try:
            eventually(lambda: "until the bank answers" in refusal(), 60)
        finally:
            cluster.cli("up")
        started.result()
    assert market.submit(["true"]).wait(30).exit_code == 0


def test_bid_reaches_the_host_with_broker_and_bank_down(cluster, market, tmp_path):
    gated = Gated(market, tmp_path, bid=1)
    cluster.kill("broker", "bank")
    assert gated.job.set_bid(42).bid == 42
    cluster.kill("agent")
    cluster.cli("up")
    assert gated.job.show().bid == 42
    assert gated.job.set_bid(3).bid == 3


def test_killed_keeper_fails_its_jobs_leaves_nothing_and_is_replaced(cluster, market, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('sleep 600 & echo $$ $! "$0"; wait')
    job = market.submit(script=script)
    *pids, copy = eventually(job.logs).split()
    kill(cluster.keeper())
    ended = job.wait(30)
    assert (ended.state, ended.reason) == ("failed", "host_lost")
    assert not any(is_alive(pid) for pid in pids)
    assert not os.path.exists(os.path.dirname(copy))
    assert market.submit(["true"]).wait(30).exit_code == 0


def test_down_refuses_while_jobs_run_unless_told_what_to_do_with_them(cluster, market, tmp_path):
    gated = Gated(market, tmp_path)
    refused = cluster.cli("down", check=False)
    assert refused.returncode
    assert all(word in refused.stderr for word in (b"%d" % gated.job.id, b"--force", b"--keep-jobs"))
    assert gated.job.show().state == "running"

    cluster.cli("down", "--keep-jobs")
    assert is_alive(gated.pid)
    with pytest.raises(tycoon.Unavailable):
        gated.job.show()
    cluster.cli("up")
    assert gated.job.show().state == "running"

    cluster.cli("down", "--force")
    assert (is_alive(gated.pid), cluster.processes()) == (False, [])
    cluster.cli("up")
    assert gated.job.show().state == "cancelled"


def test_a_bid_that_a_hung_host_has_not_confirmed_says_so(own_cluster):
    job = own_cluster.client().submit(["sleep", "600"], bid=1)
    job.wait(until="started")
    agent = own_cluster.service("agent")["pid"]
    os.kill(agent, signal.SIGSTOP)
    try:
        assert job.set_bid(2).reason == "host_unreachable"
    finally:
        os.kill(agent, signal.SIGCONT)
    assert (job.show().bid, job.set_bid(3).reason) == (2, None)
