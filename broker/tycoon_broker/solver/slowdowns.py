"""Cores are never waited for, since a share now beats none. Rivals for them only make a run take longer."""

from collections import defaultdict

from msgspec.structs import replace

from tycoon_broker.solver.problem import Host, Problem, Way, Wish
from tycoon_broker.solver.timelines import Timeline
from tycoon_core import market

_STEPS = (1.05, 1.5, 2.5, 5)
_SLOWEST = 20
_MOST_CHANGES = 4
"""Of a host's rivals, only the first few that end are seen to."""


def allow_for_rivals(problem: Problem) -> Problem:
    """Each way becomes a few: one for the hosts where the job's bid buys full speed, and slower ones."""
    contested = {
        at: Timeline(host)
        for at, host in enumerate(problem.hosts)
        if any(each.loose_cores for each in host.holders)
    }
    if not contested:
        return problem
    sets = {tuple(among): at for at, among in enumerate(problem.sets)}
    indices = [*problem.sets]

    def index(among: list[int]) -> int:
        if (at := sets.setdefault(tuple(among), len(indices))) == len(indices):
            indices.append(among)
        return at

    def variants(wish: Wish, way: Way) -> list[Way]:
        bid, factors = (
            wish.most_bid / sum(part.count for part in way.parts),
            defaultdict[int, float](lambda: 1),
        )
        for host in contested.keys() & {host for part in way.parts for host in indices[part.among]}:
            factors[host] = _factor(problem.hosts[host], contested[host], way, bid)
        steps = {
            next((step for step in _STEPS if factor <= step), _SLOWEST) for factor in (1, *factors.values())
        }
        if len(steps) == 1:
            return [way]
        found = []
        for step in sorted(steps):
            parts = [[host for host in indices[part.among] if factors[host] <= step] for part in way.parts]
            factor = max(each for each in (1, *factors.values()) if each <= step)
            kept = tuple(
                replace(part, among=index(among)) for part, among in zip(way.parts, parts, strict=True)
            )
            found.append(replace(way, parts=kept, time_s=way.time_s * factor))
        return found

    wishes = [
        replace(wish, ways=[each for way in wish.ways for each in variants(wish, way)])
        for wish in problem.wishes
    ]
    return replace(problem, sets=indices, wishes=wishes)


def _factor(host: Host, line: Timeline, way: Way, bid: float) -> float:
    """How many times its run time the job would take, from when the host first has room."""
    cores, cpus = host.size[0], way.need[0]
    if cpus + sum(each.loose_cores + each.need[0] for each in host.holders) <= cores:
        return 1
    start_s = now_s = line.earliest(way.need, way.time_s)
    left_s = way.time_s
    for change in range(_MOST_CHANGES + 1):
        rivals = [each for each in host.holders if each.ends_s > now_s and each.loose_cores]
        if not rivals:
            break
        bids, caps = [*(each.bid for each in rivals), bid], [*(each.loose_cores for each in rivals), cpus]
        won = market.clear(max(cpus, line.free_at(now_s)[0]), bids, caps).cores[-1]
        speed, next_s = max(won / cpus, 1 / _SLOWEST), min(each.ends_s for each in rivals)
        if change == _MOST_CHANGES or left_s <= (next_s - now_s) * speed:
            left_s /= speed
            break
        left_s, now_s = left_s - (next_s - now_s) * speed, next_s
    return min(_SLOWEST, (now_s - start_s + left_s) / way.time_s) if now_s > start_s else left_s / way.time_s
