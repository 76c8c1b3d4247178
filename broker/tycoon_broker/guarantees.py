"""Turns teams' guarantees of cores into a floor under each attempt's share, which its host then upholds.

A floor covers only what the attempt is trying to use, so the rest of a guarantee is on the market.
"""

from collections import defaultdict

from tycoon_broker.jobs import Attempt
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core import market
from tycoon_core.messages import link
from tycoon_core.messages.teams import lineage

_STEP_CORES = 0.005


class Guarantees:
    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._any_given = False

    def on_tick(self) -> None:
        life, teams = self._life, self._life.quotas.teams
        if not (teams.guaranteed or self._any_given):
            return
        under: defaultdict[str, list[Attempt]] = defaultdict(list)
        for job in life.placed.values():
            for name in lineage(job.record.terms.team) if job.record.terms.team else ():
                under[name] += (attempt for attempt in job.attempts.values() if attempt.host in life.links)
        floors: defaultdict[int, float] = defaultdict(float)
        taken: defaultdict[str, float] = defaultdict(float)
        for team in teams.guaranteed:
            self._divide(teams.minimum(team).cpus, under[team.name], floors, taken)
        self._any_given = any(floors.values())
        for attempt in (
            attempt for name, attempts in under.items() if "." not in name for attempt in attempts
        ):
            cores = floors[attempt.key]
            if abs(cores - attempt.floor_cores) > _STEP_CORES * bool(cores):
                attempt.floor_cores = cores
                life.links[attempt.host].send(link.Guarantee(attempt.key, cores))

    def _divide(
        self,
        cores: float,
        attempts: list[Attempt],
        floors: defaultdict[int, float],
        taken: defaultdict[str, float],
    ) -> None:
        """What the teams beneath have not been given goes by bids, as far as each host has room."""
        if (cores := cores - sum(floors[attempt.key] for attempt in attempts)) <= _STEP_CORES:
            return
        hosts, wanted_at = self._life.books.hosts, defaultdict[str, float](float)
        wanted = [max(0.0, hosts[a.host].stakes[a.key].wanted_cores - floors[a.key]) for a in attempts]
        for attempt, more in zip(attempts, wanted, strict=True):
            wanted_at[attempt.host] += more
        room = {
            host: min(1, (hosts[host].offer.cores - taken[host]) / (all_ or 1))
            for host, all_ in wanted_at.items()
        }
        caps = [more * room[attempt.host] for attempt, more in zip(attempts, wanted, strict=True)]
        bids = [attempt.status.funded_micros + 1 for attempt in attempts]
        for attempt, more in zip(attempts, market.divide(cores, bids, caps).cores, strict=True):
            floors[attempt.key] += more
            taken[attempt.host] += more
