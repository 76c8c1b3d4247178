"""Jobs over several real agents: in network namespaces with TLS, or on loopback."""

import contextlib
import subprocess

import pytest

import tycoon
from harness import BUSY, eventually, is_alive, running_cluster, watch_cores
from network import machines


def state_of(cluster, host):
    return next((each["state"] for each in cluster.json("hosts") if each["name"] == host), "dropped")


@contextlib.contextmanager
def running_pair():
    """Hosts `left` and `right` of one core each; the head itself takes no jobs."""
    with running_cluster("--cpus", "1") as head:
        head.client().drain(head.client().hosts()[0].name)
        head.left = head.join("left", "--cpus", "1", "--label", "rack=r1")
        head.right = head.join("right", "--cpus", "1", "--dedicated", "vision", "--allow", "*")
        yield head


@pytest.fixture(scope="module")
def shared_pair():
    with running_pair() as head:
        yield head


@pytest.fixture
def pair(shared_pair):
    """Made whole again after each test."""
    yield shared_pair
    market = shared_pair.client()
    shared_pair.cli("up", "--host-timeout", "default")
    shared_pair.left.revive()
    eventually(lambda: [market.host(name).state for name in ("left", "right")] == ["up", "up"])
    shared_pair.cancel_all()
    assert market.audit().problems == []


@pytest.mark.measures
def test_laptop_bids_at_a_host_it_never_saw_while_broker_and_bank_are_down_and_the_books_catch_up():
    with (
        machines(3) as (first, server, desk),
        running_cluster("--listen", first.address, prefix=first.prefix) as head,
    ):
        alice, bob = (head.login(name, prefix=desk.prefix) for name in ("alice", "bob"))
        head.join("node", "--cpus", "1", prefix=server.prefix)
        ids = {
            user: user.cli("submit", "--bid", "300", "--require", "host=node", "--", *BUSY).stdout.strip()
            for user in (alice, bob)
        }
        pids = [eventually(lambda: user.json("show", job)["pid"]) for user, job in ids.items()]  # noqa: B023
        eventually(lambda: all(user.json("balance")["held"] for user in ids))
        (alice.home / "hosts.json").unlink()
        # The head's agent is the one host that she knows, and it stores the others' addresses.
        stored = (head.home / "agent" / "state.sqlite-wal").read_bytes
        eventually(lambda: f"https://{server.address}".encode() in stored())
        head.kill("broker", "bank")

        assert alice.json("bid", ids[alice], "900")["paid_cores"] == pytest.approx(0.75, abs=0.01)
        used = watch_cores(pids, 2)
        assert used[0] / sum(used) == pytest.approx(0.75, abs=0.04)

        head.cli("up")
        eventually(lambda: alice.json("show", ids[alice])["bid"] == 900)
        for user, job in ids.items():
            user.cli("cancel", job)
            charged = -sum(
                line["credits"] for line in user.json("statement")["lines"] if line["kind"] == "job"
            )
            assert charged == pytest.approx(user.json("show", job)["spent"], abs=1e-6)
        assert alice.json("show", ids[alice])["spent"] > 900 * 2 / 3600 * 0.9


def test_host_cut_off_is_dropped_and_on_its_return_is_reconciled(tmp_path):
    def cable(state):
        subprocess.run([*server.prefix, "ip", "link", "set", "eth0", state], check=True)

    with (
        machines(2) as (first, server),
        running_cluster("--listen", first.address, prefix=first.prefix) as head,
    ):
        head.join("far", prefix=server.prefix)
        script = "echo begun; while [ ! -e go ]; do sleep 0.05; done; exit 5"
        job = head.cli(
            "submit", "--require", "host=far", "--", "sh", "-c", script, cwd=tmp_path
        ).stdout.strip()
        pid = eventually(lambda: head.json("show", job)["pid"])
        cable("down")
        (tmp_path / "go").touch()
        eventually(lambda: state_of(head, "far") == "down", 30, every_s=1)
        assert not is_alive(pid)
        assert b"far has been silent" in head.cli("why", job).stdout
        cable("up")
        assert head.cli("wait", job, "--timeout", "60s", check=False).returncode == 5
        assert (head.cli("logs", job).stdout, head.json("show", job)["attempt"]) == (b"begun\n", 1)


