"""The cluster and its waiting requests as a problem for the planner.

It may be drawn up over several turns of the event loop. What has changed meanwhile does no harm, since the
queue checks every start.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from tycoon_broker import requests
from tycoon_broker.books import HostBook, Stake
from tycoon_broker.jobs import Course, LiveJob, rank_shape
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.line import Ask
from tycoon_broker.matching import Shape
from tycoon_broker.preemption import DEAD_ZONE, GRACE_S
from tycoon_broker.prospects import preference
from tycoon_broker.rooms import room_at
from tycoon_broker.solver.problem import Booking, Holder, Host, Need, Problem, Way, Wish
from tycoon_core.money import HOUR_S, MICROS
from tycoon_core.requests import Alternative

_GIB = 1 << 30
_LEAST_UNTIMED_S = 2 * HOUR_S
_LEAST_OVERRUN = 0.1
_SLOWEST = 0.05
_LEAST_VALUE = 1e-9
_LONGEST_S = 10 * 365 * 86400
_OWED = 1000
"""A job within its team's guarantee is taken to bid this many times the best bid."""


class Snapshot:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self.now = life, life.clock()
        self.problem = Problem([], [], [])
        self.barred: set[int] = set()
        """Jobs that a limit or a want of money keeps waiting. They are planned last."""
        self._books = [book for book in life.books.hosts.values() if book.open]
        self._numbers = {book.name: at for at, book in enumerate(self._books)}
        self._sets: dict[tuple[Shape, frozenset[str], str], int] = {}
        self._labels = [book.labels for book in self._books]
        self._keys: set[str] = set()
        self._books_at = life.books.clock
        self._best_unit_micros = self._best_core_micros = self._best_micros = 0.0
        self._yielding = {
            job: self._price_of(job)
            for job in life.watched.values()
            if job.shape.holds and job.is_preemptible
        }
        self._preferences = cache(self._preferences_for)

    def recall(self, last: Sequence[Booking], hosts: Sequence[Host]) -> None:
        """The last plan, with the hosts that it was made for. Those that have closed since are nowhere."""
        numbers = [self._numbers.get(host.name, -1) for host in hosts]
        self.problem.last = [replace(each, hosts=tuple(numbers[at] for at in each.hosts)) for each in last]

    def changed_hosts(self) -> set[str]:
        """Those whose labels or size may no longer be what the plan was made for."""
        return set(self._life.books.equipped_since(self._books_at))

    def course(self, booking: Booking) -> Course:
        names = tuple(self.problem.hosts[host].name for host in booking.hosts)
        return Course(booking.alternative, names, self.now + booking.start_s, self.now + booking.finish_s)

    def steps(self, jobs: list[LiveJob]) -> Iterator[None]:
        """Fills in the problem. Between two steps the caller may attend to other things."""
        asks = {}
        for job in jobs:
            asks[job] = self._ask(job)
            yield
        self._best_unit_micros = max((_unit_micros(ask) for ask in asks.values()), default=0)
        self._best_core_micros = max(
            (_core_micros(job) for job in asks if job.id not in self.barred), default=0
        )
        self._best_micros = max(
            (ask.bid_micros * job.record.plan.nodes for job, ask in asks.items()), default=0
        )
        for job, ask in asks.items():
            for _, way in requests.usable(job):
                self._way(job, 0, way, frozenset())  # Matching hosts is the slow part, and is remembered.
                yield
            if (wish := self._wish(job, ask)).ways:
                self.problem.wishes.append(wish)
            yield
        for book, labels in zip(self._books, self._labels, strict=True):
            self.problem.hosts.append(
                self._host(book, {key: labels[key] for key in self._keys & labels.keys()})
            )
            yield
        self.problem.last = [each for each in self.problem.last if each.job not in self.barred]

    def _ask(self, job: LiveJob) -> Ask:
        bids, quotas, terms = self._life.bids, self._life.quotas, job.record.terms
        terms.pace_micros = bids.pace(job)
        bids.steer(job, self.now)
        counted, refusal = bids.weigh(job)
        if refusal or (quotas.teams.by_name and quotas.binding(quotas.request(job), {})):
            self.barred.add(job.id)
        return bids.ask(job, counted)

    def _wish(self, job: LiveJob, ask: Ask) -> Wish:
        terms, plan, usable = job.record.terms, job.record.plan, dict(requests.usable(job))
        claims = self._contested(job, ask)
        ways = [self._way(job, at, way, self._lost(way, claims)) for at, way in usable.items()]
        if not (ways := list(filter(self._has_hosts, ways))):  # It can but wait its turn.
            ways = list(
                filter(self._has_hosts, (self._way(job, at, way, frozenset()) for at, way in usable.items()))
            )
        micros = _OWED * (self._best_micros + 1) if ask.is_owed else ask.bid_micros * plan.nodes
        rate = 0 if job.id in self.barred else micros / MICROS
        value = max(_LEAST_VALUE, rate * min(way.time_s for way in usable.values()) / HOUR_S)
        due_s = None if job.due_at is None else job.due_at - self.now
        most_bid = terms.bid.rate(terms.pace_micros) / MICROS
        return Wish(job.id, value, ways, due_s, plan.fade_s or 0, most_bid, self._preferences(plan.prefer))

    def _has_hosts(self, way: Way) -> bool:
        return all(len(self.problem.sets[part.among]) >= part.count for part in way.parts)

    def _way(self, job: LiveJob, at: int, way: Alternative, lost: frozenset[str]) -> Way:
        shapes = zip(job.part_shapes(way), way.parts, strict=True)
        sets = [self._set(shape, lost, way.same * part.is_bound) for shape, part in shapes]
        parts = tuple(map(requests.planned_part, way.parts, sets))
        self._keys.update((way.same, *(part.spread for part in parts)))
        return Way(at, way.time_s, (way.cpus, (way.mem_bytes or 0) / _GIB, way.gpus), parts, way.same)

    def _set(self, shape: Shape, lost: frozenset[str], same: str) -> int:
        """A host may have gained a label since the labels were noted."""
        if (key := (shape, lost, same)) not in self._sets:
            self._sets[key], needed = len(self.problem.sets), {same, shape.spread_label} - {""}
            names = self._life.queue.matcher.matches(shape).cores.keys() & self._numbers.keys()
            hosts = sorted(self._numbers[name] for name in names - lost)
            self.problem.sets.append([host for host in hosts if needed <= self._labels[host].keys()])
        return self._sets[key]

    def _contested(self, job: LiveJob, ask: Ask) -> dict[str, list[Shape]]:
        """Hosts whose room goes to a better plain bid, or would be freed only for a better request."""
        claims = self._life.queue.claims_above(ask, job.id, self.now)
        for holder, price in self._yielding.items():
            if _unit_micros(ask) <= price < self._best_unit_micros:
                claims.update({name: claims[name] for name in holder.hosts})
        return claims

    def _lost(self, way: Alternative, claims: dict[str, list[Shape]]) -> frozenset[str]:
        shape, hosts = rank_shape(way), self._life.books.hosts
        if not shape.holds:
            return frozenset()
        return frozenset(
            name
            for name in claims
            if name in hosts and not room_at(hosts[name]).beside(claims[name]).has_room(shape)
        )

    def _price_of(self, holder: LiveJob) -> float:
        """The bid for each unit that would have a preemptible job make way."""
        return DEAD_ZONE * max(self._life.bids.holder_unit_micros(holder, host) for host in holder.hosts)

    def _preferences_for(self, prefer: str) -> dict[int, float]:
        return {at: preference(book, prefer) for at, book in enumerate(self._books)} if prefer else {}

    def _host(self, book: HostBook, labels: dict[str, str]) -> Host:
        offer, cards = book.offer, {card.uuid for card in book.offer.cards if book.sells(card.uuid)}
        size = (offer.cores, (offer.mem_bytes - book.lacking_bytes) / _GIB, len(cards))
        holders = [Holder(_LEAST_UNTIMED_S, (0, *size[1:]))] * bool(book.ghosts)
        ends_s = {key: self._left_s(book, key, stake) for key, stake in book.stakes.items()}
        for key in sorted(ends_s, key=ends_s.__getitem__, reverse=True):
            stake, hold = book.stakes[key], book.stakes[key].hold
            job = self._life.records.live[stake.job]
            # A shared card is free only when the last of its jobs has ended.
            held = cards.intersection(hold.cards if hold else ())
            cards -= held
            firm = bool(job.record.plan.request) and _core_micros(job) * DEAD_ZONE >= self._best_core_micros
            need: Need = (stake.wanted_cores * firm, hold.mem_bytes / _GIB if hold else 0, len(held))
            holders.append(
                Holder(ends_s[key], need, stake.wanted_cores * (not firm), stake.bid_micros / MICROS)
            )
        return Host(book.name, size, holders, labels)

    def _left_s(self, book: HostBook, key: int, stake: Stake) -> float:
        """A job that has overrun, or that stated no time, is expected to go on for as long again."""
        job = self._life.records.live[stake.job]
        terms, status = job.record.terms, job.hosts[book.name].attempts[key].status
        is_outbid = self._yielding.get(job, math.inf) < self._best_unit_micros
        if not stake.ends_at or terms.cancel or is_outbid:
            return GRACE_S
        if (estimate_s := status.estimate_s or terms.time_s) is None:
            left_s = max(_LEAST_UNTIMED_S, self.now - stake.began_at)
        else:
            left_s = max(
                abs(estimate_s - status.work_s), estimate_s * _LEAST_OVERRUN * (status.work_s >= estimate_s)
            )
        left_s = min(left_s, (terms.limit_s or _LONGEST_S) - status.work_s)
        speed = status.paid_cores / status.wanted_cores if status.wanted_cores else 1
        return max(left_s, _SLOWEST) / min(max(speed, _SLOWEST), 1)


def _core_micros(job: LiveJob) -> float:
    """The most that it may bid for each core."""
    terms = job.record.terms
    return terms.bid.rate(terms.pace_micros) / terms.cpus / job.record.plan.nodes


def _unit_micros(ask: Ask) -> float:
    return math.inf if ask.guarantors else ask.unit_micros or 0
