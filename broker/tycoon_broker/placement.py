"""Which waiting job goes next.

A job that finds no room for its memory or cards claims the host that is nearest to having it. Lower bidders
get only what is left beside the claim, or what they should give back in time, so that small jobs cannot
starve a large one that outbids them.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from tycoon_broker.books import Books, HostBook
from tycoon_broker.claims import Claim, in_the_way, stake_out
from tycoon_broker.groups import Group, Kind, Spot
from tycoon_broker.line import Ask, Line, Rules
from tycoon_broker.matching import Matcher, Shape
from tycoon_core.messages.advice import SchedulerCounts

_IDLE_GROUPS = 64
"""Groups are kept for a while after their last job, since the next one is often alike."""


class Waiter(NamedTuple):
    """The first job of a group that waits for memory or cards."""

    job: int
    ask: Ask
    group: Group
    awaited: list[str]
    ready: list[HostBook]
    """Where there is room for some of a gang's ranks."""
    claim: Claim


class Queue:
    def __init__(self, books: Books, rules: Rules) -> None:
        self._books, self._rules = books, rules
        self._counts = SchedulerCounts()
        self.matcher = Matcher(books, self._counts)
        self.waiters: list[Waiter] = []
        """As of the last pass, best first."""
        self._groups: dict[Kind, Group] = {}
        self._idle: OrderedDict[Kind, Group] = OrderedDict()
        self._group_of: dict[int, Group] = {}

    @property
    def counts(self) -> SchedulerCounts:
        self._counts.groups, self._counts.waiting_jobs = len(self._groups), len(self._group_of)
        return self._counts

    @property
    def minds_prices(self) -> bool:
        """Whether a change in running jobs' bids or demands alone could start a job."""
        return any(group.is_outbid_somewhere for group in self._groups.values())

    def look_ahead(self, job_id: int, bid_micros: float) -> None:
        """Examine the hosts for a job now, so that the next pass need not."""
        self._group_of[job_id].choose(bid_micros, lambda host: [])

    def first_like(self, job_id: int) -> int | None:
        """The job that stands for this one in the line."""
        return next(iter(group.jobs)) if (group := self._group_of.get(job_id)) else None

    def waits_for_room(self, job_id: int) -> bool:
        return any(waiter.group is self._group_of.get(job_id) for waiter in self.waiters)

    def claims_above(self, ask: Ask, job_id: int, now: float) -> defaultdict[str, list[Shape]]:
        """What this job must leave, at each host, for the jobs that come before it."""
        claims, place = defaultdict(list), (ask.rank, job_id)
        for waiter in self.waiters:
            if not waiter.claim.lets_pass(ask, now) and (waiter.ask.rank, waiter.job) < place:
                for name in waiter.awaited:
                    claims[name].append(waiter.group.kind.shape)
        return claims

    def put(self, job_id: int, kind: Kind) -> None:
        if (group := self._group_of.get(job_id)) and group.kind == kind:
            return
        self.discard(job_id)
        if kind not in self._groups:
            idle = self._idle.pop(kind, None)
            self._groups[kind] = idle or Group(kind, self._books, self.matcher, self._counts)
        group = self._group_of[job_id] = self._groups[kind]
        group.jobs[job_id] = None

    def discard(self, job_id: int) -> None:
        if group := self._group_of.pop(job_id, None):
            del group.jobs[job_id]
            if not group.jobs:
                self._idle[group.kind] = self._groups.pop(group.kind)
                if len(self._idle) > _IDLE_GROUPS:
                    self._idle.popitem(last=False)

    def place(
        self, ask_of: Callable[[int], Ask | None], now: float
    ) -> Iterator[tuple[int, list[Spot], float]]:
        """Each job that can start, its spots, and the bid at each.

        `ask_of` gives None for a job that may not start a task now. Before it asks for the next, the caller
        puts the job on the hosts' books, and discards it unless it has more tasks.
        """
        self._counts.passes += 1
        self.waiters, claims = [], defaultdict[str, list[Claim]](list)
        line = Line(self._groups.values(), ask_of, self._rules)
        for job_id, ask, group in line:
            spots, awaited = group.choose(ask.weight_micros, partial(_set_aside, claims, ask, now))
            if len(spots) == group.kind.nodes:
                self._counts.placed += len(spots)
                yield job_id, spots, ask.bid_micros
                line.note_start()
            elif awaited:
                claim = self._claim(group, ask, awaited, claims)
                self.waiters.append(Waiter(job_id, ask, group, awaited, [book for book, _ in spots], claim))
                for name in awaited:
                    claims[name].append(claim)

    def _claim(self, group: Group, ask: Ask, hosts: list[str], claims: Mapping[str, list[Claim]]) -> Claim:
        """Nothing is staked on a guess where a guarantee is owed."""
        if ask.guarantors:
            return Claim(group.kind.shape, ask.since, is_planned=False)
        taken = [name for name in hosts if name not in group.hosts_without_room]
        behind = [claim for name in taken for claim in claims[name][:1]]
        return stake_out(group.kind.shape, ask, map(self._books.hosts.__getitem__, hosts), behind)


def _set_aside(claims: Mapping[str, list[Claim]], ask: Ask, now: float, host: str) -> list[Shape]:
    return in_the_way(claims.get(host, ()), ask, now)
