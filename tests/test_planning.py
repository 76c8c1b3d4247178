"""Requests on a live cluster with one fast and one slow host."""

import os
import signal
import subprocess

import pytest

import tycoon
from harness import eventually, is_alive, kill, running_cluster
from tycoon import AllOf, Hosts, OneOf

EITHER = {"kind=fast": "1h", "kind=slow": "3h"}
SIZE = {"mem": "400M"}


@pytest.fixture(scope="module")
def two_hosts():
    with running_cluster("--cpus", "1", "--mem", "512M", "--label", "kind=fast") as head:
        head.join("slow", "--cpus", "1", "--mem", "512M", "--label", "kind=slow")
        head.fast = next(host.name for host in head.client().hosts() if host.name != "slow")
        yield head


@pytest.fixture
def lab(two_hosts):
    yield two_hosts
    two_hosts.cancel_all()


def hold_fast(lab, time):
    holder = lab.client().submit(["sleep", "600"], require="kind=fast", time=time, **SIZE)
    holder.wait(until="started")
    return holder


def plan_of(job):
    return eventually(lambda: job.show().plan, 30)


def solver_pid(lab):
    found = subprocess.run(
        ["pgrep", "-P", str(lab.service("broker")["pid"])], capture_output=True, check=False
    )
    return int(found.stdout)


def test_job_waits_for_the_fast_host_when_that_meets_its_deadline(lab):
    holder = hold_fast(lab, "30m")
    words = ["--on", "kind=fast", "1h", "--on", "kind=slow", "3h", "--deadline", "2h", "--mem", "400M"]
    assert b"met" in (quoted := lab.cli("quote", *words).stdout)
    assert b"cannot" not in quoted
    job = lab.client().job(int(lab.cli("submit", *words, "--", "true").stdout))
    plan = plan_of(job)
    assert (plan.hosts, plan.meets_deadline) == ([lab.fast], True)
    assert plan.finish_at - plan.start_at == pytest.approx(3600)
    assert f"planned to start on {lab.fast} in " in lab.cli("why", str(job.id)).stdout.decode()
    holder.cancel()
    assert (job.wait(30).state, job.show().host) == ("succeeded", lab.fast)


def test_job_falls_back_to_the_slow_host_when_waiting_would_miss_its_deadline(lab):
    holder = hold_fast(lab, "3h")
    done = lab.client().submit(["true"], on=EITHER, deadline="3h30m", **SIZE).wait(30)
    assert (done.state, done.host, done.time_s) == ("succeeded", "slow", 3 * 3600)
    assert holder.show().state == "running"


def test_quote_and_why_say_when_a_deadline_cannot_be_met(lab):
    hold_fast(lab, "30m")
    lines = lab.client().quote(on=EITHER, deadline="1h10m", bid=5, **SIZE)
    assert [(line.meets_deadline, line.plan.hosts) for line in lines] == [(False, [lab.fast])] * 5
    job = lab.client().submit(["true"], on=EITHER, deadline="1h10m", **SIZE)
    plan_of(job)
    assert "deadline cannot be met" in job.why().lines[0]


def test_estimate_that_is_far_too_low_kills_nothing_and_moves_the_job_that_waits(lab):
    market = lab.client()
    overrunning = market.submit(["sleep", "600"], on={"kind=fast": 0.5}, **SIZE)
    overrunning.wait(30, until="started")
    waiting = market.submit(["true"], on={"kind=fast": 1, "kind=slow": 3}, **SIZE)
    assert waiting.wait(30).host == "slow"
    assert overrunning.show().state == "running"


def test_job_file_runs_a_combination_as_a_gang_with_its_ranks_in_order(lab, tmp_path):
    (path := tmp_path / "job.toml").write_text(
        """
        command = ["sh", "-c", "echo $TYCOON_RANK $TYCOON_HOSTS $WORD"]
        env = { WORD = "file" }

        [[request.one_of]]
        time = "1h"
        all_of = [{ require = "kind=slow" }, { require = "kind=fast" }]

        [[request.one_of]]
        require = "kind=absent"
        time = "1m"
        """
    )
    done = lab.cli("run", "--file", str(path), "--env", "WORD=flag")
    assert done.stdout.decode() == f"0 slow,{lab.fast} flag\n1 slow,{lab.fast} flag\n"
    assert b"it cannot use 1m on 1 host (kind=absent)" in done.stderr


def test_follower_of_a_gang_gets_the_output_when_a_single_host_is_chosen_instead(lab):
    hold_fast(lab, "5h")
    request = OneOf(AllOf(Hosts(1, "kind=fast"), Hosts(1, "kind=slow"), time="1h"), Hosts(1, time="2h"))
    job = lab.client().submit(["echo", "alone"], request=request, **SIZE)
    assert b"".join(piece.data for piece in job.output(follow=True)) == b"alone\n"
    assert (job.wait(30).nodes, job.show().host) == (1, "slow")


def test_waiting_request_outlasts_its_broker_and_the_solver_goes_with_it(lab):
    holder, job = hold_fast(lab, "30m"), lab.client().submit(["true"], on=EITHER, **SIZE)
    plan_of(job)
    solver = solver_pid(lab)
    lab.kill("broker")
    eventually(lambda: not is_alive(solver))
    lab.cli("up")
    eventually(lambda: all(host.state == "up" for host in lab.client().hosts()))
    holder.cancel()
    assert job.wait(30).state == "succeeded"


def test_solver_that_hangs_holds_up_no_plain_job_and_requests_are_then_placed_in_turn(lab):
    market = lab.client()
    market.submit(["true"], on=EITHER).wait(30)
    os.kill(solver := solver_pid(lab), signal.SIGSTOP)
    try:
        planned = market.submit(["true"], on=EITHER)
        assert market.submit(["true"]).wait(30).state == "succeeded"
        assert planned.wait(30).host == lab.fast
    finally:
        if is_alive(solver):
            kill(solver)


def test_gang_that_no_one_rack_could_hold_is_refused(lab):
    with pytest.raises(tycoon.InvalidInput, match="no 2 are arranged"):
        lab.client().submit(["true"], nodes=2, same="kind", time="1h")
