"""The policy, which is the tree of teams and the rules of the currency, and requests to change it."""

from typing import Any, Literal

import msgspec

from tycoon_core.messages.accounts import Request
from tycoon_core.messages.teams import Setting, Team, TeamUse

Roll = Literal["members", "submitters", "admins", "default_for"]
ROLLS: tuple[Roll, ...] = ("members", "submitters", "admins", "default_for")
"""The settings of a team that name people."""


class Currency(Setting, frozen=True, kw_only=True, omit_defaults=False):
    """`income` is a new account's, in credits per hour. The hours are hours of an account's income.

    Transfers and earnings take no balance above `ceiling` times its savings cap.
    """

    income: float = 100
    opening_hours: int = 24
    savings_hours: int = 72
    ceiling: float = 4


class Policy(Setting, frozen=True, kw_only=True):
    """The teams divide `income`, in credits per hour; without it, the sum of their members' own incomes."""

    income: float | None = None
    currency: Currency = Currency()
    teams: list[Team] = msgspec.field(default_factory=list)


class PolicyInfo(msgspec.Struct):
    """`revision` counts the changes. `pool` is what the teams divide now, in credits per hour."""

    revision: int
    policy: Policy
    pool: float


class PolicyRequest(Request, kw_only=True):
    """Replaces the whole policy. `revision` is the one that it was made from, if it was.

    Without `force`, it neither undoes what others have changed since that revision nor removes every team.
    """

    policy: Policy
    revision: int | None = None
    dry_run: bool = False
    force: bool = False


class TeamChange(Request, kw_only=True):
    """`settings` replaces fields of the team, and null puts one back to its default.

    `add` and `remove` then change single entries. `weights` adds members, or changes their weights.
    """

    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    add: dict[Roll, list[str]] = msgspec.field(default_factory=dict)
    remove: dict[Roll, list[str]] = msgspec.field(default_factory=dict)
    weights: dict[str, float] = msgspec.field(default_factory=dict)


class TeamInfo(Team, frozen=True, kw_only=True, omit_defaults=False, forbid_unknown_fields=False):
    """`income` is the team's part, with those beneath it. `incomes` has what each direct member draws.

    The bank leaves `use` out, since only the broker knows it.
    """

    income: float
    incomes: dict[str, float]
    use: TeamUse | None = None


class KeyChange(msgspec.Struct):
    """Keys and values are as in a team file, and null is a default. Keys outside any team have no `team`."""

    team: str | None
    key: str
    old: Any
    new: Any


class IncomeChange(msgspec.Struct):
    account: str
    old: float
    new: float


class Difference(msgspec.Struct):
    """What a change did, or in a dry run would do. `keys` includes those of added and removed teams."""

    revision: int
    applied: bool
    added: list[str]
    removed: list[str]
    keys: list[KeyChange]
    incomes: list[IncomeChange]
    notes: list[str]
