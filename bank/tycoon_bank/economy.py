"""Puts a policy into force in a ledger. Like the ledger, it does no I/O and reads no clock.

At every instant, the incomes of the teams' members with all that they lend and borrow add up to the pool.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from tycoon_bank import incomes, savings
from tycoon_bank.ledger import Ledger
from tycoon_bank.rights import Groups, named_groups, resolve
from tycoon_core.messages.accounts import PEOPLE, AccountInfo
from tycoon_core.messages.policy import Policy
from tycoon_core.messages.teams import Rights, Team
from tycoon_core.money import MAX_CREDITS, MICROS, to_micros

_SAVED_HOURS = 24
"""An idle account lends only once it has saved enough to come back at its full pace."""


class Plan(NamedTuple):
    """What a policy means for the accounts as they are. `parts` has the income of each member."""

    policy: Policy
    groups: Groups
    teams: dict[str, Team]
    members: dict[str, dict[str, float]]
    rights: dict[str, Rights]
    division: incomes.Division
    parts: dict[str, int]
    pool_micros: int


class Economy:
    """The policy must be a checked one. The first is taken to be in force already; `adopt` changes it."""

    def __init__(self, ledger: Ledger, policy: Policy, groups: Groups) -> None:
        self._ledger = ledger
        self.plan = self.draft(policy, groups)
        self._lending: tuple[set[str], set[str]] | None = None
        ledger.currency, ledger.parts = policy.currency, self.plan.parts

    def draft(self, policy: Policy, groups: Groups) -> Plan:
        ledger = self._ledger
        people = [each for each in ledger.members.values() if each.role in PEOPLE and not each.revoked]
        members, rights = resolve(policy.teams, people if policy.teams else (), groups)
        if policy.income is None:
            own = (ledger.accounts[name].income_micros for name in set[str]().union(*members.values()))
            pool_micros = min(sum(own), MAX_CREDITS * MICROS)
        else:
            pool_micros = to_micros(policy.income, "income")
        division = incomes.divide(policy.teams, members, pool_micros)
        teams = {team.name: team for team in policy.teams}
        return Plan(policy, groups, teams, members, rights, division, division.by_account(), pool_micros)

    def income_changes(self, plan: Plan) -> dict[str, tuple[int, int]]:
        """The old and the new income of each account whose income the plan would change."""
        changes = {}
        for name in sorted(self.plan.parts.keys() | plan.parts.keys()):
            own = self._ledger.accounts[name].income_micros
            if (old := self.plan.parts.get(name, own)) != (new := plan.parts.get(name, own)):
                changes[name] = old, new
        return changes

    def adopt(self, plan: Plan, now: float, only: Collection[str] | None = None) -> None:
        """For a change by a team's administrator, `only` names the accounts whose savings may follow it."""
        ledger = self._ledger
        old_incomes = {name: old for name, (old, _) in self.income_changes(plan).items()}
        self.plan, self._lending = plan, None
        ledger.set_currency(plan.policy.currency, now)
        ledger.set_parts(plan.parts, now)
        savings.rebalance(ledger, old_incomes, now, only)
        ledger.newcomers.intersection_update(self.strangers())
        self.lend(now)

    def follow_accounts(self, now: float) -> None:
        """Call when an account has been opened, changed, revoked or closed."""
        self.adopt(self.draft(self.plan.policy, self.plan.groups), now)

    def strangers(self) -> list[str]:
        """The accounts whose Unix groups matter, and have not been looked up."""
        if not named_groups(self.plan.policy.teams):
            return []
        members = self._ledger.members.values()
        return [
            each.name for each in members if each.role in PEOPLE and each.unix_user not in self.plan.groups
        ]

    def lend(self, now: float) -> None:
        """Call every so often, and the income of idle members goes to the busy from then on."""
        ledger, plan = self._ledger, self.plan
        busy = {hold.voucher.account for hold in ledger.holds.values() if now < hold.voucher.expires_at}
        busy.intersection_update(plan.parts)
        idle = {
            name
            for name, part in (plan.parts.items() if busy else ())
            if name not in busy
            and (has := ledger.position(name, now)).balance_micros >= min(part * _SAVED_HOURS, has.cap_micros)
        }
        if (busy, idle) != self._lending:
            self._lending = busy, idle
            ledger.set_extras(incomes.lend(plan.policy.teams, plan.members, plan.division, busy, idle), now)

    def info(self, name: str, now: float) -> AccountInfo:
        team = self.plan.rights.get(name, Rights()).default
        return msgspec.structs.replace(self._ledger.info(name, now), team=team)
