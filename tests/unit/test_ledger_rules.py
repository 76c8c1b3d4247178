"""The bank's rules neither make nor lose money, whatever the order of events."""

import copy
import itertools
import random
from collections import Counter

import pytest

from tycoon_bank.balances import MINT, TREASURY, held_book
from tycoon_bank.ledger import CLAIM_GRACE_S, VOUCHER_LIFE_S, Ledger, Payment
from tycoon_core.errors import TycoonError
from tycoon_core.messages.accounts import AccountChange, Member, NewAccount
from tycoon_core.messages.settlement import Claim, VoucherRequest
from tycoon_core.money import HOUR_S, MICROS

KEY = bytes(32)
TOO_LATE = VOUCHER_LIFE_S + CLAIM_GRACE_S + 1


def new_ledger(**terms):
    ledger = Ledger({}, {}, {})
    for host in ("h1", "h2"):
        ledger.enrol(Member(host, "host", KEY), 0)
    for name in ("ada", "bob"):
        ledger.open_account(NewAccount(name=name, public_key=KEY, **terms), 0)
    return ledger


def with_voucher():
    """Ada has 1,000 micro-credits, of which voucher `v` holds 100 at h1."""
    ledger = new_ledger(income=0, balance=0.001)
    ledger.issue_voucher(VoucherRequest("v", "ada", "h1", 100), 0)
    return ledger


def balance(ledger, now):
    return ledger.standing("ada", now).balance_micros


def attempt(ledger, rule, *arguments):
    """The code that the rule refuses with, if it does; a refusal must have changed nothing."""
    before = copy.deepcopy((ledger.accounts, ledger.books, ledger.holds, len(ledger.entries)))
    try:
        rule(*arguments)
    except TycoonError as error:
        assert (ledger.accounts, ledger.books, ledger.holds, len(ledger.entries)) == before
        return error.code
    return None


def test_account_starts_with_a_day_of_income_and_earns_by_the_hour():
    assert [balance(new_ledger(), now) for now in (0, HOUR_S)] == [2400 * MICROS, 2500 * MICROS]


def test_income_stops_at_the_cap_which_counts_held_funds():
    ledger = new_ledger(income=10, balance=10, savings_cap=15)
    ledger.issue_voucher(VoucherRequest("v", "ada", "h1", 10 * MICROS), 0)
    assert balance(ledger, 5 * HOUR_S) == 15 * MICROS


def test_time_spent_at_the_cap_is_not_paid_later():
    ledger = new_ledger(income=10, balance=15, savings_cap=15)
    ledger.transfer("ada", "bob", 15 * MICROS, "t", "", 9 * HOUR_S)
    assert balance(ledger, 10 * HOUR_S) == 10 * MICROS
    assert ledger.standing("bob", 10 * HOUR_S).balance_micros == 30 * MICROS


def test_transfers_within_an_hour_make_no_entries_of_income():
    ledger = new_ledger()
    ledger.entries.clear()
    for now in (1, 2, HOUR_S, HOUR_S + 1):
        ledger.transfer("ada", "bob", 1, "t", "", now)
    assert Counter(entry.kind for entry in ledger.entries) == {"transfer": 4, "income": 2}


@pytest.mark.parametrize("seed", range(5))
def test_income_that_waits_for_its_entry_comes_to_the_same(seed):
    lazy, eager = (new_ledger(income=3600, balance=5, savings_cap=10) for _ in range(2))
    rng, now = random.Random(seed), 0
    for _ in range(300):
        now += rng.choice([0, 0.1, 3])
        transfer = (*rng.sample(["ada", "bob"], 2), rng.randrange(1, 9 * MICROS), "t", "", now)
        if not (refusal := attempt(lazy, lazy.transfer, *transfer)):
            eager.pay_income("ada", now)
            eager.pay_income("bob", now)
        assert attempt(eager, eager.transfer, *transfer) == refusal
        assert [lazy.standing(name, now) for name in ("ada", "bob")] == [
            eager.standing(name, now) for name in ("ada", "bob")
        ]


def test_many_vouchers_expire_a_part_at_a_time():
    ledger = new_ledger()
    for number in range(1500):
        ledger.issue_voucher(VoucherRequest(str(number), "ada", "h1", 1), 0)
    assert [(ledger.expire_vouchers(TOO_LATE), len(ledger.holds)) for _ in "12"] == [(True, 500), (False, 0)]


def test_batch_is_judged_by_all_that_it_gives_one_receiver():
    ledger = new_ledger(income=0, balance=20_000)
    payments = [Payment("bob", 5000 * MICROS, "t", "")] * 2
    assert attempt(ledger, ledger.transfer_all, "ada", payments, 0) == "over_ceiling"
    assert attempt(ledger, ledger.transfer_all, "ada", payments[:1], 0) is None


def test_frequent_payments_lose_no_income_to_rounding():
    ledger, rng = new_ledger(income=0.000777, balance=0), random.Random(1)
    for now in sorted(rng.uniform(0, HOUR_S) for _ in range(3000)):
        ledger.pay_income("ada", now)
    assert balance(ledger, HOUR_S) == 777


