"""Which waiting job goes next.

A job that finds no room for its memory or cards claims the host that is nearest to having it. Lower bidders
get only what is left beside the claim, or what they should give back in time, so that small jobs cannot
starve a large one that outbids them.
"""

import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tycoon_broker.books import Books, HostBook
from tycoon_broker.claims import Claim, in_the_way, stake_out
from tycoon_broker.groups import Group, Kind, Spot, Verdicts
from tycoon_broker.line import Ask, Lane, Line, Place, Rules
from tycoon_broker.matching import Matcher, Shape
from tycoon_broker.rooms import room_at
from tycoon_core.messages.advice import SchedulerCounts

_IDLE_LANES = 64
"""Lanes are kept for a while after their last job, since the next one is often alike."""
_SHORT_GROUPS = 16
_ALL_TRIED_GROUPS = 256
_DEPTH = 2
"""With more groups than that, a pass leaves a lane once this many of it have found no host."""
AskOf = Callable[[int], Ask | None]
"""It gives None for a job that may not start a task now."""


class Waiter(NamedTuple):
    """The first job of a group that waits for memory or cards."""

    job: int
    ask: Ask
    group: Group
    awaited: list[str]
    ready: list[HostBook]
    """Where there is room for some of a gang's ranks."""
    claim: Claim

    @property
    def place(self) -> Place:
        return self.ask.rank, self.job

    def is_kept_from(self, host: str) -> bool:
        """Whether the holders there are all that stands in its way."""
        return self.group.lacks_only_room(host, self.ask.weight_micros)


