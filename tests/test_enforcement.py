"""The contract that every driver keeps, on real processes, judged by the kernel's own CPU clocks.

It runs under the best driver that this machine allows, and under duty cycling.
"""

import os
import sys
import time
from pathlib import Path

import pytest

from harness import BUSY, eventually, family, is_alive, running_cluster, spinner, watch_cores

RATE = 3600  # One credit a second.


@pytest.fixture(scope="module", params=["auto", "duty-cycle"])
def host(request):
    with running_cluster("--cpus", "1", "--driver", request.param) as cluster:
        yield cluster


@pytest.fixture
def market(host):
    yield host.user(balance=1_000_000, income=0)
    host.cancel_all()


def points(jobs, seconds):
    cores = watch_cores(jobs, seconds)
    return [100 * part / sum(cores) for part in cores]


def tolerance(market):
    return 5 if market.hosts()[0].driver == "duty-cycle" else 2


def metered(*jobs):
    """Wait until the host has watched each job for a while."""
    eventually(lambda: all(job.show().cpu_s for job in jobs))


def end(*jobs):
    for job in jobs:
        job.cancel(wait=False)
    return [job.wait() for job in jobs]


@pytest.mark.measures
def test_shares_follow_bids_and_charges_follow_shares(market):
    jobs = [market.submit(BUSY, bid=RATE * part) for part in (1, 2, 7)]
    metered(*jobs)
    assert points(jobs, 5) == pytest.approx([10, 20, 70], abs=tolerance(market))

    for job, part in zip(jobs, (7, 2, 1), strict=True):
        job.set_bid(RATE * part)
    time.sleep(1)
    assert points(jobs, 3) == pytest.approx([70, 20, 10], abs=tolerance(market))

    # The bids always add up to ten credits a second for the one core.
    ends = end(*jobs)
    assert [info.spent for info in ends] == pytest.approx([10 * info.cpu_s for info in ends], rel=0.03)
    charged = {line.job: -line.credits for line in market.statement().lines if line.job}
    assert charged == {info.id: info.spent for info in ends}
    assert market.balance().balance == pytest.approx(1_000_000 - sum(charged.values()), abs=1e-5)


@pytest.mark.measures
def test_more_processes_win_no_more(market):
    jobs = [market.submit(spinner(processes), bid=RATE) for processes in (1, 5)]
    metered(*jobs)
    assert points(jobs, 3) == pytest.approx([50, 50], abs=5)


@pytest.mark.measures
def test_a_job_alone_and_a_sleeper_pay_nothing(market):
    sleeper = market.submit(["sleep", "600"], bid=100 * RATE)
    eventually(lambda: (info := sleeper.show()).state == "running" and not info.wanted_cores)
    busy = market.submit(spinner(2), bid=RATE)
    eventually(lambda: busy.show().cpu_s > 1)
    assert market.hosts()[0].price == 0
    assert [info.spent for info in end(busy, sleeper)] == [0, 0]
    assert market.balance().balance == 1_000_000


@pytest.mark.measures
def test_a_sleeper_gets_its_share_when_it_wakes(market, tmp_path):
    os.mkfifo(alarm := tmp_path / "alarm")
    sleeper = market.submit(["sh", "-c", f"read _ < {alarm}; {BUSY[2]}"], bid=3 * RATE)
    busy = market.submit(BUSY, bid=RATE)
    metered(busy)
    alarm.write_text("\n")
    eventually(lambda: sleeper.show().wanted_cores == 1)
    assert points([sleeper, busy], 2) == pytest.approx([75, 25], abs=5)


@pytest.mark.measures
def test_a_starved_job_still_counts_as_demand(market):
    starved = market.submit(BUSY, bid=1, time="1m")
    metered(starved)
    rich = market.submit(BUSY, bid=10 * RATE)
    eventually(lambda: rich.show().cpu_s > 1.5)
    assert starved.show().wanted_cores == 1
    assert market.hosts()[0].price == pytest.approx(10 * RATE + 1)


