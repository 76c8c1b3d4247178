"""A token is good for one signer, one audience, one cluster and a short time."""

import math

import pytest

from tycoon_core import signing, tokens
from tycoon_core.errors import InvalidInput, Unauthenticated
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.settlement import Voucher

KEY, OTHER_KEY = signing.Key(b"a" * 32), signing.Key(b"b" * 32)
MEMBERS = {"ada": Member("ada", "user", KEY.public)}
NOW = 1000.0


def token(key=KEY, cluster="lab", subject="ada", audience="bank", now=NOW, life_s=60):
    return tokens.issue(key, cluster, subject, audience, now, life_s)


def refusal(text, members=MEMBERS, now=NOW):
    with pytest.raises(Unauthenticated) as caught:
        tokens.authenticate(text, "lab", "bank", members, now)
    assert caught.value.hint
    return caught.value.code


def test_token_names_its_signer_until_it_expires():
    assert tokens.authenticate(token(), "lab", "bank", MEMBERS, NOW + 59) == MEMBERS["ada"]
    assert refusal(token(), now=NOW + 60) == "token_expired"


def test_accepted_token_stops_working_when_the_key_is_replaced():
    tokens.authenticate(token(), "lab", "bank", MEMBERS, NOW)
    assert refusal(token(), {"ada": Member("ada", "user", OTHER_KEY.public)}) == "bad_signature"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"key": OTHER_KEY}, "bad_signature"),
        ({"cluster": "elsewhere"}, "wrong_audience"),
        ({"audience": "host:a"}, "wrong_audience"),
        ({"subject": "bob"}, "unknown_account"),
        ({"now": NOW + 1e6}, "token_expired"),
        ({"now": math.nan}, "token_expired"),
    ],
)
def test_forged_or_misdirected_token_is_refused(change, code):
    assert refusal(token(**change)) == code


def test_token_with_any_byte_altered_is_refused():
    signed = signing.from_text(token())
    data = signed.signature + signed.payload
    for at in range(len(data)):
        altered = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        refusal(signing.to_text(signing.Signed(altered[64:], altered[:64])))


def test_voucher_does_not_pass_for_a_token():
    assert refusal(signing.to_text(KEY.sign(Voucher("v", "ada", "bank", 1, NOW + 60)))) == "malformed"


@pytest.mark.parametrize("text", ["", "not base64!", "é", "AAAA", "A" * 5000, token()[:-8]], ids=len)
def test_garbage_is_refused(text):
    assert refusal(text) == "malformed"


@pytest.mark.parametrize("life_s", [0, -1, math.nan, tokens.MAX_LIFE_S + 1])
def test_token_is_not_issued_for_a_senseless_life(life_s):
    with pytest.raises(InvalidInput):
        token(life_s=life_s)
