"""What is free on each host from now on, and the earliest that a way of running a job fits in."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from tycoon_broker.solver.problem import Booking, Host, Need, Problem, Way, Wish

ROUNDING = 1e-6


class Timeline:
    """`free[i]` holds from `times[i]` until the next."""

    def __init__(self, host: Host) -> None:
        self.times, self.free = [0.0], [host.size]
        for holder in host.holders:
            if any(holder.need):
                self.take(0, holder.ends_s, holder.need)

    def take(self, start_s: float, end_s: float, need: Need, times: int = 1) -> None:
        cpus, mem, gpus = (times * each for each in need)
        for at in range(self._split(start_s), self._split(end_s)):
            free = self.free[at]
            self.free[at] = free[0] - cpus, free[1] - mem, free[2] - gpus

    def _split(self, time_s: float) -> int:
        at = bisect_right(self.times, time_s) - 1
        if self.times[at] < time_s:
            self.times.insert(at := at + 1, time_s)
            self.free.insert(at, self.free[at - 1])
        return at

    def free_at(self, time_s: float) -> Need:
        return self.free[bisect_right(self.times, time_s + ROUNDING) - 1]

    def earliest(self, need: Need, time_s: float, start_s: float = 0.0) -> float:
        cpus, mem, gpus = (each - ROUNDING if each else -math.inf for each in need)
        times, last = self.times, len(self.times) - 1
        for at in range(bisect_right(times, start_s) - 1, last + 1):
            if times[at] >= start_s + time_s - ROUNDING:
                break
            free = self.free[at]
            if free[0] < cpus or free[1] < mem or free[2] < gpus:
                if at == last:
                    return math.inf
                start_s = times[at + 1]
        return start_s


def choose(way: Way, candidates: Sequence[Sequence[int]], hosts: Sequence[Host]) -> tuple[int, ...] | None:
    """Distinct hosts for the parts, in their order. Each part's candidates come best first."""
    owners: dict[int, int] = {}
    crowds = Counter[tuple[int, str]]()

    def crowd(at: int, host: int) -> tuple[int, str]:
        return at, hosts[host].labels[key] if (key := way.parts[at].spread) else ""

    def give(at: int, host: int) -> None:
        if host in owners:
            crowds[crowd(owners[host], host)] -= 1
        owners[host] = at
        crowds[crowd(at, host)] += 1

    def allowed(at: int) -> Iterator[int]:
        most = way.parts[at].most or math.inf
        return (host for host in candidates[at] if crowds[crowd(at, host)] < most)

    def add_one(at: int, asked: set[int]) -> bool:
        """A free host, or one from another part that can find a replacement."""
        if (free := next((host for host in allowed(at) if host not in owners), None)) is not None:
            give(at, free)
            return True
        for host in allowed(at):
            if (other := owners[host]) not in asked:
                give(at, host)
                asked.add(other)
                if add_one(other, asked):
                    return True
                give(other, host)
        return False

    for at, part in enumerate(way.parts):
        found = 0
        for host in islice((host for host in allowed(at) if host not in owners), part.count):
            give(at, host)
            found += 1
        if not all(add_one(at, {at}) for _ in range(part.count - found)):
            return None
    return tuple(sorted(owners, key=owners.__getitem__))


def localities(way: Way, sets: Sequence[list[int]], hosts: Sequence[Host]) -> Iterator[list[list[int]]]:
    """Each part's hosts, once for each value of the label that the way's hosts must share."""
    whole = [sets[part.among] for part in way.parts]
    by_value: defaultdict[str, list[list[int]]] = defaultdict(
        lambda: [[] if part.is_bound else among for part, among in zip(way.parts, whole, strict=True)]
    )
    for at, part in enumerate(way.parts):
        for host in whole[at] if part.is_bound else ():
            by_value[hosts[host].labels[way.same]][at].append(host)
    for locality in by_value.values() if way.same else [whole]:
        if all(len(among) >= part.count for part, among in zip(way.parts, locality, strict=True)):
            yield locality


class Layout:
    """A plan on real hosts, built a job at a time."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self.lines = problem, [Timeline(host) for host in problem.hosts]
        self.booked: dict[int, tuple[Way, Booking]] = {}
        self._localities: dict[object, list[list[list[int]]]] = {}
        self._sought = [0.0] * len(problem.hosts)
        uses = Counter(
            (part.among, part.count) for wish in problem.wishes for way in wish.ways for part in way.parts
        )
        for (among, count), ways in uses.items():
            for host in problem.sets[among]:
                self._sought[host] += count * ways / len(problem.sets[among])

    @property
    def bookings(self) -> list[Booking]:
        return sorted((booking for _, booking in self.booked.values()), key=lambda each: each.start_s)

    def localities(self, way: Way) -> list[list[list[int]]]:
        if (key := (way.parts, way.same)) not in self._localities:
            self._localities[key] = list(localities(way, self._problem.sets, self._problem.hosts))
        return self._localities[key]

    def book(self, way: Way, booking: Booking) -> None:
        self.booked[booking.job] = way, booking
        for host in booking.hosts:
            self.lines[host].take(booking.start_s, booking.finish_s, way.need)

    def unbook(self, job: int) -> tuple[Way, Booking]:
        way, booking = self.booked.pop(job)
        for host in booking.hosts:
            self.lines[host].take(booking.start_s, booking.finish_s, way.need, -1)
        return way, booking

    def soonest(
        self, wish: Wish, ways: Sequence[Way], before_s: float = math.inf
    ) -> tuple[Way, Booking] | None:
        """The way that finishes first, if that is before `before_s`."""
        best = None
        for way in ways:
            for locality in self.localities(way):
                if booking := self.fit(wish, way, locality, before_s - way.time_s):
                    best, before_s = (way, booking), booking.finish_s
        return best

    def fit(
        self, wish: Wish, way: Way, locality: Sequence[Sequence[int]], before_s: float = math.inf
    ) -> Booking | None:
        """The earliest start among these hosts, if that is before `before_s`."""
        need, time_s, lines, start_s = way.need, way.time_s, self.lines, 0.0
        ready = {host: -1.0 for among in locality for host in among}
        while start_s < before_s - ROUNDING:
            ready.update(
                {
                    host: lines[host].earliest(need, time_s, start_s)
                    for host, at in ready.items()
                    if at < start_s
                }
            )
            parts = zip(way.parts, locality, strict=True)
            enough_s = max(sorted(map(ready.__getitem__, among))[part.count - 1] for part, among in parts)
            if enough_s > start_s:
                start_s = enough_s
                continue
            order = self._order(wish, start_s)
            free = [
                sorted((host for host in among if ready[host] <= start_s), key=order) for among in locality
            ]
            if hosts := choose(way, free, self._problem.hosts):
                return Booking(wish.job, way.alternative, hosts, start_s, start_s + time_s)
            start_s = min((at for at in ready.values() if at > start_s), default=math.inf)
        return None

    def _order(self, wish: Wish, start_s: float) -> Callable[[int], tuple[float, ...]]:
        """Preferred hosts first, then those that others seek least, then the fullest in cards."""

        def key(host: int) -> tuple[float, ...]:
            cpus, _, gpus = self.lines[host].free_at(start_s)
            return -wish.prefer.get(host, 0), self._sought[host], gpus, -cpus

        return key