@pytest.mark.measures
def test_time_outbid_does_not_count_towards_the_limit(market):
    limited = market.submit(BUSY, bid=RATE, time="0.5s")
    market.submit(BUSY, bid=3 * RATE)
    info = limited.wait(30)
    assert (info.state, info.reason) == ("failed", "timeout")
    assert info.cpu_s >= 0.4


@pytest.mark.measures
@pytest.mark.parametrize(
    ("account", "job", "reason"),
    [({"balance": 0.5}, {}, "out_of_credits"), ({"balance": 100}, {"budget": 0.5}, "budget_spent")],
)
def test_a_job_out_of_money_runs_on_leftovers(host, market, account, job, reason):
    poor = host.user(income=0, **account)
    rival = market.submit(BUSY, bid=RATE)
    spender = poor.submit(BUSY, bid=RATE, **job)
    eventually(lambda: (info := spender.show()).reason == reason and not info.paid_cores)
    assert points([spender, rival], 1)[0] < 5

    rival.cancel()
    used = spender.show().cpu_s
    eventually(lambda: spender.show().cpu_s > used + 0.5)
    assert end(spender)[0].spent == 0.5
    assert poor.balance().balance == account["balance"] - 0.5


@pytest.mark.measures
def test_a_broke_job_recovers_when_credits_arrive(host, market):
    poor = host.user(income=0, balance=0)
    job = poor.submit(BUSY, bid=RATE)
    rival = market.submit(BUSY, bid=RATE)
    eventually(lambda: job.show().reason == "out_of_credits")
    market.transfer(poor.account, 1000)
    eventually(lambda: job.show().reason is None)
    assert points([job, rival], 2) == pytest.approx([50, 50], abs=5)


@pytest.mark.measures
def test_a_job_that_would_win_a_sliver_waits_until_it_bids_more(market):
    metered(market.submit(BUSY, bid=100 * RATE))
    job = market.submit(["true"], bid=RATE)
    assert (job.show().state, job.show().reason) == ("pending", "outbid")
    job.set_bid(10 * RATE)
    assert job.wait(30).state == "succeeded"


def test_cancel_leaves_no_survivor_even_of_a_starved_daemon(market):
    job = market.submit(
        ["sh", "-c", f"(setsid sh -c 'echo $$; trap \"\" TERM; {BUSY[2]}' &); {BUSY[2]}"], bid=1
    )
    daemon = int(eventually(job.logs))
    metered(market.submit(BUSY, bid=100 * RATE))
    assert job.cancel().state == "cancelled"
    assert not is_alive(daemon)


@pytest.mark.measures
def test_killing_the_agent_leaves_nothing_stopped(host, market):
    jobs = [market.submit(spinner(2), bid=RATE * part) for part in (1, 9)]
    metered(*jobs)
    pids = [pid for job in jobs for pid in family(job.show().pid)]
    host.kill("agent")
    eventually(lambda: all("\nState:\tR" in Path(f"/proc/{pid}/status").read_text() for pid in pids))

    host.cli("up")
    time.sleep(1)
    assert points(jobs, 2) == pytest.approx([10, 90], abs=5)
    end(*jobs)
    assert not any(map(is_alive, pids))


def test_a_real_workload_keeps_its_output(market, tmp_path):
    """Python's own compiler, in worker processes, beside a rival."""
    for number in range(20):
        (tmp_path / f"m{number}.py").write_text(Path(os.__file__).read_text())
    (tmp_path / "bad.py").write_text("def")
    market.submit(BUSY, bid=RATE)
    job = market.submit(
        [sys.executable, "-m", "compileall", "-q", "-j", "4", "."], cwd=tmp_path, bid=3 * RATE
    )
    assert job.wait(60).exit_code == 1
    assert "bad.py" in job.logs()
    assert len(list(tmp_path.glob("__pycache__/*.pyc"))) == 20
