"""What the broker bids for an account, and where it sends a job."""

import random

import pytest

from tycoon_broker.pacing import affordable_micros, pace_micros, voucher_micros
from tycoon_broker.placement import Group, HostBook, Queue, best_prospect, nearest_miss
from tycoon_core.market import urgency_rate
from tycoon_core.messages.link import Offer
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import MICROS

GIB = 1 << 30


def standing(credits, income=100):
    return Standing(round(credits * MICROS), round(credits * MICROS), income * MICROS)


def book(name, cores, *bids, mem_gib=8):
    """A host whose jobs each want one core."""
    offer = Offer("epoch", "", "", cores, mem_gib * GIB, {})
    return HostBook(name, offer, bidders={-1 - i: (bid, 1) for i, bid in enumerate(bids)})


def group(bid, cpus=1, declined_by=()):
    return Group("ada", cpus, None, None, bid, False, frozenset(declined_by))


def queue_of(*groups):
    queue = Queue()
    for job, each in enumerate(groups, 1):
        queue.put(job, each)
    return queue


def placed(queue, *books):
    return [(job, chosen.name) for job, chosen in queue.place(list(books), lambda each: each.rate_micros)]


def test_pace_falls_with_the_balance():
    paces = [pace_micros(standing(credits), 1) for credits in range(0, 7200, 100)]
    assert paces == sorted(set(paces))


def test_pace_is_in_proportion_to_size_and_to_income():
    one = pace_micros(standing(1200), 1)
    assert pace_micros(standing(1200), 4) == pytest.approx(4 * one, abs=4)
    assert pace_micros(standing(3600, income=300), 1) == pytest.approx(3 * one, abs=4)


def test_account_without_income_paces_its_savings():
    assert pace_micros(standing(0, income=0), 1) == 0 < pace_micros(standing(100, income=0), 1)


def test_calling_everything_critical_ends_up_bidding_only_the_income():
    for urgency in ("normal", "critical"):
        credits = 2400
        for _ in range(6000):
            rate = urgency_rate(pace_micros(standing(credits), 10), urgency) / MICROS
            credits += (100 - rate) / 200
        assert rate == pytest.approx(100, rel=0.02)
        assert credits > 0


def test_bid_counts_only_as_far_as_the_account_can_pay():
    assert affordable_micros(standing(0), MICROS) == 0
    assert affordable_micros(standing(1), MICROS) == MICROS
    assert affordable_micros(standing(1), 10**15) == 3600 * MICROS


def test_voucher_covers_an_hour_of_bids_and_nothing_without_them():
    assert voucher_micros(standing(2400), 100 * MICROS, 100 * MICROS) == 100 * MICROS
    assert voucher_micros(standing(2400), 0, 0) == 0


def test_many_hosts_each_get_a_minute_and_together_hold_a_quarter_of_the_balance():
    rng = random.Random(1)
    for _ in range(100):
        rates = [rng.randint(MICROS, 500 * MICROS) for _ in range(rng.randint(1, 50))]
        vouchers = [voucher_micros(standing(2400), rate, sum(rates)) for rate in rates]
        assert sum(vouchers) <= 600 * MICROS
        assert all(micros >= rate // 60 for micros, rate in zip(vouchers, rates, strict=True))


def test_job_goes_where_its_bid_buys_most_then_cheapest_then_least_busy():
    assert best_prospect([book("dear", 1, 9), book("cheap", 1, 1)], 1, 1, None)[:3] == ("cheap", 0.5, 2)
    assert best_prospect([book("priced", 2, 1, 1), book("free", 2, 1)], 99, 1, None).host == "free"
    assert best_prospect([book("busy", 4, 1, 1), book("idle", 4)], 1, 1, None).host == "idle"


def test_job_goes_only_to_a_host_that_fits_it():
    books = [book("cores", 16), book("memory", 2, 5, 5, mem_gib=64)]
    assert best_prospect(books, 1, 1, 32 * GIB).host == "memory"
    assert best_prospect(books, 1, 8, 32 * GIB) is None
    assert nearest_miss(books, 1, 32 * GIB) is None
    assert nearest_miss(books, 17, None) == "cores has 16 cores, and the job asks for 17"
    assert nearest_miss([], 17, None) is None


def test_burst_of_jobs_is_spread_over_hosts_by_their_size():
    books = [book("a", 2), book("b", 2), book("c", 4)]
    placed(queue_of(*[group(5)] * 16), *books)
    assert [len(each.bidders) for each in books] == [4, 4, 8]


def test_highest_bid_is_placed_first_and_then_the_oldest():
    queue = queue_of(group(1), group(5), group(5, cpus=2), group(5), group(9))
    assert [job for job, _ in placed(queue, book("a", 16))] == [5, 2, 3, 4, 1]


def test_jobs_wait_rather_than_thrash_and_start_when_there_is_room():
    queue, only = queue_of(*[group(5)] * 30), book("a", 1)
    assert len(placed(queue, only)) == 20
    del only.bidders[1]
    assert placed(queue, only) == [(21, "a")]


def test_outbid_job_starts_once_its_bid_is_raised():
    queue, only = queue_of(group(1)), book("a", 1, 100)
    assert placed(queue, only) == []
    queue.put(1, group(10))
    assert placed(queue, only) == [(1, "a")]


def test_declined_discarded_or_oversized_job_holds_up_nobody():
    queue = queue_of(group(9, cpus=64), group(9, declined_by=["a"]), group(5), group(5))
    queue.discard(3)
    assert placed(queue, book("a", 4)) == [(4, "a")]
