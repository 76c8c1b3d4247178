"""The choices that the integer program picks among: for each job, a way, some hosts and a time to start.

A small problem lists every set of hosts and every time at which a job could start, so its optimum is the true
one. A large one names only zones of hosts and a grid of times, and the layout then finds the hosts.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tycoon_broker.solver.problem import Booking, Problem, Way, Wish
from tycoon_broker.solver.timelines import ROUNDING, Layout, choose

_MOST_COLUMNS = 4000
_MOST_EXACT_TIMES = 64
_MOST_EXACT_SEATS = 150
_FEWEST_TIMES, _MOST_TIMES = 5, 20
_LOCALITIES = 3
"""Of the racks that would do, each job considers so many, and the one that it has."""


class Seat(NamedTuple):
    """`zones` has a number of ranks for each set of hosts. It cannot start before `ready_s`."""

    wish: Wish
    way: Way
    locality: Sequence[Sequence[int]]
    zones: list[tuple[frozenset[int], int]]
    ready_s: float
    hosts: tuple[int, ...] | None = None

    def covers(self, way: Way, booking: Booking) -> bool:
        if self.hosts:
            return way == self.way and set(self.hosts) == set(booking.hosts)
        return way == self.way and all(any(host in zone for zone, _ in self.zones) for host in booking.hosts)


class Column(NamedTuple):
    """It is under way from the time with the index `first` until before `end`."""

    seat: Seat
    first: int
    end: int
    gain: float


class Choices(NamedTuple):
    times: list[float]
    columns: list[Column]
    is_exact: bool


def choices(problem: Problem, empty: Layout, seed: Layout) -> Choices:
    """A column's gain is over starting, in the slowest way, only after the window."""
    exact = _exact_seats(problem, empty)
    known: dict[object, list[Seat]] = {}
    seats = exact or [seat for wish in problem.wishes for seat in _zone_seats(wish, empty, seed, known)]
    every_time = _every_time(problem, empty) if exact else None
    longest_s = max(way.time_s for wish in problem.wishes for way in wish.ways)
    times = every_time or _grid(longest_s * problem.window, len(seats))
    latest_s: dict[int, float] = {}
    for seat in seats:
        finish_s = max(times[-1], seat.ready_s) + seat.way.time_s
        latest_s[seat.wish.job] = max(latest_s.get(seat.wish.job, 0), finish_s)
    columns = []
    for seat in seats:
        wish, time_s = seat.wish, seat.way.time_s
        outside = problem.worth(wish, latest_s[wish.job] * (1 + ROUNDING))
        for first in range(bisect_left(times, seat.ready_s - ROUNDING), len(times)):
            finish_s = times[first] + time_s
            if (gain := problem.worth(wish, finish_s) - outside) > 0:
                columns.append(Column(seat, first, bisect_left(times, finish_s - ROUNDING), gain))
    return Choices(times, columns, every_time is not None)


def _grid(window_s: float, seats: int) -> list[float]:
    """Finer near now, where the choices are about to be acted on."""
    count = min(max(_MOST_COLUMNS // (seats or 1), _FEWEST_TIMES), _MOST_TIMES) if window_s else 1
    return [window_s * (at / (count - 1 or 1)) ** 2 for at in range(count)]


def _every_time(problem: Problem, empty: Layout) -> list[float] | None:
    """In a plan with no needless wait, a job starts now or when another ends."""
    times = {time_s for line in empty.lines for time_s in line.times}
    for wish in problem.wishes:
        times |= {round(time_s + way.time_s, 9) for time_s in times for way in wish.ways}
        if len(times) > _MOST_EXACT_TIMES:
            return None
    return sorted(times)


def _exact_seats(problem: Problem, empty: Layout) -> list[Seat] | None:
    offers = [
        (wish, way, locality)
        for wish in problem.wishes
        for way in wish.ways
        for locality in empty.localities(way)
    ]
    sizes = (zip(way.parts, locality, strict=True) for _, way, locality in offers)
    if (
        sum(math.prod(math.comb(len(among), part.count) for part, among in each) for each in sizes)
        > _MOST_EXACT_SEATS
    ):
        return None
    seats = []
    for wish, way, locality in offers:
        subsets = [
            itertools.combinations(among, part.count) for part, among in zip(way.parts, locality, strict=True)
        ]
        for picked in itertools.product(*subsets):
            if choose(way, picked, problem.hosts) and (fit := empty.fit(wish, way, picked)):
                zones = [(frozenset([host]), 1) for host in fit.hosts]
                seats.append(Seat(wish, way, picked, zones, fit.start_s, fit.hosts))
    return seats


def _zone_seats(wish: Wish, empty: Layout, seed: Layout, known: dict[object, list[Seat]]) -> Iterator[Seat]:
    """Running jobs only ever free room, so when a seat is ready does not depend on the run time."""
    for way in wish.ways:
        if (key := (way.parts, way.same, way.need)) not in known:
            counts = [part.count for part in way.parts]
            known[key] = [
                Seat(
                    wish, way, locality, list(zip(map(frozenset, locality), counts, strict=True)), fit.start_s
                )
                for locality in empty.localities(way)
                if (fit := empty.fit(wish, way, locality))
            ]
        seats = [seat._replace(wish=wish, way=way) for seat in known[key]]
        # Jobs that are alike look at different ones of the racks that are ready soonest.
        soonest = sorted(seats, key=lambda seat: seat.ready_s)[: 2 * _LOCALITIES]
        turned = soonest[(turn := wish.job % (len(soonest) or 1)) :] + soonest[:turn]
        yield from (kept := turned[:_LOCALITIES])
        if len(seats) > len(kept) and (booked := seed.booked.get(wish.job)):
            yield from (seat for seat in seats if seat.covers(*booked) and not any(seat is k for k in kept))
