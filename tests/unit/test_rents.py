"""What holding memory and cards costs, and what a bid for them counts for."""

import random

import pytest

from holding import rent_of, server
from lab import GIB, Lab
from tycoon_core.messages import link
from tycoon_core.messages.specs import BidRequest
from tycoon_core.money import HOUR_S, MICROS
from tycoon_hostagent.holdings import Tally


@pytest.fixture
def lab():
    return Lab()


def test_rent_of_an_urgency_falls_with_the_pace_even_if_the_bid_was_lowered(lab):
    server(lab, cards=1)
    holder = lab.submit(gpus=1)
    lab.broker.on_bid(holder, BidRequest(urgency="low"))
    lab.submit("bob", gpus=1, bid=100)
    assert rent_of(lab, holder) == 80
    lab.standing.balance_micros -= 400 * MICROS
    lab.broker.on_standings()
    assert rent_of(lab, holder) == 20


def test_low_urgency_queues_as_low_but_holds_at_the_going_price_up_to_normal(lab):
    server(lab, cards=1)
    holder, low, normal = (lab.submit(gpus=1, urgency=urgency) for urgency in ("normal", "low", "normal"))
    for going, bid in [(40, 40), (800, 80)]:
        lab.records.going_prices.cards_micros = going / 8 * MICROS
        if not holder.finished:
            lab.end(holder)
            lab.end(normal)
        lab.broker.on_standings()
        assert lab.view(low).bid == bid


def test_rent_pauses_once_two_days_income_is_owed(lab):
    server(lab, cards=1)
    holder, _ = lab.submit(gpus=1, bid=100), lab.submit("bob", gpus=1, bid=50)
    for owed, rent in [(4799, 50), (4800, 0)]:
        lab.roster.on_condition("a", link.Condition(arrears_micros={"ada": owed * MICROS}))
        assert rent_of(lab, holder) == rent


def test_holder_pays_the_best_bid_that_it_keeps_waiting_up_to_its_own(lab):
    server(lab, cards=2)
    rich, poor, other = lab.submit(gpus=1, bid=100), lab.submit(gpus=1, bid=20), lab.submit(mem_bytes=GIB)
    assert rent_of(lab, rich) == 0
    waiting = [lab.submit("bob", gpus=1, bid=bid) for bid in (30, 50)]
    assert [rent_of(lab, job) for job in (rich, poor, other)] == [50, 20, 0]
    for job in waiting:
        lab.broker.on_cancel(job)
    assert rent_of(lab, rich) == 0


def test_array_pays_no_rent_for_keeping_its_own_tasks_waiting(lab):
    server(lab)
    array = lab.submit(gpus=1, array="1-100")
    assert (len(array.attempts), rent_of(lab, array), lab.view(array).bid) == (4, 0, 320)


@pytest.mark.parametrize(("preemptible", "rent"), [(False, 50), (True, 0)])
def test_protected_holder_cannot_take_back_the_bid_that_won_its_hold(lab, preemptible, rent):
    server(lab, cards=1)
    holder = lab.submit(gpus=1, bid=100, preemptible=preemptible)
    lab.broker.on_bid(holder, BidRequest(bid=0))
    lab.submit("bob", gpus=1, bid=50)
    assert rent_of(lab, holder) == rent


def test_protected_hold_needs_the_going_price_and_an_account_that_can_pay(lab):
    server(lab, cards=1)
    holder, waiting = lab.submit(gpus=1, bid=400), lab.submit(gpus=1, bid=400)
    for _ in range(3 * HOUR_S // 10):
        lab.tick(10)
    lab.broker.on_cancel(waiting)
    lab.end(holder)
    cheap = lab.submit(gpus=1, bid=100)
    assert (lab.view(cheap).reason, "157." in lab.view(cheap).detail) == ("below_going_price", True)
    lab.standing.balance_micros = lab.standing.income_micros = MICROS
    assert lab.view(lab.submit(gpus=1, bid=400)).reason == "unaffordable"
    assert lab.submit(gpus=1, bid=1, preemptible=True).record.host == "a"


def test_bid_counts_only_as_far_as_the_account_could_keep_it_up(lab):
    long, short = lab.submit(gpus=1, bid=10**6), lab.submit(gpus=1, bid=2000, time_s=600)
    assert server(lab, cards=1).assigned == [short.id]
    assert "counts as 1,300.00" in lab.why(long).lines[-1]


def test_account_in_arrears_gets_no_new_hold_until_it_has_paid(lab):
    server(lab)
    lab.roster.on_condition("a", link.Condition(arrears_micros={"ada": MICROS}))
    holder, plain = lab.submit(gpus=1), lab.submit()
    assert (lab.view(holder).reason, plain.record.host) == ("arrears", "a")
    lab.roster.on_condition("a", link.Condition())
    assert holder.record.host == "a"


@pytest.mark.parametrize("seed", range(10))
def test_rent_and_use_together_never_cost_more_than_the_bid(seed):
    rng, tally, now, paid, offered, rent_due = random.Random(seed), Tally(), 1.0, 0, 0, 0
    for _ in range(500):
        bid = rng.choice([0, 10, 3600]) * MICROS
        rent, elapsed_s = rng.uniform(0, bid), rng.uniform(0.01, 0.3)
        tally.advance(now, bid, rent)
        tally.advance(now := now + elapsed_s, bid)
        due = tally.collect(int(rng.uniform(0, 2) * bid * elapsed_s / HOUR_S))
        paid, offered = paid + sum(due), offered + bid * elapsed_s / HOUR_S
        rent_due += rent * elapsed_s / HOUR_S - due[0]
        assert paid <= offered + 1
        assert -1e-3 <= rent_due < 1.001
