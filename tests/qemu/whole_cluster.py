"""A whole `tycoon up` under systemd on cgroup v2. run.py runs this inside its virtual machine."""

import os
import sys
import time
from pathlib import Path

import pytest

from harness import BUSY, eventually, family, is_alive, kill, running_cluster, spinner, watch_cores
from tycoon_hostagent.drivers.cgroup import own_group

RATE = 3600
PATIENCE_S = 120
MOST_PROCESSES = 20


def groups_left():
    return list(Path("/sys/fs/cgroup").rglob("tycoon-*"))


@pytest.fixture(scope="module")
def host():
    with running_cluster("--cpus", "1", "--max-processes", str(MOST_PROCESSES)) as cluster:
        yield cluster
    eventually(lambda: not groups_left())


@pytest.fixture
def market(host):
    yield host.user(balance=1_000_000, income=0)
    host.cancel_all()
    assert host.client().hosts()[0].driver == "cgroup-v2"


def shares(jobs):
    eventually(lambda: all(job.show().cpu_s and job.show().reason is None for job in jobs), PATIENCE_S)
    time.sleep(1.5)  # A job that has just started first pays back its head start.
    cores = watch_cores(jobs, 3)
    points = [round(100 * part / sum(cores), 1) for part in cores]
    print("Shares:", points)
    return points


def group_of(job):
    return own_group(None, job.wait(PATIENCE_S, until="started").pid)


def hog(mib):
    return [sys.executable, "-I", "-S", "-c", f"held = b'x' * ({mib} << 20)"]


def test_doctor_finds_the_driver_and_leaves_no_group(host, market):
    before = set(Path("/sys/fs/cgroup").rglob("tycoon-probe-*"))
    report = host.cli("doctor", check=False).stdout.decode()
    assert "cgroup-v2 is active" in report, report
    eventually(lambda: set(Path("/sys/fs/cgroup").rglob("tycoon-probe-*")) == before)


def test_shares_follow_bids_and_are_charged(market):
    jobs = [market.submit(BUSY, bid=RATE * part) for part in (1, 2, 7)]
    assert shares(jobs) == pytest.approx([10, 20, 70], abs=2)
    for job, part in zip(jobs, (7, 2, 1), strict=True):
        job.set_bid(RATE * part)
    assert shares(jobs) == pytest.approx([70, 20, 10], abs=2)
    assert all(job.cancel().spent > 0 for job in jobs)


def test_child_over_the_memory_limit_ends_its_job_and_nothing_else(host, market):
    bystander, agent = market.submit(["sleep", "600"], mem="16M"), host.service("agent")["pid"]
    ended = market.submit(["sh", "-c", '"$@"; sleep 600', "-", *hog(100)], mem="64M").wait(PATIENCE_S)
    assert (ended.state, ended.reason) == ("failed", "out_of_memory")
    assert "limit of 64 MiB" in ended.detail
    assert market.submit(hog(30), mem="64M").wait(PATIENCE_S).state == "succeeded"
    assert (bystander.show().state, host.service("agent")["pid"]) == ("running", agent)


def test_cancel_kills_a_daemon_that_ignores_sigterm_and_removes_the_group(market):
    job = market.submit(["sh", "-c", "(setsid sh -c 'trap \"\" TERM; echo $$; sleep 600' &); sleep 600"])
    daemon, group = int(eventually(job.logs, PATIENCE_S)), group_of(job)
    job.cancel()
    assert job.wait(PATIENCE_S).state == "cancelled"
    assert (is_alive(daemon), group.exists()) == (False, False)


def test_frozen_job_is_thawed_when_its_agent_dies_and_can_be_cancelled_while_frozen(host, market):
    job = market.submit(["sleep", "600"])
    group = group_of(job)

    def is_frozen():
        return "frozen 1" in (group / "cgroup.events").read_text()

    (group / "cgroup.freeze").write_text("1")
    eventually(is_frozen)
    host.kill("agent")
    eventually(lambda: not is_frozen())
    host.cli("up")
    (group / "cgroup.freeze").write_text("1")
    job.cancel()
    assert job.wait(PATIENCE_S).state == "cancelled"


def test_process_cap_holds_and_its_owner_is_told(market):
    job = market.submit(["sh", "-c", "(for n in $(seq 40); do sleep 600 & done); exec sleep 600"])
    group = group_of(job)
    eventually(lambda: f"{MOST_PROCESSES} processes" in (job.show().detail or ""), PATIENCE_S)
    assert int((group / "pids.current").read_text()) <= MOST_PROCESSES
    assert job.show().state == "running"


def test_restarted_agent_adopts_its_jobs_and_starts_more(host, market, tmp_path):
    os.mkfifo(tmp_path / "gate")
    ending = market.submit(["sh", "-c", "cat gate; exit 3"], cwd=tmp_path)
    jobs = [market.submit(spinner(2), bid=RATE * part) for part in (1, 3)]
    shares(jobs)
    pids = [pid for job in jobs for pid in family(job.show().pid)]
    host.kill("agent")
    (tmp_path / "gate").write_text("kept\n")
    host.cli("up")
    assert (ending.wait(PATIENCE_S).exit_code, ending.logs()) == (3, "kept\n")
    jobs.append(market.submit(BUSY, bid=4 * RATE))
    assert shares(jobs) == pytest.approx([12.5, 37.5, 50], abs=2)
    host.cancel_all()
    assert not any(map(is_alive, pids))


def test_job_that_ends_with_no_agent_keeps_its_result_though_its_scope_is_gone(host, market, tmp_path):
    os.mkfifo(tmp_path / "gate")
    job = market.submit(["sh", "-c", "cat gate; exit 3"], cwd=tmp_path)
    group = group_of(job)
    host.kill("agent")
    (tmp_path / "gate").write_text("\n")
    eventually(lambda: not group.exists())
    host.cli("up")
    assert job.wait(PATIENCE_S).exit_code == 3


def test_agent_that_inherits_a_scope_without_its_keeper_still_has_a_driver(host, market):
    job = market.submit(["sleep", "600"])
    pid, keeper = job.wait(PATIENCE_S, until="started").pid, host.keeper()
    host.kill("agent")
    kill(keeper)
    host.cli("up")
    assert (job.wait(PATIENCE_S).reason, is_alive(pid)) == ("host_lost", False)
    jobs = [market.submit(BUSY, bid=RATE * part) for part in (1, 3)]
    assert shares(jobs) == pytest.approx([25, 75], abs=2)
    kill(host.keeper())
    assert [job.wait(PATIENCE_S).reason for job in jobs] == ["host_lost"] * 2
    assert market.submit(hog(100), mem="64M").wait(PATIENCE_S).reason == "out_of_memory"


def test_jobs_outlive_down_and_up(host, market):
    job = market.submit(["sleep", "600"])
    group = group_of(job)
    host.cli("down", "--keep-jobs")
    host.cli("up")
    assert (job.show().state, group_of(job)) == ("running", group)


def test_brief_tasks_share_a_parent_and_leave_nothing_to_the_next(market):
    code = "echo $TYCOON_TASK_ID $PPID; [ $TYCOON_TASK_ID != 50 ] || { sleep 600 >&- 2>&- & }"
    job = market.submit(["sh", "-c", code], array=range(60), throttle=1, inherit_env=False)
    assert job.wait(4 * PATIENCE_S).state == "succeeded"
    tasks, parents = zip(*map(str.split, job.logs().splitlines()), strict=True)
    print("Batches:", len(set(parents)))
    assert tasks == tuple(map(str, range(60)))
    assert len(set(parents)) < 60
    assert parents[50] != parents[51]
