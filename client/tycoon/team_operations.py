"""What a client can ask and change about teams and the currency, and the report of who used what."""

import contextlib
import os
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any, BinaryIO, Literal

import msgspec

from tycoon.host_operations import HostOperations
from tycoon.session import Steps
from tycoon_core import routes
from tycoon_core.errors import InvalidInput, NotFound, Unavailable
from tycoon_core.messages.policy import (
    ROLLS,
    Difference,
    Policy,
    PolicyInfo,
    PolicyRequest,
    TeamChange,
    TeamInfo,
)
from tycoon_core.messages.teams import TeamUse
from tycoon_core.messages.usage import MAX_DAYS, Period, UsageLine, UsageQuery
from tycoon_core.tokens import BANK, BROKER
from tycoon_core.units import parse_duration

_USE_TIMEOUT_S = 2
Day = date | str | None


class TeamOperations(HostOperations):
    """The modules that read settings are imported late, so that submitting a job never loads them."""

    def teams(self) -> Steps[list[TeamInfo]]:
        """Every team, each before those beneath it. While the broker is down, `use` is None."""
        listed = yield from self.session.call(BANK, routes.TEAMS)
        uses = (yield from self._uses()) if listed else {}
        return [msgspec.structs.replace(team, use=uses.get(team.name)) for team in listed]

    def team(self, name: str) -> Steps[TeamInfo]:
        """One team."""
        team = yield from self.session.call(BANK, routes.TEAM, name=_checked(name))
        return msgspec.structs.replace(team, use=(yield from self._uses()).get(name))

    def _uses(self) -> Steps[dict[str, TeamUse]]:
        try:
            uses = yield from self.session.call(BROKER, routes.TEAM_USE, timeout_s=_USE_TIMEOUT_S)
        except (Unavailable, NotFound):  # A broker from before teams has no such route.
            return {}
        return {use.name: use for use in uses}

    def add_team(self, /, name: str, **settings: Any) -> Steps[Difference]:
        """Add a team, and any that are missing above it. Settings are keys and values of a team file."""
        from tycoon_core.team_values import make_team, read_settings

        return self.session.call(BANK, routes.ADD_TEAM, make_team(name, read_settings(name, settings)))

    def change_team(
        self,
        /,
        name: str,
        *,
        add: Mapping[str, Any] | None = None,
        remove: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Steps[Difference]:
        """Replace the settings that are given; None puts one back to its default.

        `add` and `remove` change single entries, as in `add={"members": ["ada"]}`.
        """
        from tycoon_core.tables import known_keys
        from tycoon_core.team_values import read_entries, read_members, read_settings

        added: dict[Any, Any] = known_keys(add or {}, ROLLS, "In `add`,")
        removed: dict[Any, Any] = known_keys(remove or {}, ROLLS, "In `remove`,")
        checked = read_settings(name, added)
        weights = read_members(added.get("members") or ())
        change = TeamChange(
            settings=msgspec.to_builtins(read_settings(name, settings)),
            add={roll: list(checked[roll] or ()) for roll in added},
            remove={roll: read_entries(entries) for roll, entries in removed.items()},
            weights={entry: weight for entry, weight in weights.items() if weight is not None},
        )
        return self.session.call(BANK, routes.CHANGE_TEAM, change, name=name)

    def remove_team(self, name: str) -> Steps[Difference]:
        """Remove a team that has none beneath it."""
        return self.session.call(BANK, routes.REMOVE_TEAM, name=_checked(name))

    def stop_team(self, name: str) -> Steps[Difference]:
        """Have a team, and those beneath it, take no new jobs."""
        return self.change_team(name, stopped=True)

    def start_team(self, name: str) -> Steps[Difference]:
        """Have a stopped team take jobs again."""
        return self.change_team(name, stopped=False)

    def policy(self) -> Steps[PolicyInfo]:
        """The teams and the currency as they were set, and the income that the teams divide."""
        return self.session.call(BANK, routes.POLICY)

    def export_teams(self) -> Steps[str]:
        """The text of a team file that would change nothing."""
        from tycoon import team_file

        return team_file.dump((yield from self.policy()))

    def apply_teams(
        self,
        source: str | os.PathLike[str] | BinaryIO | Policy,
        *,
        dry_run: bool = False,
        force: bool = False,
    ) -> Steps[Difference]:
        """Replace all teams and the currency with those of a file, at once and whole.

        `force` lets an export undo what others have changed since, and a file remove every team.
        """
        from tycoon import team_file
        from tycoon_core.team_rules import checked_policy

        policy, revision = (
            (checked_policy(source), None) if isinstance(source, Policy) else team_file.load(source)
        )
        request = PolicyRequest(policy=policy, revision=revision, dry_run=dry_run, force=force)
        return self.session.call(BANK, routes.APPLY_POLICY, request)

    def usage(
        self,
        *,
        by: Literal["user", "team", "both"] = "user",
        period: Period = "all",
        since: Day = None,
        until: Day = None,
        user: str | None = None,
        team: str | None = None,
    ) -> Steps[list[UsageLine]]:
        """Use and cost over days in UTC, by default the last 30. A day may be `2027-03-01`, or `7d` ago."""
        query = UsageQuery(_day(since), _day(until), by, period, user, team)
        return self.session.call(BROKER, routes.USAGE, query)


def _checked(name: str) -> str:
    from tycoon_core.team_rules import check_team_name

    return check_team_name(name)


def _day(day: Day) -> date | None:
    if isinstance(day, datetime):
        return day.astimezone(UTC).date()
    if not isinstance(day, str):
        return day
    text = day.strip().lower()
    with contextlib.suppress(ValueError):
        return date.fromisoformat(text)
    with contextlib.suppress(InvalidInput):
        ago_s = parse_duration({"today": "0d", "yesterday": "1d"}.get(text, text.removesuffix("ago")))
        if ago_s <= MAX_DAYS * 86400:
            return (datetime.now(UTC) - timedelta(seconds=ago_s)).date()
    raise InvalidInput(
        f"{day[:80]!r} is not a day.", "Write it like 2027-03-01, today, yesterday, or 7d for a week ago."
    )
