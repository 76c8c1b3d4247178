"""Teams share out the pool and never add to it, whatever the order of events."""

import contextlib
import random
from collections import Counter

import pytest

from tycoon_bank import incomes
from tycoon_bank.balances import MINT, TREASURY
from tycoon_bank.economy import Economy
from tycoon_bank.ledger import Ledger
from tycoon_bank.savings import MEMORY_S
from tycoon_core.errors import Conflict, TycoonError
from tycoon_core.messages.accounts import AccountChange, Member, NewAccount
from tycoon_core.messages.policy import Currency, Policy
from tycoon_core.messages.settlement import Claim, VoucherRequest
from tycoon_core.messages.teams import Team
from tycoon_core.money import HOUR_S, MICROS
from tycoon_core.team_rules import checked_policy

KEY = bytes(32)
NAMES = ["ada", "bob", "cy", "dee", "eve"]


def team(name, *members, weight=1, **weights):
    return Team(name=name, weight=weight, members=dict.fromkeys(members, 1) | weights)


class Bank:
    """Five accounts with the usual 100 credits an hour and 2,400 saved, and a host `h`."""

    def __init__(self):
        self.ledger, self.now = Ledger({}, {}, {}), 0
        self.economy = Economy(self.ledger, Policy(), {})
        self.ledger.enrol(Member("h", "host", KEY), 0)
        for name in NAMES:
            self.open(name)

    def do(self, rule, *arguments):
        result = rule(*arguments, self.now)
        self.economy.follow_accounts(self.now)
        return result

    def open(self, name, **terms):
        self.do(self.ledger.open_account, NewAccount(name=name, public_key=KEY, **terms))

    def apply(self, *teams, only=None, **money):
        plan = self.economy.draft(checked_policy(Policy(teams=list(teams), **money)), {})
        self.economy.adopt(plan, self.now, only)

    def hold(self, name, credits=1):
        self.do(self.ledger.issue_voucher, VoucherRequest(name, name, "h", credits * MICROS))

    def settle(self, name, credits=0):
        self.do(self.ledger.settle, "h", Claim(name, {1: credits * MICROS}, True))

    def spend(self, name, credits):
        self.hold(name, credits)
        self.settle(name, credits)

    def read(self, field, names=NAMES):
        return [getattr(self.economy.info(name, self.now), field) for name in names]

    @property
    def minted(self):
        return -self.ledger.books[MINT] / MICROS


@pytest.fixture
def bank():
    return Bank()


def test_income_flows_down_by_weight_and_passes_over_empty_teams(bank):
    bank.apply(
        team("a", "ada", weight=3),
        team("a.x", bob=3, cy=1, weight=2),
        team("a.empty", "nobody", weight=50),
        team("b", "dee", "cy"),
        income=1200,
    )
    assert bank.read("income") == [300, 450, 150 + 150, 150, 100]
    assert bank.read("savings_cap") == [72 * income for income in bank.read("income")]


def test_without_a_pool_teams_only_share_out_what_their_members_bring(bank):
    bank.apply(team("a", "ada", weight=3), team("b", "bob", "ada"))
    assert bank.read("income") == [175, 25, 100, 100, 100]
    bank.apply(team("b", "bob"))
    assert (bank.read("income"), bank.read("savings_cap")) == ([100] * 5, [7200] * 5)


def test_own_savings_cap_holds_in_a_team(bank):
    bank.do(bank.ledger.change_account, "ada", AccountChange(savings_cap=5000))
    bank.apply(team("a", "ada"), income=1000)
    assert bank.read("savings_cap", ["ada"]) == [5000]


def test_revoked_account_leaves_its_part_to_the_others(bank):
    bank.apply(team("a", "ada", "bob"), income=600)
    bank.do(bank.ledger.revoke, bank.ledger.members["bob"])
    assert bank.read("income", ["ada", "bob"]) == [600, 100]


def test_idle_income_goes_to_the_nearest_busy_but_never_across_top_teams(bank):
    bank.apply(team("a.x", "ada", "bob"), team("a.y", "cy", "dee"), team("b", "eve"), income=800)
    assert bank.read("extra_income") == [0] * 5
    bank.hold("ada")
    assert bank.read("extra_income") == [300, 0, 0, 0, 0]
    bank.hold("cy")
    assert (bank.read("extra_income"), bank.read("lent_income")) == ([100, 0, 100, 0, 0], [0, 100, 0, 100, 0])
    bank.now += HOUR_S
    assert bank.read("balance") == [2600, 2400, 2600, 2400, 25 * 400]
    bank.settle("ada")
    bank.settle("cy")
    bank.now += HOUR_S
    assert bank.read("balance")[:4] == [2700, 2500, 2700, 2500]


