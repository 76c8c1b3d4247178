"""From the last plan to a better one. There is a whole plan at every stage, so any stage can be the last."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

from tycoon_broker.solver.columns import Column, choices
from tycoon_broker.solver.problem import Booking, Plan, Problem, Wish
from tycoon_broker.solver.slowdowns import allow_for_rivals
from tycoon_broker.solver.timelines import Layout

_MOST_PASSED = 16


def lay_out(problem: Problem) -> Plan:
    """With no solver: each job in turn takes the soonest finish that is left."""
    problem = allow_for_rivals(problem)
    return Plan(_complete(problem, Layout(problem)).bookings)


def solve(problem: Problem, clock: Callable[[], float]) -> Plan:
    began = clock()
    problem = allow_for_rivals(problem)
    best, empty = _seed(problem), Layout(problem)
    if not any(empty.soonest(wish, wish.ways, _finish_s(best, wish)) for wish in problem.wishes):
        return Plan(best.bookings)  # No job waits for another.
    # Only now, so that a broker with no need of the solver never loads it.
    from tycoon_broker.solver.program import best_columns

    options, solver_s = choices(problem, empty, best), 0.0
    if options.columns and (left_s := problem.limit_s - (clock() - began)) > 0:
        before = clock()
        layout = _follow(problem, best_columns(options, empty, best, left_s))
        solver_s = clock() - before
        if problem.is_better(layout.bookings, best.bookings):
            best = layout
    _promote(problem, best)
    return Plan(best.bookings, solver_s)


def _promote(problem: Problem, layout: Layout) -> None:
    """Put each job before the lower bids on its hosts, where that is worth it.

    The solver overlooks a gain that is tiny beside another job's value, or shorter than its grid.
    """
    turns = {wish.job: _turn(wish) for wish in problem.wishes}
    wishes = {wish.job: wish for wish in sorted(problem.wishes, key=_turn) if wish.job in layout.booked}
    for job in wishes:
        own = layout.booked[job][1]
        passed = [
            other
            for other in (wishes if own.start_s else ())
            if turns[other] > turns[job]
            and (booking := layout.booked[other][1]).start_s < own.start_s
            and not set(own.hosts).isdisjoint(booking.hosts)
        ]
        if not 0 < len(passed) <= _MOST_PASSED:
            continue
        before = [layout.unbook(each) for each in (job, *passed)]
        for _, booking in before:
            _book_again(layout, wishes[booking.job], booking)
        after = [layout.booked[booking.job][1] for _, booking in before]
        if not problem.is_better(after, [booking for _, booking in before]):
            for booking in after:
                layout.unbook(booking.job)
            for way, booking in before:
                layout.book(way, booking)


def _finish_s(layout: Layout, wish: Wish) -> float:
    return layout.booked[wish.job][1].finish_s if wish.job in layout.booked else math.inf


def _seed(problem: Problem) -> Layout:
    """The last plan's jobs in its order and on its hosts, and then the new ones."""
    layout, wishes = Layout(problem), {wish.job: wish for wish in problem.wishes}
    for last in problem.last:
        if wish := wishes.get(last.job):
            _book_again(layout, wish, last)
    return _complete(problem, layout)


def _book_again(layout: Layout, wish: Wish, last: Booking) -> None:
    for way in (way for way in wish.ways if way.alternative == last.alternative):
        for locality in layout.localities(way):
            ranks = iter(last.hosts)
            parts = list(zip(way.parts, locality, strict=True))
            kept = [[host for host in islice(ranks, part.count) if host in among] for part, among in parts]
            if sum(map(len, kept)) == len(last.hosts) and (booking := layout.fit(wish, way, kept)):
                layout.book(way, booking)
                return


def _follow(problem: Problem, columns: Iterable[Column]) -> Layout:
    """Each job starts as soon as its hosts allow, which can be between two times of the grid."""
    layout = Layout(problem)
    for column in sorted(columns, key=lambda column: (column.first, -len(column.seat.zones), -column.gain)):
        wish, way, locality, *_ = column.seat
        if booking := layout.fit(wish, way, locality):
            layout.book(way, booking)
    return _complete(problem, layout)


def _complete(problem: Problem, layout: Layout) -> Layout:
    """Move up the jobs that other hosts would serve sooner, and add those that are left, best bid first."""
    wishes = {wish.job: wish for wish in problem.wishes}
    booked = layout.bookings
    for wish in sorted((wish for wish in wishes.values() if wish.job not in layout.booked), key=_turn):
        if found := layout.soonest(wish, wish.ways):
            layout.book(*found)
    for booking in booked:
        wish, (way, _) = wishes[booking.job], layout.unbook(booking.job)
        layout.book(*layout.soonest(wish, wish.ways, booking.finish_s) or (way, booking))
    return layout


def _turn(wish: Wish) -> tuple[float, float, int]:
    way = min(wish.ways, key=lambda way: way.time_s)
    rate = wish.value / way.time_s / sum(part.count for part in way.parts)
    return -float(f"{rate:.5g}"), math.inf if wish.due_s is None else wish.due_s, wish.job
