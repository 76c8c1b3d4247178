"""How income flows down the teams by weight. Every split is exact, so nothing is made or lost to rounding."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from tycoon_core.messages.teams import Team, lineage
from tycoon_core.team_rules import LEAST_WEIGHT, parent_of

K = TypeVar("K")
Members = Mapping[str, Mapping[str, float]]
"""Each team's direct members, as accounts with their weights."""


class Division(NamedTuple):
    """Micro-credits an hour: each team's with those beneath it, and what its direct members draw."""

    teams: dict[str, int]
    draws: dict[str, dict[str, int]]

    def by_account(self) -> dict[str, int]:
        parts: Counter[str] = Counter()
        for draws in self.draws.values():
            parts.update(draws)
        return dict(parts)


def split(micros: int, weights: Mapping[K, int]) -> dict[K, int]:
    """Parts that add up to `micros`, each within 1 of its proportion. Some weight must be above 0."""
    total, parts, reached, given = sum(weights.values()), {}, 0, 0
    for key, weight in weights.items():
        reached += weight
        parts[key] = micros * reached // total - given
        given += parts[key]
    return parts


def divide(teams: Iterable[Team], members: Members, pool_micros: int) -> Division:
    """A team with no member anywhere beneath it gets nothing. `teams` must include every parent."""
    return _flow(teams, members, {"": pool_micros})


def lend(
    teams: Iterable[Team], members: Members, division: Division, busy: Collection[str], idle: Collection[str]
) -> dict[str, int]:
    """The hourly income that each busy account borrows, and as a negative what each idle one lends.

    A draw goes to the busy under the nearest team that has any, by weight, and never to the cluster.
    """
    borrowers = {
        name: {account: weight for account, weight in weights.items() if account in busy}
        for name, weights in members.items()
    }
    active = _peopled(borrowers)
    pots: Counter[str] = Counter()
    extra: Counter[str] = Counter()
    for name, draws in division.draws.items():
        if nearest := next((above for above in lineage(name) if above in active), None):
            lent = {account: micros for account, micros in draws.items() if account in idle}
            pots[nearest] += sum(lent.values())
            extra.subtract(lent)
    extra.update(_flow(teams, borrowers, pots).by_account())
    return {account: micros for account, micros in extra.items() if micros}


def _peopled(members: Members) -> set[str]:
    return {above for name, weights in members.items() if weights for above in lineage(name)}


def _flow(teams: Iterable[Team], members: Members, pots: Mapping[str, int]) -> Division:
    peopled = _peopled(members)
    weights: defaultdict[str, dict[tuple[bool, str], float]] = defaultdict(dict)
    for team in teams:
        if team.name in peopled:
            weights[parent_of(team.name)][True, team.name] = team.weight
            for account, weight in members.get(team.name, {}).items():
                weights[team.name][False, account] = weight
    division = Division({}, {})
    for name in sorted(weights, key=len):
        whole = {key: max(1, round(weight / LEAST_WEIGHT)) for key, weight in sorted(weights[name].items())}
        for (is_team, taker), micros in split(pots.get(name, 0) + division.teams.get(name, 0), whole).items():
            (division.teams if is_team else division.draws.setdefault(name, {}))[taker] = micros
    return division