def test_idle_account_saves_a_day_before_it_lends(bank):
    bank.apply(team("a", "ada", "bob"))
    bank.spend("bob", 100)
    bank.hold("ada")
    assert bank.read("extra_income", ["ada"]) == [0]
    bank.now += HOUR_S
    bank.economy.lend(bank.now)
    assert bank.ledger.standing("ada", bank.now).extra_micros == 100 * MICROS


def test_savings_follow_income_from_those_whose_income_fell(bank):
    before = bank.minted
    bank.apply(team("a", ada=3, bob=1))
    assert (bank.read("balance")[:2], bank.minted) == ([3600, 1200], before)


def test_joining_and_leaving_mints_once_a_month_at_most(bank):
    def join_spend_and_leave():
        before = bank.minted
        bank.apply(team("a", "ada"), income=1000)
        minted = bank.minted - before
        with contextlib.suppress(TycoonError):
            bank.spend("ada", int(bank.read("available", ["ada"])[0]))
        bank.apply()
        return minted

    assert [join_spend_and_leave() for _ in range(3)] == [900 * 24, 0, 0]
    bank.now += MEMORY_S + 1
    assert join_spend_and_leave() > 0


def test_team_administrator_mints_nothing_and_takes_a_members_savings_once(bank):
    bank.apply(team("a", "ada", "bob"))
    bank.do(bank.ledger.transfer, "cy", "bob", 2400 * MICROS, "t", "")
    bank.do(bank.ledger.transfer, "dee", "bob", 2400 * MICROS, "u", "")
    before = bank.minted
    for _ in range(3):
        bank.apply(team("a", ada=3, bob=1), only={"ada", "bob"})
        bank.do(bank.ledger.transfer, "ada", "eve", bank.ledger.books["ada"], "v", "")
        bank.apply(team("a", "ada", "bob"), only={"ada", "bob"})
    assert (bank.read("balance", ["bob"]), bank.minted) == ([7200 - 1200], before)


def test_newcomer_opens_with_a_day_of_its_part(bank):
    bank.apply(team("a", "*"), income=60)
    bank.open("new")
    assert bank.read("balance", ["new"]) == [240]


def test_income_already_due_survives_a_fall_of_the_cap(bank):
    bank.apply(team("a", "ada"), income=100)
    bank.now += 10 * HOUR_S
    bank.apply(team("a", "ada"), income=1)
    assert bank.read("balance", ["ada"]) == [3400]


def test_currency_sets_new_accounts_and_the_caps_that_follow_income(bank):
    bank.do(bank.ledger.change_account, "bob", AccountChange(savings_cap=5000))
    bank.apply(currency=Currency(income=10, opening_hours=2, savings_hours=30))
    bank.open("new")
    assert bank.read("savings_cap", ["ada", "bob", "new"]) == [3000, 5000, 300]
    assert bank.read("balance", ["new"]) == [20]


def test_owner_earns_what_others_pay_up_to_its_ceiling_and_never_its_own_bids(bank):
    bank.apply(currency=Currency(ceiling=1))
    bank.do(bank.ledger.set_owner, "h", "ada")
    bank.spend("ada", 400)
    assert (bank.read("balance", ["ada"]), bank.ledger.books[TREASURY]) == ([2000], 400 * MICROS)
    for name in ("bob", "cy", "dee"):
        bank.spend(name, 2000)
    assert (bank.read("balance", ["ada"]), bank.ledger.books[TREASURY]) == ([7200], 1200 * MICROS)


def test_only_an_administrators_transfer_passes_the_ceiling(bank):
    bank.open("rich", balance=100_000)
    with pytest.raises(Conflict, match="ceiling"):
        bank.do(bank.ledger.transfer, "rich", "ada", 26_401 * MICROS, "t", "")
    bank.do(bank.ledger.transfer, "rich", "ada", 26_400 * MICROS, "t", "")
    bank.do(bank.ledger.change_account, "rich", AccountChange(admin=True))
    bank.do(bank.ledger.transfer, "rich", "ada", MICROS, "t", "")


def test_host_keeps_its_owner_through_a_new_key_but_not_through_revocation(bank):
    bank.do(bank.ledger.set_owner, "h", "ada")
    bank.do(bank.ledger.enrol, Member("h", "host", b"1" * 32))
    assert bank.ledger.owners() == {"h": "ada"}
    bank.do(bank.ledger.revoke, bank.ledger.members["h"])
    assert bank.ledger.owners() == {}


