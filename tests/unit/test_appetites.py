"""How an account's pace is divided among its jobs, and what its habits do to it."""

import random

import pytest

from lab import GIB, Lab
from tycoon_core.messages.specs import BidRequest
from tycoon_core.money import HOUR_S


@pytest.fixture
def lab():
    lab = Lab()
    lab.connect("a", cores=16, mem_gib=256, gpus=[80] * 4)
    return lab


def bids(lab, *jobs):
    return [lab.view(job).bid for job in jobs]


def contend(lab, hours):
    for _ in range(hours + 1):
        lab.run()
        lab.broker.on_standings()
        lab.now += HOUR_S


def test_jobs_at_one_urgency_share_one_bid_by_their_cores(lab):
    wide, narrow, high, rival = (
        lab.submit(cpus=3),
        lab.submit(),
        lab.submit(urgency="high"),
        lab.submit("bob", cpus=16),
    )
    assert bids(lab, wide, narrow, high, rival) == [7.5, 2.5, 160, 10]
    lab.broker.on_bid(wide, BidRequest(urgency="high"))
    assert bids(lab, wide, narrow, high) == [120, 10, 40]
    lab.end(wide)
    assert bids(lab, high) == [160]


def test_sleeping_job_leaves_the_bid_to_the_others_and_keeps_its_own_for_when_it_wakes(lab):
    sleeper, busy = lab.submit(cpus=9), lab.submit()
    reports = lab.hosts["a"].run()
    reports.reports[0].status.wanted_cores = 0
    lab.hear(lab.hosts["a"], reports)
    lab.broker.on_standings()
    assert bids(lab, sleeper, busy) == [9, 10]


@pytest.mark.parametrize("seed", range(8))
def test_splitting_a_job_never_raises_what_its_account_bids(lab, seed):
    rng = random.Random(seed)
    parts, gib = rng.choice([2, 4, 16]), rng.choice([0, 16, 32, 96])
    whole = lab.submit(cpus=16, mem_bytes=gib * GIB or None)
    split = [lab.submit("bob", cpus=16 / parts, mem_bytes=gib * GIB // parts or None) for _ in range(parts)]
    lab.broker.on_standings()
    assert sum(bids(lab, *split)) == pytest.approx(*bids(lab, whole), rel=0.02)


def test_equal_urgencies_queue_for_memory_in_order_whatever_their_cores(lab):
    holder = lab.submit("carol", mem_bytes=256 * GIB)
    first, second = lab.submit(cpus=16, mem_bytes=2 * GIB), lab.submit("bob", mem_bytes=255 * GIB)
    lab.end(holder)
    assert (first.record.host, second.record.host) == ("a", None)


def test_account_that_claims_critical_for_days_ends_up_below_one_that_never_does(lab):
    liar, honest = lab.submit(cpus=16, urgency="critical"), lab.submit("bob", cpus=16)
    contend(lab, 200)
    assert lab.view(liar).bid < 2560 / 16
    assert bids(lab, honest) == [10]
    assert any("claimed more than normal" in line for line in lab.why(liar).lines)
    lab.end(liar)
    lab.broker.on_standings()
    lab.now += 2000 * 86400
    lab.broker.on_standings()
    assert bids(lab, lab.submit(cpus=16)) == pytest.approx([10], rel=1e-3)


def test_urgency_on_an_idle_cluster_leaves_no_mark(lab):
    alone = lab.submit(cpus=16, urgency="critical")
    contend(lab, 200)
    assert bids(lab, alone) == [2560]


def test_job_bids_more_for_being_shorter_than_its_accounts_usual_one_not_for_being_short(lab):
    long, short = lab.submit(cpus=16, time_s=16 * HOUR_S), lab.submit("bob", cpus=16, time_s=2 * HOUR_S)
    contend(lab, 400)
    assert bids(lab, long, short) == pytest.approx([10, 10], rel=0.03)
    lab.end(long)
    assert bids(lab, lab.submit(cpus=16, time_s=2 * HOUR_S)) == pytest.approx([10 * 8**1.75], rel=0.03)
