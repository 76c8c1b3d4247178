"""What a host charges and how it corrects the kernel, with metering played by the test."""

import random
from collections import Counter

import pytest

from tycoon_core.money import HOUR_S
from tycoon_hostagent.auction import Auctioneer, Bidder
from tycoon_hostagent.fairness import Turn, choose_runners, lag_changes

PER_S = 1000 * HOUR_S
"""A bid of 1,000 micro-credits a second."""


def host(capacity, *bids, cpus=1):
    auction = Auctioneer(capacity)
    auction.bidders = {job: Bidder(cpus, cpus, bid * PER_S) for job, bid in enumerate(bids)}
    auction.clear(0)
    return auction


def charges(auction, used_cores, seconds=10, ticks=100):
    owed = Counter()
    for tick in range(1, ticks + 1):
        now = seconds * tick / ticks
        owed.update(
            auction.settle(now, {job: cores * seconds / ticks for job, cores in enumerate(used_cores)})
        )
        auction.clear(now)
    return list(owed.values())


def test_job_alone_pays_nothing():
    assert charges(host(1, 5), [1]) == [0]


def test_contending_jobs_get_and_pay_in_proportion_to_their_bids():
    auction = host(1, 1, 2, 7)
    assert [bidder.weight for bidder in auction.bidders.values()] == pytest.approx([0.1, 0.2, 0.7])
    assert charges(auction, [0.1, 0.2, 0.7]) == pytest.approx([10_000, 20_000, 70_000], abs=1)


def test_capped_job_pays_the_price_rather_than_its_bid():
    assert charges(host(2, 100, 1, 1), [1, 0.5, 0.5]) == pytest.approx([20_000, 10_000, 10_000], abs=1)


def test_job_pays_for_neither_unused_share_nor_use_beyond_it():
    assert charges(host(1, 1, 1), [0.25, 0.75]) == pytest.approx([5000, 10_000], abs=1)


def test_job_found_asleep_pays_nothing_and_never_raised_the_price():
    auction = host(2, 1000, 1, 1)
    auction.bidders[0].demand = 0
    assert charges(auction, [0, 1, 1]) == [0, 0, 0]


def test_sleeper_already_weighs_the_share_it_would_wake_to():
    auction = host(1, 7, 1, 2)
    auction.bidders[0].demand = 0
    auction.clear(0)
    weights = [bidder.weight for bidder in auction.bidders.values()]
    assert [weight / sum(weights) for weight in weights] == pytest.approx([0.7, 0.1, 0.2])


def test_job_without_a_bid_runs_on_leftovers_for_free():
    auction = host(3, 1, 0, cpus=2)
    assert [bidder.cores for bidder in auction.bidders.values()] == pytest.approx([2, 1])
    assert charges(auction, [2, 1]) == [0, 0]


def test_idle_cores_go_to_a_job_beyond_what_it_asked_for():
    auction = host(4, 1)
    auction.bidders[0].demand = 8
    auction.clear(0)
    assert (auction.bidders[0].paid_cores, auction.bidders[0].cores) == pytest.approx((1, 4))


def test_new_bid_is_charged_only_from_when_it_was_made():
    auction = host(1, 1, 1)
    auction.bidders[0].bid = 3 * PER_S
    auction.clear(1)
    assert auction.settle(2, {0: 1.25, 1: 0.75}) == pytest.approx({0: 4000, 1: 2000}, abs=1)


def test_fractions_of_a_micro_credit_add_up():
    assert charges(host(1, 0.001, 0.001), [0.5, 0.5], ticks=1000) == pytest.approx([10, 10], abs=1)


@pytest.mark.parametrize("seed", range(5))
def test_nobody_ever_pays_above_their_bid(seed):
    rng, auction, now = random.Random(seed), host(2, 1, 1, 1, 1, 1), 0
    paid, offered = Counter(), Counter()
    for _ in range(200):
        for _ in range(rng.randint(1, 3)):
            rng.choice(auction.bidders).bid = rng.choice([0, 10 ** rng.uniform(5, 9)])
            auction.clear(now)
            now += (elapsed := rng.choice([0, rng.random()]))
            offered.update({job: each.bid * elapsed / HOUR_S for job, each in auction.bidders.items()})
        rng.choice(auction.bidders).demand = rng.choice([0, 0.3, 1, 4])
        owed = auction.settle(now, {job: rng.random() for job in auction.bidders})
        paid.update(owed)
        assert all(owed[job] >= 0 and paid[job] <= offered[job] + 1e-6 for job in owed)
    assert min(paid.values()) > 0


def test_job_that_the_kernel_short_changed_weighs_more():
    auction = host(1, 1, 1)
    charges(auction, [0.4, 0.6])
    assert auction.bidders[0].weight > 0.5 > auction.bidders[1].weight


def test_time_limit_counts_sleep_but_not_waiting_for_a_core():
    assert Bidder(2, 0).speed(0) == Bidder(2, 2).speed(2) == 1
    assert Bidder(2, 2).speed(0.5) == pytest.approx(0.25)


def test_cpu_lost_to_other_programs_is_nobodys_lag():
    assert lag_changes([1, 3, 0], [0.5, 1.5, 9]) == pytest.approx([0, 0, 0])
    assert lag_changes([1, 1], [0.5, 1.5]) == pytest.approx([0.5, -0.5])


def test_duty_cycling_never_stops_a_satisfied_job_nor_runs_one_with_no_share():
    assert choose_runners(2, [Turn(1, 1, -9), Turn(0, 1, 9), Turn(1, 2, 0)]) == [True, False, True]


@pytest.mark.parametrize(
    ("capacity", "targets", "threads"),
    [
        (1, [0.1, 0.2, 0.7], [1, 1, 1]),
        (2, [0.3, 0.8, 0.9], [1, 1, 1]),
        (4, [1, 3], [16, 4]),
        (2, [1.2, 0.8], [8, 1]),
    ],
)
def test_duty_cycling_reaches_the_shares_whatever_the_thread_counts(capacity, targets, threads):
    lags, used = [0.0] * len(targets), [0.0] * len(targets)
    for _ in range(500):
        runs = choose_runners(capacity, list(map(Turn, targets, threads, lags)))
        active = [count * running for count, running in zip(threads, runs, strict=True)]
        got = [0.02 * count * min(1, capacity / sum(active)) for count in active]
        for job, change in enumerate(lag_changes(targets, got)):
            lags[job] += change
            used[job] += got[job]
    assert [each / sum(used) for each in used] == pytest.approx(
        [each / capacity for each in targets], abs=0.02
    )
