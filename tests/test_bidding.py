"""Bids that steer themselves, and the advice that goes with them, against real competing load."""

import json
import sys
import time

import pytest

from harness import BUSY, eventually, watch_cores
from tycoon.bidding import HoldShare

pytestmark = pytest.mark.measures

WORK_S = 3
REPORT = "tycoon.report_progress(min(time.process_time(), {0}), {0})"


def work(seconds, report="pass"):
    """A command that takes this much CPU time."""
    code = f"import time, tycoon\nwhile time.process_time() < {seconds}:\n    sum(range(10**6)); {report}"
    return [sys.executable, "-c", code]


def test_deadline_job_is_on_time_for_at_most_half_the_cost_of_critical(cluster):
    cluster.user().submit(BUSY, urgency="high")
    critical = cluster.user().submit(work(WORK_S), urgency="critical").wait()
    deadline = time.time() + 3 * WORK_S
    steered = cluster.user().submit(work(WORK_S), time=WORK_S, deadline=deadline).wait()
    assert (steered.state, critical.state) == ("succeeded", "succeeded")
    assert deadline - WORK_S < steered.ended_at <= deadline
    assert 0 < steered.spent <= critical.spent / 2


def test_reported_progress_corrects_an_estimate_that_is_far_too_low_and_nothing_is_killed(cluster):
    cluster.user().submit(BUSY, bid=100)
    deadline = time.time() + 3 * WORK_S
    job = cluster.user().submit(work(WORK_S, REPORT.format(WORK_S)), time=0.3, deadline=deadline)
    eventually(lambda: 0.2 < (job.show().progress or 0) < 1)
    assert "work left" in job.why().lines[-1]
    info = job.wait()
    assert info.state == "succeeded"
    assert info.ended_at <= deadline


def test_share_is_held_as_the_rival_bids_more_until_the_price_limit_and_a_plain_bid_ends_that(cluster):
    rival = cluster.user().submit(BUSY, bid=10)
    job = cluster.user().submit(BUSY, share=0.6, max_price=100)
    rival.set_bid(30)
    eventually(lambda: job.show().bid == pytest.approx(45, rel=0.03))
    assert watch_cores([job], 1.5) == pytest.approx([0.6], abs=0.08)
    rival.set_bid(80)
    eventually(lambda: job.show().paid_cores == pytest.approx(0.2, abs=0.01))
    assert cluster.client().hosts()[0].price <= 100.5
    assert job.set_bid(500, share=0.5).goal.max_price == 100
    assert job.set_bid(share=0.4).max_bid == 500
    assert job.set_bid(80).goal is None
    eventually(lambda: job.show().paid_cores == pytest.approx(0.5, abs=0.01))


def test_users_own_strategy_steers_a_job_until_it_ends(cluster):
    seen = []

    class Watchful:
        def bid(self, outlook):
            seen.append(outlook.job.paid_cores)
            return HoldShare(0.75).bid(outlook)

    cluster.user().submit(BUSY, bid=20)
    info = cluster.user().submit(work(1), bid=20).steer(Watchful(), every=0.1)
    assert info.state == "succeeded"
    assert pytest.approx(0.75, abs=0.01) in seen


def test_strategy_that_wants_the_impossible_bids_no_more_than_critical(cluster):
    class Greedy:
        def bid(self, outlook):
            return outlook.bid_for(outlook.cores)

    cluster.user().submit(BUSY, bid=20).wait(until="started")
    assert cluster.user().submit(work(0.5)).steer(Greedy(), every=0.1).bid == pytest.approx(2560, rel=0.01)


def test_why_names_the_bid_that_starts_a_job_and_the_one_that_speeds_it_up(cluster):
    cluster.user().submit(BUSY, bid=190).wait(until="started")
    user = cluster.user()
    job = user.submit(BUSY, bid=1)
    words = cluster.cli("why", str(job.id), "--as", user.account).stdout.decode()
    assert "1 full at this bid" in words
    cluster.cli(*words.split(": tycoon ")[1].split(), "--as", user.account)
    job.wait(5, until="started")
    advice = eventually(lambda: (answer := job.why()).cores and answer)
    assert job.set_bid(advice.bid).paid_cores == pytest.approx(advice.cores, abs=0.01)


def test_quote_foretells_share_cost_and_finish_and_the_host_keeps_the_price(cluster):
    cluster.user().submit(BUSY, bid=160).wait(until="started")
    user = cluster.user()
    high = user.quote(time=1.5)[2]
    sweep = user.quote(time=1.5, array="1-10")[2]
    info = user.submit(work(1.5), urgency="high").wait()
    assert high.cores == pytest.approx(0.5, abs=0.01)
    assert info.spent == pytest.approx(high.cost, rel=0.25)
    assert high.finish_at == pytest.approx(info.submitted_at + high.duration_s, abs=1)
    assert sweep.cost == pytest.approx(10 * high.cost, rel=0.01)
    points = json.loads(cluster.cli("prices", info.host, "--since", "10s", "--json").stdout)
    assert max(point["peak"] for point in points) >= 319