def test_new_income_applies_only_from_the_change():
    ledger = new_ledger(income=10, balance=0)
    ledger.change_account("ada", AccountChange(income=1), HOUR_S)
    assert balance(ledger, 2 * HOUR_S) == 11 * MICROS


def test_clock_going_backwards_pays_no_hour_twice():
    ledger = new_ledger(income=10, balance=0)
    for now in (HOUR_S, 0, HOUR_S, 0):
        ledger.pay_income("ada", now)
        assert balance(ledger, now) == 10 * MICROS
    assert balance(ledger, 2 * HOUR_S) == 20 * MICROS


def test_clock_once_set_years_ahead_does_not_stop_income_for_years():
    ledger = new_ledger(income=10, balance=0)
    ledger.pay_income("ada", 1e8)
    ledger.transfer("ada", "bob", balance(ledger, 0), "t", "", 0)
    assert balance(ledger, (ledger.currency.savings_hours + 1) * HOUR_S) == 10 * MICROS


@pytest.mark.parametrize(
    ("to", "micros", "code"),
    [
        ("bob", 901, "insufficient_funds"),
        ("ada", 1, "invalid_input"),
        ("eve", 1, "unknown_account"),
        ("h1", 1, "unknown_account"),
        ("bob", 900, None),
    ],
)
def test_transfer_needs_unheld_funds_and_another_person(to, micros, code):
    ledger = with_voucher()
    assert attempt(ledger, ledger.transfer, "ada", to, micros, "t", "", 0) == code


def test_voucher_holds_no_more_than_the_account_has():
    ledger = with_voucher()
    assert ledger.issue_voucher(VoucherRequest("w", "ada", "h2", 5000), 0).amount_micros == 900
    assert (
        attempt(ledger, ledger.issue_voucher, VoucherRequest("x", "ada", "h2", 1), 0) == "insufficient_funds"
    )


def test_repeated_and_reordered_claims_are_paid_once():
    claims = [Claim("v", {1: 10}, False), Claim("v", {1: 30, 2: 5}, False), Claim("v", {1: 30, 2: 20}, True)]
    for order in itertools.permutations(claims):
        ledger = with_voucher()
        for claim in order * 2:
            attempt(ledger, ledger.settle, "h1", claim, 1)
        assert (ledger.books[TREASURY], ledger.books["ada"], ledger.holds) == (50, 950, {})


@pytest.mark.parametrize(
    ("host", "claim", "now", "code"),
    [
        ("h1", Claim("v", {1: 60}, False), 1, "already_paid"),
        ("h1", Claim("v", {1: 101}, True), 1, "over_voucher"),
        ("h1", Claim("v", {1: 0, 2: 41}, False), 1, "over_voucher"),
        ("h2", Claim("v", {1: 70}, False), 1, "wrong_host"),
        ("h1", Claim("v", {1: 70}, False), TOO_LATE, "voucher_expired"),
        ("h1", Claim("other", {1: 70}, False), 1, "voucher_closed"),
        ("h1", Claim("v", {1: 100}, False), TOO_LATE - 2, None),
    ],
)
def test_claim_is_paid_only_within_its_voucher(host, claim, now, code):
    ledger = with_voucher()
    ledger.settle("h1", Claim("v", {1: 60}, False), 0)
    assert attempt(ledger, ledger.settle, host, claim, now) == code


def test_abandoned_voucher_is_returned_after_the_grace():
    ledger = with_voucher()
    ledger.settle("h1", Claim("v", {1: 60}, False), 0)
    ledger.expire_vouchers(TOO_LATE - 2)
    assert ledger.books["ada"] == 900
    ledger.expire_vouchers(TOO_LATE)
    assert (ledger.books["ada"], ledger.holds) == (940, {})


@pytest.mark.parametrize("seed", range(5))
def test_random_operations_conserve_money_and_overdraw_nobody(seed):
    rng, ledger, now = random.Random(seed), new_ledger(income=0.000333, balance=0.001), 0
    for step in range(300):
        now += rng.uniform(-600, HOUR_S)
        name, other, host = rng.choice(["ada", "bob"]), rng.choice(["ada", "bob"]), rng.choice(["h1", "h2"])
        micros = rng.randrange(1, 10 ** rng.randint(1, 4))
        claim = Claim(rng.choice([*ledger.holds, "none"]), {rng.randrange(3): micros}, rng.random() < 0.2)
        operations = [
            (ledger.transfer, name, other, micros, str(step), ""),
            (ledger.issue_voucher, VoucherRequest(str(step), name, host, micros)),
            (ledger.settle, host, claim),
            (ledger.settle, host, claim),
            (ledger.change_account, name, AccountChange(income=micros / MICROS)),
            (ledger.expire_vouchers,),
        ]
        attempt(ledger, *rng.choice(operations), now)
        assert sum(ledger.books.values()) == 0
        assert all(amount >= 0 for book, amount in ledger.books.items() if book != MINT)
        held = sum(hold.left_micros for hold in ledger.holds.values() if hold.voucher.account == name)
        assert ledger.books[held_book(name)] == held
    replayed = Counter()
    for entry in ledger.entries:
        for book, amount in entry.postings:
            replayed[book] += amount
    assert replayed == ledger.books
    assert ledger.books[TREASURY] > 0