def test_what_a_closed_accounts_vouchers_return_reaches_the_last_heir(bank):
    bank.apply(team("a", "ada", "eve"))
    bank.hold("ada", 400)
    assert bank.do(bank.ledger.close_account, "ada", "bob") == 2000 * MICROS
    bank.do(bank.ledger.close_account, "bob", "cy")
    bank.settle("ada", 100)
    bank.now += HOUR_S
    assert bank.read("balance")[:3] == [0, 0, 7200]
    for rule, *arguments in [
        (bank.ledger.transfer, "cy", "ada", 1, "t", ""),
        (bank.ledger.close_account, "cy", "ada"),
        (bank.ledger.set_owner, "h", "ada"),
        (bank.ledger.change_account, "ada", AccountChange(income=5)),
    ]:
        with pytest.raises(Conflict, match="closed"):
            bank.do(rule, *arguments)


def test_reopened_account_has_an_income_but_no_second_opening_balance(bank):
    bank.do(bank.ledger.close_account, "ada", None)
    bank.now += HOUR_S
    bank.do(bank.ledger.change_account, "ada", AccountChange(public_key=KEY))
    assert [*bank.read("balance", ["ada"]), *bank.read("income", ["ada"])] == [0, 100]


def random_teams(rng):
    paths = rng.sample(["a", "a.x", "a.x.deep", "a.y", "b", "b.x", "c"], rng.randint(1, 6))
    weights = [0.000001, 0.3, 1, 7, 1_000_000]
    return [
        team(
            path,
            weight=rng.choice(weights),
            **{name: rng.choice(weights) for name in rng.sample(NAMES, rng.randrange(4))},
        )
        for path in paths
    ]


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_divides_the_pool_exactly_and_lending_stays_inside_each_top_team(seed):
    rng = random.Random(seed)
    for _ in range(150):
        teams, pool = (
            checked_policy(Policy(teams=random_teams(rng))).teams,
            rng.randrange(10 ** rng.randint(1, 15)),
        )
        members = {
            each.name: {f"{each.name[0]}/{name}": weight for name, weight in each.members.items()}
            for each in teams
        }
        division = incomes.divide(teams, members, pool)
        parts = division.by_account()
        assert sum(parts.values()) == (pool if parts else 0)
        busy = {name for name in parts if rng.random() < 0.3}
        idle = {name for name in parts if name not in busy and rng.random() < 0.7}
        by_top = Counter()
        for name, extra in incomes.lend(teams, members, division, busy, idle).items():
            assert name in busy if extra > 0 else (name in idle and extra == -parts[name])
            by_top[name[0]] += extra
        assert not any(by_top.values())


@pytest.mark.parametrize("seed", range(5))
def test_random_events_never_pay_more_income_than_the_pool(bank, seed):
    rng, ledger, allowed = random.Random(seed), bank.ledger, 0.0
    for _ in range(250):
        name, other = rng.sample(NAMES, 2)
        events = [
            (bank.hold, name, rng.randrange(1, 3000)) if name not in ledger.holds else (bank.settle, name, 1),
            (bank.settle, name, rng.randrange(3000)),
            (bank.do, ledger.transfer, name, other, rng.randrange(1, 10**9), "t", ""),
            (bank.do, ledger.change_account, name, AccountChange(public_key=KEY, income=rng.randrange(300))),
            (bank.do, ledger.set_owner, "h", name),
            (bank.do, ledger.close_account, name, rng.choice([None, other])),
            (bank.do, ledger.revoke, ledger.members[name]),
            (lambda: bank.apply(*random_teams(rng), income=rng.choice([None, 777.7])),),
        ]
        act, *arguments = rng.choices(events, [6, 4, 2, 3, 1, 1, 1, 2])[0]
        with contextlib.suppress(TycoonError):
            act(*arguments)
        plan, hours = bank.economy.plan, rng.uniform(0, 3)
        outside = sum(ledger.accounts[name].income_micros for name in NAMES if name not in plan.parts)
        allowed += hours * (outside + (plan.pool_micros if plan.parts else 0))
        bank.now += hours * HOUR_S
        bank.economy.lend(bank.now)
        assert sum(ledger.books.values()) == sum(each.extra_micros for each in ledger.accounts.values()) == 0
        assert not any(ledger.books[name] for name in NAMES if ledger.accounts[name].closed)
    for name in NAMES:
        ledger.pay_income(name, bank.now)
    paid = sum(-dict(entry.postings)[MINT] for entry in ledger.entries if entry.kind == "income")
    assert allowed / 10 < paid <= allowed
