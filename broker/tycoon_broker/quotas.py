"""Teams' limits, guarantees and orders, as they bear on the job that would start next.

No protected job is ever killed, so a guarantee of memory or cards is lent only to jobs that give it back.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tycoon_broker.books import Books
from tycoon_broker.jobs import LiveJob
from tycoon_broker.line import Ask
from tycoon_broker.tallies import CLUSTER, LOAN_S, Tallies, gives_back
from tycoon_broker.teams import CPUS, GPUS, MEMORY, Resources, Teams, words
from tycoon_core.errors import Conflict, InvalidInput
from tycoon_core.market import URGENCIES
from tycoon_core.messages.teams import Team, lineage
from tycoon_core.units import format_duration

_SLACK = 1 + 1e-9


class Limit(NamedTuple):
    """`cap` names a limit on an amount, which later jobs must then leave to this one."""

    detail: str
    cap: tuple[str, str | None, int] | None = None
    code: str = "team_limit"


class Request(NamedTuple):
    """A job as its team sees it. `start` is what one more task, or a whole gang, takes."""

    owner: str
    team: str | None
    start: Resources
    holds: bool
    is_running: bool
    gives_back: bool


class _Bound(NamedTuple):
    """One team's limits on all its jobs, or on one user's."""

    team: Team
    user: str | None
    most: Resources
    running: int | None
    waiting: int | None

    @property
    def who(self) -> str:
        return f"{self.user}, in the team {self.team.name}," if self.user else f"The team {self.team.name}"

    def key(self, name: str) -> str:
        return f"user_{name}" if self.user else name

    def too_large(self, resource: int, needed: float) -> str:
        return (
            f"{self.who} may use {words(resource, self.most[resource])} at once ({self.key('max')}), "
            f"and the job asks for {words(resource, needed)}."
        )


class Quotas:
    def __init__(self, books: Books, live: Mapping[int, LiveJob]) -> None:
        self._live = live
        self.teams, self.tallies = Teams(books), Tallies(books)
        self._claimed: dict[tuple[str, str | None, int], int] = {}
        self.blocked: dict[int, Limit] = {}
        """As of the last pass, for the first job of each group."""

    def check_size(self, owner: str, name: str | None, start: Resources) -> None:
        for bound in self._bounds(owner, name):
            for resource, (needed, most) in enumerate(zip(start, bound.most, strict=True)):
                if needed > most * _SLACK and self.teams.cluster.cpus:
                    raise InvalidInput(bound.too_large(resource, needed), code="team_limit")

    def check_room_to_wait(self, owner: str, name: str | None) -> None:
        for bound in self._bounds(owner, name):
            waiting = self.tallies.of(bound.team.name, bound.user).waiting
            if bound.waiting is not None and waiting >= bound.waiting:
                raise Conflict(
                    f"{bound.who} has {_jobs(waiting)} waiting, and may have {bound.waiting:,} "
                    f"({bound.key('max_waiting')}).",
                    "Submit it when one has started. An array counts as one job.",
                    code="team_limit",
                )

    def _bounds(self, owner: str, name: str | None) -> Iterator[_Bound]:
        teams = self.teams
        for team in teams.chain(name):
            yield _Bound(team, owner, teams.user_maximum(team), team.user_max_running, team.user_max_waiting)
            yield _Bound(team, None, teams.maximum(team), team.max_running, team.max_waiting)

    def request(self, job: LiveJob) -> Request:
        terms, start = job.record.terms, self.tallies.next_start(job)
        returns = gives_back(terms.preemptible, terms.limit_s)
        return Request(terms.owner, terms.team, start, job.shape.holds, bool(job.attempts), returns)

    def ask(self, job: Request, ask: Ask) -> Ask:
        guarantors = self.guarantors(job, starting=True)
        owed_cores = not job.start.gpus and self.owed_cores(job.team) > 0
        return ask._replace(team=job.team, guarantors=guarantors, is_owed=bool(guarantors) or owed_cores)

    def owed_cores(self, name: str | None) -> float:
        """What the team, or one above it, is guaranteed beyond what its running jobs have asked for."""
        chain, tallies = self.teams.chain(name), self.tallies
        return max([0, *(self.teams.minimum(t).cpus - tallies.of(t.name).used.cpus * _SLACK for t in chain)])

    def guarantors(self, job: Request, *, starting: bool) -> tuple[str, ...]:
        """The teams within whose guarantee the job's memory and cards are, or would be once it started."""
        start, found = job.start, []
        for team in self.teams.chain(job.team) if job.holds else ():
            least, used = self.teams.minimum(team), self.tallies.of(team.name).used.plus(start, starting)
            within = all(used[r] <= least[r] * _SLACK for r in (MEMORY, GPUS) if least[r] and start[r])
            if within and least[GPUS if start.gpus else MEMORY]:
                found.append(team.name)
        return tuple(found)

    def begin_pass(self) -> None:
        self._claimed, self.blocked = {}, {}

    def admits(self, job_id: int) -> bool:
        """Ask in the order in which jobs would start."""
        if (
            not self.teams.by_name
            or (limit := self.binding(self.request(self._live[job_id]), self._claimed)) is None
        ):
            return True
        self.blocked[job_id] = limit
        if limit.cap:
            self._claimed.setdefault(limit.cap, job_id)
        return False

    def binding(self, job: Request, claimed: Mapping[tuple[str, str | None, int], int]) -> Limit | None:
        start, owed = job.start, set[int]()
        for bound in self._bounds(job.owner, job.team):
            name, user = bound.team.name, bound.user
            tally = self.tallies.of(name, user)
            if not job.is_running and bound.running is not None and tally.running >= bound.running:
                return Limit(
                    f"{bound.who} has {_jobs(tally.running)} running, and may have {bound.running:,} "
                    f"({bound.key('max_running')})."
                )
            for resource in (r for r in (GPUS, MEMORY, CPUS) if start[r] and (user or r not in owed)):
                used, most, cap = tally.used[resource], bound.most[resource], (name, user, resource)
                if start[resource] > most * _SLACK:  # It claims nothing, or it would keep the others out.
                    too_large = bound.too_large(resource, start[resource])
                    return Limit(f"{too_large} It cannot start unless that limit is raised.")
                if used + start[resource] > most * _SLACK:
                    uses = f"{bound.who} uses {words(resource, used)}, and may use {words(resource, most)}"
                    return Limit(f"{uses} ({bound.key('max')}).", cap)
                if cap in claimed:
                    return Limit(
                        f"{bound.who} may use {words(resource, most)} ({bound.key('max')}), "
                        f"and what is left of that is set aside for job {claimed[cap]}, which comes first."
                    )
            # A guarantee comes before the maximum of a team above, which a sibling may have filled.
            least, after = self.teams.minimum(bound.team), tally.used.plus(start)
            owed.update(r for r in (GPUS, MEMORY, CPUS) if not user and after[r] <= least[r] * _SLACK)
        return self._lent(job) if self.teams.guaranteed and job.holds and not job.gives_back else None

    def _lent(self, job: Request) -> Limit | None:
        start, path = job.start, lineage(job.team or "")
        for resource in (r for r in (GPUS, MEMORY) if start[r]):
            unused = self._unused(resource, path, start[resource])
            after = self.tallies.of(CLUSTER).kept[resource] + start[resource] + sum(unused.values())
            from_own = sum(self._unused(resource, path, 0).values()) - sum(unused.values())
            if (
                any(unused.values())
                and after > self.teams.cluster[resource] * _SLACK
                and from_own * _SLACK < start[resource]
            ):
                team = max(unused, key=unused.__getitem__)
                return Limit(
                    f"It would take part of the {words(resource, unused[team])} that the team {team} is "
                    "guaranteed (min) and does not keep now. "
                    "Only a job with --preemptible, or a --time of at most "
                    f"{format_duration(LOAN_S)}, may borrow that.",
                    code="guaranteed_to_others",
                )
        return None

    def _unused(self, resource: int, path: list[str], more: float) -> dict[str, float]:
        """What must stay within reach of the outermost guaranteed teams, once those on `path` keep `more`."""
        beneath: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for team in self.teams.guaranteed:
            kept = self.tallies.of(team.name).kept[resource] + more * (team.name in path)
            unused = max(self.teams.minimum(team)[resource] - kept, sum(beneath[team.name].values()))
            above = next((each.name for each in self.teams.chain(team.name)[1:] if each.min), CLUSTER)
            beneath[above][team.name] = unused
        return beneath[CLUSTER]

    def line_of(self, job_id: int) -> str | None:
        """The job's team, if that has an order of its own."""
        team = self.teams.by_name.get(self._live[job_id].record.terms.team or "")
        return team.name if team and team.order != "bid" else None

    def turn(self, job_id: int) -> tuple[float, int, int]:
        """Lowest first. Urgency is the priority, and a rate or a goal counts as normal."""
        terms, share = self._live[job_id].record.terms, 0.0
        assert terms.team
        if self.teams.by_name[terms.team].order == "fair":
            used = self.tallies.of(terms.team, terms.owner).used
            share = max(part / (whole or 1) for part, whole in zip(used, self.teams.cluster, strict=True))
        urgency = "normal" if terms.bid.goal else terms.bid.urgency or "normal"
        return round(share, 9), -URGENCIES.index(urgency), job_id


def _jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"
