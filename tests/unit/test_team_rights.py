"""Who belongs where, and how far a team's administrator may go."""

import pytest

from tycoon_bank import team_edits
from tycoon_bank.authority import check_delegated
from tycoon_bank.economy import Economy
from tycoon_bank.ledger import Ledger
from tycoon_bank.rights import resolve
from tycoon_core.errors import Forbidden
from tycoon_core.messages.accounts import Member, NewAccount
from tycoon_core.messages.policy import Currency, Policy
from tycoon_core.messages.teams import Rights, Team
from tycoon_core.team_rules import checked_policy
from tycoon_core.team_values import make_team, read_settings

KEY = bytes(32)
GROUPS = {"u-ada": ["@phd", "@staff"], "u-bob": ["@phd"]}


def policy(teams, **money):
    made = [make_team(name, read_settings(name, settings)) for name, settings in teams.items()]
    return checked_policy(Policy(teams=made, **money))


def resolved(teams):
    people = [Member(name, "user", KEY, f"u-{name}") for name in ("ada", "bob", "cy")]
    return resolve(policy(teams).teams, [*people, Member("root", "admin", KEY, "root")], GROUPS)


def test_default_team_is_the_most_specific_match_and_then_the_deepest():
    rights = resolved(
        {
            "all": {"default_for": "*"},
            "lab": {"default_for": "ada,@phd"},
            "lab.x": {"default_for": "@phd"},
            "lab.x.y": {"members": "cy"},
        }
    ).rights
    assert [rights[name].default for name in ("ada", "bob", "cy")] == ["lab", "lab.x", "all"]
    assert (rights["ada"].submits, rights["cy"].submits) == (["lab"], ["all", "lab.x.y"])


def test_rights_reach_down_the_tree_and_never_up():
    rights = resolved(
        {"a": {"members": "ada"}, "a.x": {"members": "ada", "admins": "bob"}, "a.x.y": {}}
    ).rights
    everything = ["a", "a.x", "a.x.y"]
    assert rights == {
        "ada": Rights("a.x", everything, []),
        "bob": Rights(None, everything[1:], everything[1:]),
        "root": Rights(None, everything, everything),
    }


def test_member_has_the_weight_of_its_most_specific_entry():
    members = resolved({"a": {"members": "*=9,@phd=2,@staff=3,bob=0.5"}}).members
    assert members == {"a": {"ada": 3, "bob": 0.5, "cy": 9, "root": 9}}


BEFORE = {
    "lab": {"admins": "ada", "members": "ada,bob,dual", "min": "40%", "max": "60%", "max_running": 5},
    "lab.x": {"members": "@phd", "min": "10%", "max_running": 1},
    "other.y": {"members": "cy,dual"},
}


def edit_as(caller, changes, **money):
    ledger = Ledger({}, {}, {})
    for name in ("ada", "bob", "cy", "dual", "loner"):
        ledger.open_account(NewAccount(name=name, public_key=KEY), 0)
    economy = Economy(ledger, policy(BEFORE), {})
    after = {
        name: BEFORE.get(name, {}) | changes.get(name, {})
        for name in BEFORE | changes
        if changes.get(name, {}) is not None
    }
    return check_delegated(caller, economy.plan, economy.draft(policy(after, **money), {}))


@pytest.mark.parametrize(
    "changes",
    [
        {"lab": {"stopped": True, "order": "fair", "submitters": "*"}},
        {"lab": {"members": "ada=5,dual"}},
        {"lab.x": {"weight": 50, "min": "40%", "max_running": None, "admins": "cy"}},
        {"lab.x": None, "lab.new": {"members": "bob,@phd", "default_for": "bob"}},
    ],
)
def test_team_administrator_shares_out_what_the_team_has(changes):
    assert edit_as("ada", changes) == {"ada", "bob", "dual"}
    with pytest.raises(Forbidden):
        edit_as("bob", changes)


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"lab": {"weight": 2}}, "the weight of lab"),
        ({"lab": {"min": "50%"}}, "the min of lab"),
        ({"lab": {"max": None}}, "the max of lab"),
        ({"lab": {"max_running": 6}}, "the max_running of lab"),
        ({"lab": {"admins": "ada,bob"}}, "the admins of lab"),
        ({"lab": None, "lab.x": None}, "remove the team lab"),
        ({"lab.x": {"min": "gpus=8"}}, "guarantee 8 gpus"),
        ({"lab.x": {"members": "loner"}}, "loner a member"),
        ({"lab.x": {"members": "cy"}}, "cy a member"),
        ({"lab.x": {"members": "not-yet"}}, "not-yet a member"),
        ({"lab.x": {"members": "@empty"}}, "@empty a member"),
        ({"lab.x": {"default_for": "*"}}, r"default team of \*"),
        ({"lab.x": {"default_for": "dual"}}, "default team of dual"),
        ({"lab.x.deeper": {"members": "dual"}}, "default team of dual"),
        ({"other.y": {"stopped": True}}, "change the team other.y"),
        ({"lab2": {}}, "add the team lab2"),
    ],
)
def test_team_administrator_cannot_take_more(changes, refusal):
    with pytest.raises(Forbidden, match=refusal):
        edit_as("ada", changes)


@pytest.mark.parametrize("money", [{"income": 5}, {"currency": Currency(income=5)}])
def test_team_administrator_cannot_change_the_currency(money):
    with pytest.raises(Forbidden, match="currency"):
        edit_as("ada", {}, **money)


def test_order_of_entries_is_no_difference():
    old, new = (Policy(teams=[Team(name="a", admins=names)]) for names in (["x", "y"], ["y", "x"]))
    assert team_edits.key_changes(old, new) == []
