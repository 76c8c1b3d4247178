"""What the broker bids for an account."""

import random

import pytest

from tycoon_broker.pacing import affordable_micros, pace_micros, voucher_micros
from tycoon_core.market import urgency_rate
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import MICROS


def standing(credits, income=100):
    return Standing(round(credits * MICROS), round(credits * MICROS), income * MICROS)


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
