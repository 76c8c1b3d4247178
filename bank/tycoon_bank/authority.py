"""What the administrator of a team may change: anything that only shares out what the team has."""

from collections.abc import Mapping

from tycoon_bank.economy import Plan
from tycoon_core.errors import Forbidden
from tycoon_core.messages.teams import Rights, Team, lineage
from tycoon_core.team_rules import FIELDS, describe, exceeds, guarantees

_OWN_KEYS = ("stopped", "members", "submitters", "order")


def check_delegated(caller: str, old: Plan, new: Plan) -> set[str]:
    """Refuse what goes beyond the caller's teams. Returns the members of those that the change touches."""
    if (old.policy.income, old.policy.currency) != (new.policy.income, new.policy.currency):
        raise _refusal(caller, "change the income or the currency")
    administered = set(old.rights.get(caller, Rights()).administers)
    before, after = old.teams, new.teams
    roots = set()
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            if not (line := [above for above in lineage(name) if above in administered]):
                raise _refusal(caller, f"{'change' if name in before else 'add'} the team {name}")
            roots.add(line[-1])
    insiders = set()
    for root in sorted(roots):
        if root not in after:
            raise _refusal(caller, f"remove the team {root}")
        for key, field in FIELDS.items():
            if key not in _OWN_KEYS and getattr(before[root], field) != getattr(after[root], field):
                raise _refusal(caller, f"change the {key} of {root}")
        insiders |= _check_people(caller, root, old, new)
    had, has = guarantees(before), guarantees(after)
    for root in sorted(roots):
        for measure, value in has[root].items():
            if exceeds(value, bound := had[root].get(measure, 0)):
                what = f"guarantee {describe(measure, value)} beneath {root}"
                raise _refusal(caller, f"{what}, which has {describe(measure, bound)}")
    return insiders


def _check_people(caller: str, root: str, old: Plan, new: Plan) -> set[str]:
    """Entries are judged as written, since a name or a group that matches nobody now may do so later."""

    def within(name: str | None) -> bool:
        return name is not None and root in lineage(name)

    def entries(teams: Mapping[str, Team], roll: str) -> set[str]:
        return {entry for name, team in teams.items() if within(name) for entry in getattr(team, roll)}

    def at_home(plan: Plan) -> set[str]:
        return {account for account, rights in plan.rights.items() if within(rights.default)}

    members = {account for name, weights in old.members.items() if within(name) for account in weights}
    if pulled := entries(new.teams, "members") - entries(old.teams, "members") - members:
        raise Forbidden(
            f"{caller} may not make {min(pulled)} a member, which would bring an income into {root}.",
            "Ask an administrator of the cluster. Submitters can be added freely.",
            code="not_allowed",
        )
    added = entries(new.teams, "default_for") - entries(old.teams, "default_for")
    if pulled := (added | at_home(new)) - at_home(old):
        raise _refusal(caller, f"move the default team of {min(pulled)} into {root}")
    return members


def _refusal(caller: str, action: str) -> Forbidden:
    return Forbidden(f"{caller} may not {action}.", "Ask an administrator above it.", code="not_allowed")
