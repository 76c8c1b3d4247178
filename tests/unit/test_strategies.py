"""What the bidding agents bid, and what a host remembers of prices and progress."""

import math
import random
from pathlib import Path

import pytest

from tycoon.bidding import HoldShare, MeetDeadline, Outlook
from tycoon_core import market
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.messages.status import Status
from tycoon_core.money import MICROS
from tycoon_hostagent.auction import Auctioneer, Bidder
from tycoon_hostagent.prices import PriceHistory
from tycoon_hostagent.progress import ProgressFiles


def outlook(cores, bids, caps, **facts):
    job = JobInfo(id=1, name="job", owner="ada", state="running", cpus=1, bid=0, submitted_at=0)
    facts = {"now": 0, "usable_cores": 1, "done_s": 0, "estimate_s": None, "pace": 10} | facts
    return Outlook(job=job, cores=cores, rival_bids=bids, rival_cores=caps, **facts)


def random_market(rng):
    rivals = range(rng.randrange(6))
    bids = [rng.choice([0, 10 ** rng.uniform(-1, 3)]) for _ in rivals]
    return rng.choice([1, 2, 8]), bids, [rng.choice([0, 0.5, 1, 4]) for _ in rivals]


def test_least_bid_buys_the_cores_and_a_lower_one_does_not():
    rng = random.Random(1)
    for _ in range(3000):
        capacity, bids, caps = random_market(rng)
        cores = rng.uniform(0.05, capacity * 1.1)
        least = market.bid_for(capacity, bids, caps, cores)
        bought = outlook(capacity, bids, caps, usable_cores=capacity).cores_for
        if least == math.inf:
            assert bought(1e9) < cores
        else:
            assert bought(least) >= cores - 1e-6
            assert not least or bought(least * 0.99 if least > market.ANY_BID else 0) < cores


def test_held_share_never_costs_more_than_its_price_limit():
    rng = random.Random(2)
    for _ in range(3000):
        capacity, bids, caps = random_market(rng)
        share, limit = rng.uniform(0.05, capacity * 0.9), 10 ** rng.uniform(-1, 3)
        bid = HoldShare(share, limit).bid(outlook(capacity, bids, caps, usable_cores=capacity))
        price, cores = market.clear(capacity, [*bids, bid], [*caps, capacity])
        if not bid:  # At that price the rivals take everything.
            assert outlook(capacity, bids, caps).cores_at(limit) == 0
            continue
        assert price <= limit * (1 + 1e-6)
        assert cores[-1] >= share - 1e-6 or price >= limit * (1 - 1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_deadline_is_met_while_rivals_come_and_go(seed):
    rng, agent = random.Random(seed), MeetDeadline(1000)
    work_s, now, done_s = rng.uniform(50, 700), 0, 0
    while done_s < work_s:
        if not now % 50:
            rival = rng.choice([0, 10, 1000])
        seen = outlook(1, [rival], [1], now=now, done_s=done_s, estimate_s=work_s)
        done_s, now = done_s + seen.cores_for(agent.bid(seen)), now + 1
    assert now <= 1000


def test_deadline_costs_little_more_than_the_best_steady_speed():
    agent, now, done_s, spent = MeetDeadline(1000), 0, 0, 0
    while done_s < 400:
        seen = outlook(1, [100], [1], now=now, done_s=done_s, estimate_s=400)
        bid = agent.bid(seen)
        done_s, now, spent = done_s + seen.cores_for(bid), now + 1, spent + bid
    assert 1 <= spent / (100 * 0.4 / 0.6 * 1000) < 1.1


def test_late_job_tries_hard_for_a_while_and_then_bids_its_pace():
    bids = [MeetDeadline(1000).bid(outlook(1, [100], [1], now=now, estimate_s=50)) for now in (1050, 1200)]
    assert bids == pytest.approx([1900, 10])


def test_array_alone_on_a_host_pays_nothing_however_many_of_its_tasks_wake():
    auction = Auctioneer(2)
    auction.bidders = {key: Bidder(1, demand=1, bid=5, array=7) for key in range(8)}
    auction.clear(0)
    assert (auction.price_micros, auction.bidders[0].cores) == (0, 0.25)


def test_price_history_averages_each_minute_and_forgets_after_a_week():
    history = PriceHistory([])
    history.add(10, 8 * MICROS, 15)
    history.add(50, 4 * MICROS, 30)
    history.add(130, 6 * MICROS, 10)
    assert [(p.at, p.mean, p.peak) for p in history.points(140, 3600)] == [(0, 4, 8), (120, 3, 6)]
    assert [point.at for point in history.points(140, 30)] == [120]
    assert (len(history.prune(6 * 86400)), len(history.prune(8 * 86400))) == (0, 1)


def test_progress_of_an_attempt_that_resumes_from_a_checkpoint_is_not_taken_for_speed():
    files, status = ProgressFiles("", b"secret"), Status()
    path = Path(files.create("slot"))
    estimates = []
    for status.work_s, text in [(1, "50%"), (2, "nonsense"), (11, "0.1\n6/10\n")]:
        path.write_text(text)
        files.update("slot", status, from_scratch=False)
        estimates.append(status.estimate_s)
    files.remove_all()
    assert estimates == [None, None, pytest.approx(51)]
    assert not path.parent.exists()
