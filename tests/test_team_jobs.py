"""Teams at work on a real cluster: limits, guarantees, administrators and usage reports."""

import csv
import io

import pytest

import tycoon
from harness import eventually, running_cluster, spinner, watch_cores


@pytest.fixture(scope="module")
def cluster():
    with running_cluster("--cpus", "1") as cluster:
        yield cluster


def member_of(cluster, team, *options):
    user = cluster.user()
    cluster.cli("team", "add", team, "--members", user.balance().name, *options)
    eventually(lambda: user.team(team).use)
    return user


def test_limit_holds_a_job_back_across_a_restart_until_it_is_raised(cluster):
    user = member_of(cluster, "few", "--max-running", "1")
    first, second = (user.submit(["sleep", "60"]) for _ in range(2))
    first.wait(until="started")
    cluster.kill("broker")
    cluster.cli("up")
    assert b"may have 1 (max_running)" in cluster.cli("why", str(second.id)).stdout
    assert (user.team("few").use.running, user.team("few").use.waiting) == (1, 1)
    cluster.cli("team", "set", "few", "--max-running", "2")
    assert second.wait(until="started").team == "few"
    cluster.cli("team", "stop", "few")
    assert eventually(lambda: b"is stopped" in cluster.cli("quote", "--team", "few", check=False).stderr)
    cluster.cancel_all()


def test_teams_limit_on_time_ends_a_job_that_states_none(cluster):
    user = member_of(cluster, "brief", "--job-time", "0.5s")
    assert user.submit(["sleep", "60"]).wait().reason == "timeout"


def test_teams_administrator_may_cancel_its_jobs_but_not_read_them(cluster):
    boss, stranger = cluster.user(), cluster.user()
    job = member_of(cluster, "led", "--admins", boss.balance().name).submit(["sleep", "60"])
    for refused in (lambda: stranger.cancel(job.id), lambda: boss.logs(job.id)):
        with pytest.raises(tycoon.Forbidden):
            refused()
    assert boss.why(job.id).job.command is None
    boss.cancel(job.id)
    assert job.wait().state == "cancelled"


def test_usage_counts_running_jobs_once_across_a_restart_and_agrees_with_the_jobs(cluster):
    user, rival = member_of(cluster, "counted.inner"), cluster.user()
    jobs = [each.submit(spinner(1), bid=3600) for each in (user, rival)]
    eventually(lambda: user.usage() and user.usage()[0].spent > 0)
    cluster.kill("broker")
    cluster.cli("up")
    cluster.cancel_all()
    ended, (line,) = jobs[0].wait(), user.usage(by="both")
    assert (line.team, line.jobs, line.spent) == ("counted.inner", 1, ended.spent)
    assert line.core_hours * 3600 == pytest.approx(ended.cpu_s, abs=0.01)
    report = cluster.cli("usage", "--team", "counted", "--period", "day", "--csv").stdout.decode()
    assert sum(float(row["spent"]) for row in csv.DictReader(io.StringIO(report))) == pytest.approx(
        ended.spent
    )
    with pytest.raises(tycoon.Forbidden):
        rival.usage(user=ended.owner)


@pytest.mark.measures
def test_guarantee_holds_in_the_kernel_against_any_bid_and_costs_no_more_than_the_bid(cluster):
    rich = cluster.user().submit(spinner(1), bid=3600)
    rich.wait(until="started")
    owed = member_of(cluster, "sure", "--min", "cpus=0.6").submit(spinner(1), bid=3.6)
    eventually(lambda: owed.show().paid_cores == pytest.approx(0.6))
    eventually(lambda: owed.show().cpu_s > 0.6)  # The weights first correct for how the two began.
    cores = watch_cores([rich, owed], 3)
    assert cores[1] / sum(cores) == pytest.approx(0.6, abs=0.05)
    cluster.cancel_all()
    info = owed.wait()
    assert 0 < info.spent <= 0.001 * (info.ended_at - info.submitted_at)
