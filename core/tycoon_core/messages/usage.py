"""Who has used what, by day in UTC."""

from datetime import date
from typing import Literal

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.accounts import Request

MAX_DAYS = 3660
Period = Literal["all", "day", "week", "month", "year"]


class UsageQuery(Request):
    """From `since` to `until`, both included; by default the last 30 days. `team` covers those beneath it.

    An administrator sees all, a team's administrator that team, and anyone else their own.
    """

    since: date | None = None
    until: date | None = None
    by: Literal["user", "team", "both"] = "user"
    period: Period = "all"
    user: str | None = None
    team: str | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise InvalidInput(f"The report would begin on {self.since}, after its end on {self.until}.")


class UsageLine(msgspec.Struct):
    """`period` is its first day. `user` or `team` is None if the report is not by that, or there is no team.

    `jobs` counts the attempts that ended, `core_hours` CPU time used, and the other hours what was held.
    """

    period: date
    user: str | None
    team: str | None
    jobs: int
    core_hours: float
    gpu_hours: float
    gib_hours: float
    spent: float