def test_jobs_go_by_label_and_dedication_and_an_array_bid_reaches_each_of_its_hosts(pair):
    market = pair.client()
    assert market.submit(["true"], prefer="dedicated").wait().host == "left"
    assert market.submit(["true"], prefer={"!rack": 20}, tolerate="vision").wait().host == "right"
    assert market.host("left").labels.keys() >= {"arch", "os", "mem", "cores", "kernel", "rack"}
    with pytest.raises(tycoon.Forbidden):
        pair.user().change_host("left", labels={"rack": "r2"})
    sweep = market.submit(BUSY, array="1-9", tolerate="vision", spread="host", bid=10)
    eventually(lambda: [task.pid for task in sweep.tasks("running")].count(None) == 0)
    pair.kill("broker")
    assert sorted(sweep.set_bid(70).hosts) == ["left", "right"]
    pair.cli("up")
    eventually(lambda: sweep.show().bid == 70)
    assert sweep.show().tasks.running == 2


def test_drained_host_finishes_its_jobs_and_a_forced_drain_moves_those_with_retries(pair):
    market = pair.client()
    moving = market.submit(["sleep", "60"], retries=1, tolerate="vision", prefer="rack")
    staying = market.submit(["sleep", "60"])
    pids = [job.wait(until="started").pid for job in (moving, staying)]
    pair.cli("drain", "left")
    waiting = market.submit(["true"])
    assert [(each.code, each.hosts) for each in waiting.why().obstacles] == [
        ("draining", 2),
        ("dedicated", 1),
    ]
    assert all(map(is_alive, pids))
    pair.cli("drain", "left", "--force")
    assert (staying.wait().reason, moving.wait(until="started").host) == ("host_lost", "right")
    assert not any(map(is_alive, pids))
    pair.cli("drain", "left", "--undo")
    assert waiting.wait().state == "succeeded"


def test_silent_hosts_job_is_retried_elsewhere_and_its_old_attempt_stopped_on_return(pair):
    pair.cli("up", "--host-timeout", "2s")
    eventually(lambda: state_of(pair, "left") == "up")
    script = "echo $TYCOON_ATTEMPT; [ $TYCOON_ATTEMPT = 2 ] || sleep 60"
    job = pair.client().submit(["sh", "-c", script], retries=1, tolerate="vision", prefer="rack")
    first = job.wait(until="started")
    pair.left.kill("agent")
    eventually(lambda: state_of(pair, "left") != "up")
    assert b"".join(piece.data for piece in job.output(follow=True)) == b"2\n"
    assert (first.host, job.wait().host, state_of(pair, "left")) == ("left", "right", "dropped")
    pair.left.cli("up")
    eventually(lambda: not is_alive(first.pid))
    assert job.logs(attempt=1) == "1\n"


def test_revoked_host_is_cut_off_and_its_jobs_fail():
    with running_pair() as pair:
        job = pair.client().submit(["sleep", "60"])
        pid = job.wait(until="started").pid
        pair.cli("revoke", "--host", "left")
        assert (job.wait(10).reason, state_of(pair, "left")) == ("host_lost", "dropped")
        eventually(lambda: not is_alive(pid))


def test_logs_of_an_array_give_what_can_be_reached_and_name_the_rest(pair):
    job = pair.client().submit(["sh", "-c", "echo $TYCOON_TASK_ID"], array="1-9", tolerate="vision")
    job.wait()
    pair.left.cli("down")
    eventually(lambda: state_of(pair, "left") == "down")
    done = pair.cli("logs", str(job.id), check=False)
    assert [int(word) for word in done.stdout.split()] == [t.task for t in job.tasks() if t.host == "right"]
    assert (done.returncode, b"on a host that is away" in done.stderr) == (1, True)
    assert b"already" in pair.guest().cli("join", pair.invite("--host"), "--name", "LEFT", check=False).stderr


def test_forced_down_of_a_joined_host_stops_its_jobs_and_it_returns_undrained(pair):
    job = pair.client().submit(["sleep", "60"])
    job.wait(until="started")
    assert pair.left.cli("down", check=False).returncode == 1
    pair.left.cli("down", "--force")
    assert job.wait(10).reason == "host_lost"
    pair.left.cli("up")
    assert state_of(pair, "left") == "up"
