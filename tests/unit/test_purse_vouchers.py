"""A host takes only the vouchers that it asked the bank for, and charges no more than they hold."""

import random

import msgspec
import pytest

from tycoon_core.errors import Forbidden
from tycoon_core.messages.settlement import Claim, Voucher
from tycoon_core.money import HOUR_S
from tycoon_core.signing import Key, Signed
from tycoon_hostagent.purse import Purse

BANK, STRANGER = Key(b"a" * 32), Key(b"b" * 32)
LIFE_S = 6 * HOUR_S


def voucher(name="v", account="ada", host="h1", micros=100, expires_at=LIFE_S, key=BANK):
    return key.sign(Voucher(name, account, host, micros, expires_at))


def fund(purse, name="v", micros=100, now=0):
    purse.awaited = name
    purse.accept(voucher(name, micros=micros, expires_at=now + LIFE_S), BANK.public, "h1", now)
    return purse


def refusal(purse, signed, now=0):
    with pytest.raises(Forbidden) as caught:
        purse.accept(signed, BANK.public, "h1", now)
    return caught.value.code


@pytest.mark.parametrize(
    ("signed", "code"),
    [
        pytest.param(voucher(key=STRANGER), "bad_signature", id="forged"),
        pytest.param(Signed(voucher(micros=999).payload, voucher().signature), "bad_signature", id="altered"),
        pytest.param(Signed(voucher().payload, b""), "bad_signature", id="unsigned"),
        pytest.param(voucher(host="h2"), "wrong_host", id="another host"),
        pytest.param(voucher(account="bob"), "wrong_host", id="another account"),
        pytest.param(voucher("w"), "replayed", id="not asked for"),
        pytest.param(BANK.sign(Claim("v", {}, False)), "malformed", id="a claim"),
    ],
)
def test_bad_voucher_is_refused_and_changes_nothing(signed, code):
    purse = Purse("ada", awaited="v")
    assert refusal(purse, signed) == code
    assert purse == Purse("ada", awaited="v")


def test_replayed_voucher_is_refused_even_after_a_restart():
    purse = msgspec.msgpack.decode(msgspec.msgpack.encode(fund(Purse("ada"))), type=Purse)
    assert refusal(purse, voucher()) == "replayed"
    assert purse.left_micros == 100


def test_expired_voucher_is_refused_and_handed_back_unspent():
    purse = Purse("ada", awaited="v")
    assert refusal(purse, voucher(), LIFE_S) == "voucher_expired"
    assert purse.charge(1, 10) == 0
    assert purse.tabs[0].claim() == Claim("v", {}, True)


def test_voucher_is_not_charged_once_it_expires():
    purse = fund(Purse("ada"))
    purse.charge(1, 10)
    purse.expire(LIFE_S)
    assert purse.charge(1, 10) == 0
    assert purse.tabs[0].claim() == Claim("v", {1: 10}, True)


def test_oldest_voucher_is_spent_first_and_none_beyond_its_amount():
    purse = fund(fund(Purse("ada")), "w")
    assert purse.charge(1, 130) == 130
    assert [tab.claim() for tab in purse.tabs] == [Claim("v", {1: 100}, True), Claim("w", {1: 30}, False)]
    assert purse.charge(2, 500) == 70


def test_more_is_wanted_before_the_money_or_the_time_runs_out():
    purse = fund(Purse("ada"))
    assert not purse.runs_low(100, 0)
    assert purse.runs_low(100, LIFE_S - 60)
    assert purse.runs_low(100 * HOUR_S, 0)
    purse.charge(1, 60)
    assert purse.runs_low(100, 0)
    assert not purse.runs_low(0, 0)


@pytest.mark.parametrize("seed", range(3))
def test_claims_add_up_to_the_charges_and_a_final_one_never_changes(seed):
    rng, purse, taken, finals = random.Random(seed), Purse("ada"), 0, {}
    for step in range(200):
        purse.expire(now := step * 900)
        if rng.random() < 0.3:
            fund(purse, str(step), rng.randint(1, 500), now)
        taken += purse.charge(rng.randrange(5), rng.randrange(100))
        assert sum(not tab.closed for tab in purse.tabs) <= 3
        for tab in purse.tabs:
            assert tab.total_micros <= tab.voucher.amount_micros
            if tab.closed or tab.voucher.id in finals:
                assert finals.setdefault(tab.voucher.id, tab.claim()) == tab.claim()
    assert sum(sum(tab.claim().charged_micros.values()) for tab in purse.tabs) == taken
