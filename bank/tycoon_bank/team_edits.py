"""Edits of a policy, and the difference that one makes. Each returns a new policy, still to be checked."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tycoon_core.errors import Conflict, InvalidInput, NotFound
from tycoon_core.messages.policy import ROLLS, KeyChange, Policy, TeamChange
from tycoon_core.messages.teams import Team
from tycoon_core.tables import suggestion
from tycoon_core.team_rules import FIELDS, fault, parent_of
from tycoon_core.team_values import money_keys, written


def find(policy: Policy, name: str) -> Team:
    teams = {team.name: team for team in policy.teams}
    if name not in teams:
        hint = suggestion(name, teams) or "`tycoon team` lists them."
        raise NotFound(f"There is no team {name[:300]!r}.", hint, code="unknown_team")
    return teams[name]


def with_team(policy: Policy, team: Team) -> Policy:
    if any(each.name == team.name for each in policy.teams):
        raise Conflict(
            f"The team {team.name} already exists.", "Change it with `tycoon team set`.", code="team_exists"
        )
    return msgspec.structs.replace(policy, teams=[*policy.teams, team])


def without_team(policy: Policy, name: str) -> Policy:
    find(policy, name)
    if beneath := [team.name for team in policy.teams if parent_of(team.name) == name]:
        raise Conflict(f"The team {name} has {', '.join(beneath)[:300]} beneath it.", "Remove those first.")
    return msgspec.structs.replace(policy, teams=[team for team in policy.teams if team.name != name])


def with_change(policy: Policy, name: str, change: TeamChange) -> Policy:
    if unknown := change.settings.keys() - FIELDS.values():
        raise InvalidInput(f"A team has no setting {min(unknown)[:80]!r}.", "See /openapi.json.")
    fields = msgspec.to_builtins(find(policy, name)) | change.settings
    try:
        team = msgspec.convert({key: value for key, value in fields.items() if value is not None}, Team)
    except msgspec.ValidationError as error:
        raise fault(name, "a setting", f"is malformed: {str(error)[:300]}") from None
    rolls: dict[str, Any] = {}
    for roll in ROLLS:
        entries = dict.fromkeys([*getattr(team, roll), *change.add.get(roll, ())], 1.0)
        if roll == "members":
            entries |= team.members | change.weights
        for entry in dict.fromkeys(change.remove.get(roll, ())):
            if entries.pop(entry, None) is None:
                raise fault(name, roll, f"does not name {entry[:80]!r}", f"See `tycoon team show {name}`.")
        rolls[roll] = entries if roll == "members" else list(entries)
    changed = msgspec.structs.replace(team, **rolls)
    return msgspec.structs.replace(
        policy, teams=[changed if each.name == name else each for each in policy.teams]
    )


def key_changes(old: Policy, new: Policy) -> list[KeyChange]:
    changes = _changes(None, money_keys(old.income, old.currency), money_keys(new.income, new.currency))
    before, after = ({team.name: written(team) for team in policy.teams} for policy in (old, new))
    for name in sorted(before.keys() | after.keys()):
        changes += _changes(name, before.get(name, {}), after.get(name, {}))
    return changes


def _changes(team: str | None, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[KeyChange]:
    def unordered(value: Any) -> Any:
        return set(value) if isinstance(value, list) else value

    return [
        KeyChange(team, key, old.get(key), new.get(key))
        for key in {**old, **new}
        if unordered(old.get(key)) != unordered(new.get(key))
    ]
