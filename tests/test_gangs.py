"""Jobs of several ranks, on real agents."""

import sys

import pytest

from harness import BUSY, eventually, is_alive, running_cluster

MEET = """
import os, socket, time
env, rank = os.environ, int(os.environ["PET_NODE_RANK"])
place = (env["PET_MASTER_ADDR"], int(env["PET_MASTER_PORT"]))
if rank == 0:
    server = socket.create_server(place)
    heard = sorted(server.accept()[0].recv(9).decode() for _ in range(int(env["PET_NNODES"]) - 1))
    print(*heard, env["PET_NPROC_PER_NODE"], "SLURM_NTASKS" in env)
else:
    while (peer := socket.socket()).connect_ex(place):
        time.sleep(0.02)
    peer.send(env["TYCOON_RANK"].encode())
"""


@pytest.fixture(scope="module")
def three_hosts():
    with running_cluster("--cpus", "1", "--mem", "512M") as head:
        head.hosts = {name: head.join(name, "--cpus", "1", "--mem", "512M") for name in ("n1", "n2")}
        yield head


@pytest.fixture
def lab(three_hosts):
    yield three_hosts
    three_hosts.cancel_all()


def pids_of(job):
    return eventually(lambda: all(pids := [task.pid for task in job.tasks()]) and pids)


def test_ranks_meet_at_the_address_and_port_that_torchrun_reads_and_two_gangs_get_different_ports(lab):
    jobs = [lab.client().submit([sys.executable, "-IS", "-c", MEET], nodes=3) for _ in range(2)]
    for job in jobs:
        assert (job.wait(30).state, job.logs()) == ("succeeded", "1 2 1 False\n")
        assert len({task.host for task in job.tasks()}) == 3


def test_rank_that_exits_1_is_named_as_the_cause_and_the_others_show_as_stopped(lab):
    script = "[ $TYCOON_RANK = 1 ] && { sleep 0.3; exit 1; }; sleep 60"
    done = lab.cli("run", "--nodes", "3", "--", "sh", "-c", script, check=False)
    job = lab.client().jobs()[-1]
    assert (done.returncode, job.state, job.reason) == (1, "failed", "exit_code")
    assert b"Rank 1 failed first" in done.stderr
    ranks = lab.client().tasks(job.id)
    assert [rank.reason for rank in ranks] == ["stopped", "exit_code", "stopped"]
    assert not any(is_alive(rank.pid) for rank in ranks)


def test_retry_starts_all_ranks_again_and_run_shows_each_attempt(lab, tmp_path):
    script = (
        "echo $TYCOON_RANK.$TYCOON_ATTEMPT; touch said$TYCOON_RANK; "
        "until [ -e said0 ]; do sleep 0.02; done; sleep 0.3; [ $TYCOON_RANK$TYCOON_ATTEMPT != 11 ]"
    )
    done = lab.cli("run", "--nodes", "2", "--retries", "1", "--", "sh", "-c", script, cwd=tmp_path)
    assert done.stdout.split() == [b"0.1", b"0.2", b"1.1", b"1.2"]


def test_no_rank_starts_until_all_can_and_waiting_gangs_take_turns(lab, tmp_path):
    market = lab.client()
    blocker = market.submit(["sleep", "60"], mem="400M", require="host=n2")
    gangs = [
        market.submit(["sh", "-c", "echo $TYCOON_JOB_ID >> ran"], nodes=3, mem="400M", cwd=tmp_path)
        for _ in range(2)
    ]
    assert [(each.code, each.hosts) for each in gangs[0].why().obstacles] == [("ready", 2), ("mem_held", 1)]
    eventually(lambda: blocker.show().rent)
    assert not (tmp_path / "ran").exists()
    blocker.cancel()
    assert [job.wait(20).state for job in gangs] == ["succeeded"] * 2
    assert (tmp_path / "ran").read_text().split() == [str(job.id) for job in gangs for _ in range(3)]


def test_account_that_a_host_cannot_run_starts_no_rank(lab):
    info = lab.user(unix_user="nobody-by-this-name").submit(["true"], nodes=2).wait(20)
    assert (info.reason, info.started_at, "Unix user" in info.detail) == ("launch_failed", None, True)


def test_ranks_get_even_shares_from_hosts_of_unequal_price(lab):
    for name, bid in {"n1": 10, "n2": 90}.items():
        lab.user().submit(BUSY, bid=bid, require=f"host={name}")
    gang = lab.user().submit(BUSY, nodes=2, bid=100, require="host in (n1,n2)")

    def paid():
        return [host.price for host in lab.client().hosts() if host.name in lab.hosts]

    # At half a core each, the prices are twice the rivals' bids.
    eventually(lambda: paid() == pytest.approx([20, 180], rel=0.03))
    assert gang.show().paid_cores == pytest.approx(1, abs=0.03)


def test_gang_outlives_its_broker_and_a_lost_rank_ends_it(lab):
    gang = lab.client().submit(["sleep", "60"], nodes=2, require="host in (n1,n2)")
    pids = pids_of(gang)
    lab.kill("broker")
    lab.cli("up")
    eventually(lambda: gang.show().reason is None)
    assert all(map(is_alive, pids))
    lab.cli("drain", "n1", "--force")
    lab.cli("drain", "n1", "--undo")
    assert (gang.wait(20).reason, any(map(is_alive, pids))) == ("host_lost", False)
