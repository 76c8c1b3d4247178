"""The clearing rule, on worked examples and on seeded random hosts."""

import random

import pytest

from tycoon_core.market import URGENCIES, clear, urgency_rate


def random_hosts(seed, count=1500):
    """Round caps make exact ties common; bids span the whole range that money allows."""
    rng = random.Random(seed)
    for _ in range(count):
        jobs, digits = range(rng.randint(0, 12)), rng.choice([1, 3, 15])
        bids = [0 if rng.random() < 0.15 else 10 ** rng.uniform(0, digits) for _ in jobs]
        caps = [rng.choice([0, 0.1, 0.2, 0.7, 1, 1, 2, rng.uniform(0, 16)]) for _ in jobs]
        yield rng.choice([1, 2, 4, 16]), bids, caps


def demand_at(price, bids, caps):
    return sum(min(cap, bid / price) for bid, cap in zip(bids, caps, strict=True))


@pytest.mark.parametrize(
    ("capacity", "bids", "caps", "price", "cores"),
    [
        pytest.param(1, [1, 2, 7], [1, 1, 1], 10, [0.1, 0.2, 0.7], id="shares follow bids"),
        pytest.param(4, [100, 1, 2], [1, 4, 4], 1, [1, 1, 2], id="a capped job leaves the rest"),
        pytest.param(4, [5, 9], [1, 2], 0, [1, 2], id="spare cores are free"),
        pytest.param(2, [5, 9], [1, 1], 0, [1, 1], id="an exactly full host is free"),
        pytest.param(1, [1000, 1, 1], [0, 1, 1], 2, [0, 0.5, 0.5], id="a sleeper raises no price"),
        pytest.param(2, [5, 0, 0], [1, 2, 2], 0, [1, 0.5, 0.5], id="zero bids share leftovers"),
        pytest.param(1, [5, 0], [1, 1], 0, [1, 0], id="a zero bid takes nothing from a bidder"),
        pytest.param(2, [1e15, 1, 3], [1, 1, 1], 4, [1, 0.25, 0.75], id="a huge bid hides no tiny ones"),
        pytest.param(1, [], [], 0, [], id="an empty host"),
    ],
)
def test_host_clears_as_worked_by_hand(capacity, bids, caps, price, cores):
    assert clear(capacity, bids, caps) == (pytest.approx(price), pytest.approx(cores))


def test_host_is_never_oversold_and_no_core_idles_while_wanted():
    for capacity, bids, caps in random_hosts(1):
        cores = clear(capacity, bids, caps).cores
        assert sum(cores) == pytest.approx(min(capacity, sum(caps)), abs=1e-8)
        assert all(0 <= got <= cap + 1e-12 for got, cap in zip(cores, caps, strict=True))


def test_everyone_gets_what_their_bid_buys_and_pays_no_more():
    for capacity, bids, caps in random_hosts(2):
        price, cores = clear(capacity, bids, caps)
        for bid, cap, got in zip(bids, caps, cores, strict=True):
            assert price * got <= bid * (1 + 1e-12)
            if bid:
                assert got == pytest.approx(min(cap, bid / price) if price else cap)


def test_any_lower_price_would_oversell():
    for capacity, bids, caps in random_hosts(3):
        if price := clear(capacity, bids, caps).price:
            assert demand_at(price * 0.99, bids, caps) > capacity


def test_order_of_jobs_does_not_matter():
    for capacity, bids, caps in random_hosts(4):
        forwards, backwards = clear(capacity, bids, caps), clear(capacity, bids[::-1], caps[::-1])
        assert backwards.price == pytest.approx(forwards.price)
        assert backwards.cores[::-1] == pytest.approx(forwards.cores, abs=1e-8)


def test_splitting_a_job_gains_nothing():
    rng = random.Random(5)
    for capacity, bids, caps in random_hosts(5):
        if bids and bids[0]:
            of_bid, of_cap = rng.uniform(0.01, 0.99), rng.uniform(0.01, 0.99)
            split_bids = [bids[0] * of_bid, bids[0] * (1 - of_bid), *bids[1:]]
            split_caps = [caps[0] * of_cap, caps[0] * (1 - of_cap), *caps[1:]]
            split = clear(capacity, split_bids, split_caps).cores
            assert split[0] + split[1] <= clear(capacity, bids, caps).cores[0] + 1e-8


def test_raising_a_bid_never_loses_cores():
    for capacity, bids, caps in random_hosts(6):
        if bids:
            raised = clear(capacity, [bids[0] * 2 + 1, *bids[1:]], caps)
            assert raised.cores[0] >= clear(capacity, bids, caps).cores[0] - 1e-8


def test_each_urgency_bids_at_least_four_times_the_one_below():
    low, normal, high, critical = (urgency_rate(1_000_000, urgency) for urgency in URGENCIES)
    assert normal == 1_000_000
    assert min(normal / low, high / normal, critical / high) >= 4
