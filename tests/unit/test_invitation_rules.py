"""Invitations as text, and the bank's rules for them."""

import msgspec
import pytest

from tycoon_bank.invitations import Invitations
from tycoon_bank.ledger import Ledger
from tycoon_cli.cluster import network, settings
from tycoon_core import tickets
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.files import dump_document, parse_document
from tycoon_core.messages.invitations import InvitationRequest, Redemption, Succession
from tycoon_core.signing import Key

TICKET = tickets.Ticket("host", None, "0" * 12, "https://a:1", "https://a:2", bytes(32), bytes(range(16)))
TOKEN = tickets.to_text(TICKET)


class Desk:
    def __init__(self):
        self.ledger = Ledger({}, {}, {})
        self.invitations = Invitations(self.ledger, [])

    def invite(self, secret, **request):
        self.invitations.issue(InvitationRequest(life_s=100, **request), secret, "root", 0)

    def redeem(self, secret, key, now=1, **fields):
        """The name that it gives, or the refusal's code."""
        redemption = Redemption(public_key=key.public, **fields)
        try:
            invitation, name = self.invitations.check(secret, redemption, now)
        except TycoonError as error:
            return error.code
        self.invitations.redeem(invitation, name, redemption, now)
        return name


@pytest.fixture
def desk():
    return Desk()


@pytest.mark.parametrize(
    "text", [f"“{TOKEN}”", f"tycoon join '{TOKEN}'", TOKEN.upper(), f"> {TOKEN[:60]} \\\n> {TOKEN[60:]}"]
)
def test_token_survives_mail_and_chat(text):
    assert tickets.from_text(text) == TICKET


def test_every_cut_and_every_typo_is_noticed():
    typos = [TOKEN[:at] + "xy"[TOKEN[at] == "x"] + TOKEN[at + 1 :] for at in range(len(TOKEN) - 1)]
    for text in [*typos, *(TOKEN[:length] for length in range(len(TOKEN)))]:
        with pytest.raises(InvalidInput, match="invitation"):
            tickets.from_text(text)


def test_repeat_uses_nothing_up_and_outlasts_the_expiry(desk):
    desk.invite("s", kind="host", uses=2)
    key = Key.generate()
    assert desk.redeem("s", key, name="a") == desk.redeem("s", key, name="a", now=500) == "a"
    assert desk.redeem("s", key, name="a", tls_key="another") == "host_exists"
    assert desk.redeem("s", Key.generate(), name="b", now=100) == "invitation_expired"
    assert desk.redeem("s", Key.generate(), name="b") == "b"
    assert desk.redeem("s", Key.generate(), name="c") == "invitation_used"
    assert desk.redeem("guess", key, name="a") == "unknown_invitation"


def test_repeat_does_not_undo_a_revocation(desk):
    desk.invite("s", name="ada")
    key = Key.generate()
    desk.redeem("s", key)
    desk.ledger.revoke(desk.ledger.members["ada"], 1)
    assert (desk.redeem("s", key), desk.ledger.members["ada"].public_key) == ("invitation_used", b"")


def test_only_a_host_itself_can_take_its_name_again(desk):
    desk.invite("s", kind="host", uses=9)
    old, new = Key.generate(), Key.generate()
    desk.redeem("s", old, name="a")
    for wrong in (new.sign(Succession(new.public)), old.sign(Succession(old.public))):
        assert desk.redeem("s", new, name="a", succession=wrong) == "host_exists"
    assert desk.redeem("s", new, name="a", succession=old.sign(Succession(new.public))) == "a"


def test_invitation_for_a_new_account_never_takes_over_one_opened_since(desk):
    desk.invite("first", name="ada")
    desk.invite("second", name="ada")
    assert [desk.redeem(secret, Key.generate()) for secret in ("second", "first")] == [
        "ada",
        "account_exists",
    ]


@pytest.mark.parametrize("text", ["10.0.0.5:7420", "https://head", "10.0.0.256", "fe80::1%eth0", "a b", ""])
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(InvalidInput, match="IP address or a DNS name"):
        network.parse_address(text, "--listen")


def test_settings_of_the_first_release_open_and_change_stamp_only_when_it_could_misread_them():
    stored = b"""{"format": "tycoon.local.v1", "cluster": "c", "host": "h", "admin": "ada",
        "admin_key": "AA==", "secret_keys": {"bank": "AQ=="}, "ports": {"bank": 7421}, "cpus": 2,
        "labels": {"a": "b"}, "driver": "auto", "redis_url": null, "is_new": false}"""
    local = parse_document(stored, settings.Settings, "local.json")
    assert (local.public_url("bank"), local.cpus) == ("http://127.0.0.1:7421", 2)
    assert b"tycoon.local.v1" in dump_document(local)

    dedicated = msgspec.structs.replace(local, dedicated="vision", allowed=["ada"])
    assert b"tycoon.local.v2" in dump_document(dedicated)
    assert parse_document(dump_document(dedicated), settings.Settings, "local.json") == dedicated