class Queue:
    def __init__(self, books: Books, rules: Rules) -> None:
        self._books, self._rules = books, rules
        self._counts = SchedulerCounts()
        self.matcher = Matcher(books, self._counts)
        self.waiters: list[Waiter] = []
        """Those that the last pass tried, best first."""
        self.minds_prices = False
        """Whether a change in running jobs' bids or demands alone could start a job."""
        self.put_off: Callable[[], None] | None = None
        """If set, it is called in place of a pass over a long queue, and must see to one soon."""
        self._waiter_of: dict[Group, Waiter] = {}
        """Also of the groups that stand back, as they were when last tried."""
        self._claimants: defaultdict[str, list[Waiter]] = defaultdict(list)
        self._groups: dict[Kind, Group] = {}
        self._lanes: dict[Kind, Lane] = {}
        self._idle: OrderedDict[Kind, Lane] = OrderedDict()
        self._group_of: dict[int, Group] = {}

    @property
    def counts(self) -> SchedulerCounts:
        self._counts.groups, self._counts.waiting_jobs = len(self._groups), len(self._group_of)
        return self._counts

    @property
    def is_long(self) -> bool:
        """If so, a pass costs enough that several changes had better share one."""
        return len(self._groups) > _SHORT_GROUPS

    def all_waiters(self) -> Iterator[Waiter]:
        """With those that stand back, best first. Nothing may be queued or started meanwhile."""
        tried = {waiter.group for waiter in self.waiters}
        backs = (
            filter(None, (self._waiter_of.get(group) for _, group in lane.back.ordered if group not in tried))
            for lane in self._lanes.values()
        )
        return heapq.merge(self.waiters, *backs, key=lambda waiter: waiter.place)

    def look_ahead(self, job_id: int, bid_micros: float) -> None:
        """Examine the hosts for a job now, so that the next pass need not."""
        self._group_of[job_id].choose(bid_micros, lambda host: [])

    def first_like(self, job_id: int) -> int | None:
        """The job that stands for this one in the line."""
        return group.first if (group := self._group_of.get(job_id)) else None

    def waits_for_room(self, job_id: int) -> bool:
        return self._group_of.get(job_id) in self._waiter_of

    def claims_above(self, ask: Ask, job_id: int, now: float) -> defaultdict[str, list[Shape]]:
        """What this job must leave, at each host, for the jobs that come before it."""
        claims = {host: self._claims_above_at(ask, job_id, now, host) for host in self._claimants}
        return defaultdict(list, {host: shapes for host, shapes in claims.items() if shapes})

    def _claims_above_at(self, ask: Ask, job_id: int, now: float, host: str) -> list[Shape]:
        place = ask.rank, job_id
        return in_the_way((w.claim for w in self._claimants.get(host, ()) if w.place < place), ask, now)

    def put(self, job_id: int, kind: Kind) -> None:
        if (group := self._group_of.get(job_id)) and group.kind != kind:
            self.discard(job_id)
        if (lane := self._lanes.get(common := _common(kind))) is None:
            lane = self._idle.pop(common, None) or Lane(
                Verdicts(common, self._books, self.matcher, self._counts)
            )
            self._lanes[common] = lane
        if kind not in self._groups:
            self._groups[kind] = Group(kind, lane.verdicts)
        group = self._group_of[job_id] = self._groups[kind]
        group.jobs[job_id] = None
        if group.first == job_id:
            lane.bring_forward(group)

    def discard(self, job_id: int) -> None:
        if (group := self._group_of.pop(job_id, None)) is None:
            return
        was_first, lane = group.first == job_id, self._lanes[common := _common(group.kind)]
        del group.jobs[job_id]
        if group.jobs:
            if was_first:  # Its place was that job's.
                lane.bring_forward(group)
            return
        del self._groups[group.kind]
        self._waiter_of.pop(group, None)
        lane.remove(group)
        if not (lane.front or lane.back.of):
            self._idle[common] = self._lanes.pop(common)
            if len(self._idle) > _IDLE_LANES:
                self._idle.popitem(last=False)

    def place(self, ask_of: AskOf, now: float) -> Iterator[tuple[int, list[Spot], float]]:
        """Each job that can start, its spots, and the bid at each.

        Before it asks for the next, the caller puts the job on the hosts' books, and discards it unless it
        has more tasks.
        """
        if self.put_off and self.is_long:
            self.put_off()
            return
        self._counts.passes += 1
        self.waiters, self._claimants, self.minds_prices = [], defaultdict(list), False
        for lane in self._lanes.values():
            for group in lane.front:
                self._waiter_of.pop(group, None)
        depth = _DEPTH if len(self._groups) > _ALL_TRIED_GROUPS else math.inf
        line = Line(self._lanes.values(), ask_of, self._rules, depth)
        for job_id, ask, group in line:
            self._waiter_of.pop(group, None)
            spots, awaited = group.choose(ask.weight_micros, partial(self._claims_at, ask, now))
            if len(spots) == group.kind.nodes:
                self._counts.placed += len(spots)
                yield job_id, spots, ask.bid_micros
                line.note_start()
                continue
            self.minds_prices |= group.is_outbid_somewhere
            if awaited:
                claim, ready = self._claim(group, ask, awaited), [book for book, _ in spots]
                self._waiter_of[group] = waiter = Waiter(job_id, ask, group, awaited, ready, claim)
                self.waiters.append(waiter)
                for name in awaited:
                    self._claimants[name].append(waiter)

    def review(self, ask_of: AskOf, clock: Callable[[], float]) -> Iterator[None]:
        """Bring the places of the groups that stand back up to date. Anything may happen between two steps.

        The next pass tries those that could start, which may be for a reason of their own, such as a time
        limit that lets them backfill.
        """
        for lane in list(self._lanes.values()):
            for group in list(lane.back.of):
                if group in lane.back.of:
                    self._review(lane, group, ask_of(group.first), clock())
                    yield

    def _review(self, lane: Lane, group: Group, ask: Ask | None, now: float) -> None:
        if ask and not self._rules.line_of(group.first):
            claims = partial(self._claims_above_at, ask, group.first, now)
            spots, awaited = group.choose(ask.weight_micros, claims)
            if not spots and bool(awaited) == (group in self._waiter_of):
                lane.send_back(group, (ask.rank, group.first))
                if awaited:
                    self._waiter_of[group] = self._waiter_of[group]._replace(ask=ask, awaited=awaited)
                return
        lane.bring_forward(group)

    def _claims_at(self, ask: Ask, now: float, host: str) -> list[Shape]:
        return in_the_way((waiter.claim for waiter in self._claimants.get(host, ())), ask, now)

    def _claim(self, group: Group, ask: Ask, hosts: list[str]) -> Claim:
        """Nothing is staked on a guess where a guarantee is owed."""
        shape, books = group.kind.shape, [self._books.hosts[name] for name in hosts]
        if ask.guarantors:
            return Claim(shape, ask.since, is_planned=False)
        taken = [book.name for book in books if room_at(book).has_room(shape)]
        behind = [waiter.claim for name in taken for waiter in self._claimants.get(name, [])[:1]]
        return stake_out(shape, ask, books, behind)


def _common(kind: Kind) -> Kind:
    return kind._replace(bidder=None)
