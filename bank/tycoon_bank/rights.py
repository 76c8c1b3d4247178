"""Turns the entries that teams name into accounts: who is a member where, and who may do what."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tycoon_core.messages.accounts import Member
from tycoon_core.messages.policy import ROLLS
from tycoon_core.messages.teams import Rights, Team, lineage
from tycoon_core.team_rules import ANYONE

Groups = dict[str, list[str]]
"""For each Unix user that has been looked up, those of its groups that teams name, as `@group`."""


class Resolved(NamedTuple):
    members: dict[str, dict[str, float]]
    rights: dict[str, Rights]


def named(teams: Iterable[Team]) -> set[str]:
    return {entry for team in teams for roll in ROLLS for entry in getattr(team, roll)} - {ANYONE}


def named_groups(teams: Iterable[Team]) -> set[str]:
    return {entry for entry in named(teams) if entry.startswith("@")}


def resolve(teams: Sequence[Team], people: Iterable[Member], groups: Groups) -> Resolved:
    """Where several entries match, an account's own counts first, then its groups', then `*`."""
    by_name = {team.name: team for team in teams}
    naming: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    beneath: defaultdict[str, list[str]] = defaultdict(list)
    for team in teams:
        for above in lineage(team.name):
            beneath[above].append(team.name)
        for roll in ROLLS:
            for entry in getattr(team, roll):
                naming[roll, entry].append(team.name)

    def matching(roll: str, entries: Iterable[str]) -> set[str]:
        return {name for entry in entries for name in naming.get((roll, entry), ())}

    def with_those_beneath(names: Iterable[str]) -> set[str]:
        return {below for name in names for below in beneath[name]}

    resolved = Resolved({name: {} for name in by_name}, {})
    for person in people:
        tiers = ([person.name], groups.get(person.unix_user, []), [ANYONE])
        entries = [entry for tier in tiers for entry in tier]
        for tier in reversed(tiers):
            for name in matching("members", tier):
                weights = by_name[name].members
                resolved.members[name][person.name] = max(weights.get(entry, 0) for entry in tier)
        joined = matching("members", entries)
        default = _deepest(next(filter(None, (matching("default_for", tier) for tier in tiers)), joined))
        administers = with_those_beneath(by_name if person.role == "admin" else matching("admins", entries))
        submits = administers | with_those_beneath(joined | matching("submitters", entries))
        if default:
            submits.add(default)
        if submits:
            resolved.rights[person.name] = Rights(default, sorted(submits), sorted(administers))
    return resolved


def _deepest(names: Collection[str]) -> str | None:
    return min(names, key=lambda name: (-name.count("."), name), default=None)
