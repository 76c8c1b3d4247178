"""The integer program: at most one column for each job, within what each zone has free at each time.

A zone's capacity counts the ranks of all zones inside it. Beside the sums of resources, it counts how many
ranks of each size would fit, since what is free on two hosts cannot serve one rank.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import highspy
import numpy as np
from numpy.typing import NDArray

from tycoon_broker.solver.columns import Choices, Column
from tycoon_broker.solver.problem import Need
from tycoon_broker.solver.timelines import ROUNDING, Layout

Floats = NDArray[np.float64]
_MOST_SIZES = 4
_GAP = 1e-4


def best_columns(choices: Choices, empty: Layout, seed: Layout, limit_s: float) -> list[Column]:
    """The best that is found in the time, starting from the columns that are nearest to the seed."""
    columns = choices.columns
    rows = list(_rows(choices, empty))
    upper = np.array([most for _, _, most in rows])
    starts = np.cumsum([0, *(len(index) for index, _, _ in rows)])
    index, weights = (np.concatenate([row[at] for row in rows]) for at in (0, 1))
    gains = np.array([column.gain for column in columns])
    model: Any = highspy.HighsLp()
    model.num_col_, model.num_row_, model.sense_ = len(columns), len(rows), highspy.ObjSense.kMaximize
    model.col_cost_ = gains * (1e4 / gains.max())
    model.col_lower_, model.col_upper_ = np.zeros(len(columns)), np.ones(len(columns))
    model.row_lower_, model.row_upper_ = np.full(len(rows), -np.inf), upper
    model.integrality_ = [highspy.HighsVarType.kInteger] * len(columns)
    matrix = model.a_matrix_
    matrix.format_, matrix.start_, matrix.index_, matrix.value_ = (
        highspy.MatrixFormat.kRowwise,
        starts,
        index,
        weights,
    )
    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    options = {
        "output_flag": False,
        "threads": 1,
        "time_limit": limit_s,
        "mip_rel_gap": _GAP * (not choices.is_exact),
    }
    for name, value in options.items():
        solver.setOptionValue(name, value)
    solver.passModel(model)
    start: Any = highspy.HighsSolution()
    start.col_value = _nearest(
        choices, seed, np.repeat(np.arange(len(rows)), np.diff(starts)), index, weights, upper
    )
    solver.setSolution(start)
    solver.run()
    found = solver.getSolution()
    values = found.col_value if found.value_valid else start.col_value
    return [column for column, value in zip(columns, values, strict=True) if value > 0.5]


def _nearest(
    choices: Choices,
    seed: Layout,
    rows: NDArray[np.intp],
    index: NDArray[np.intp],
    weights: Floats,
    upper: Floats,
) -> Floats:
    """Each job in the seed's order takes the earliest column of its own seat for which there is room."""
    order, left, values = np.argsort(index, kind="stable"), upper + ROUNDING, np.zeros(len(choices.columns))
    bounds = np.searchsorted(index[order], np.arange(len(values) + 1))
    of_job = defaultdict(list)
    for at, column in enumerate(choices.columns):
        of_job[column.seat.wish.job].append(at)
    for booking in seed.bookings:
        for at in of_job[booking.job]:
            entries = order[bounds[at] : bounds[at + 1]]
            fits = (weights[entries] <= left[rows[entries]]).all()
            if fits and choices.columns[at].seat.covers(*seed.booked[booking.job]):
                left[rows[entries]] -= weights[entries]
                values[at] = 1
                break
    return values


def _rows(choices: Choices, empty: Layout) -> Iterator[tuple[NDArray[np.intp], Floats, float]]:
    """Each is some columns, their weights, and the most that those may add up to."""
    columns, times = choices.columns, choices.times
    seats = list({id(column.seat): column.seat for column in columns}.values())
    numbers = {id(seat): at for at, seat in enumerate(seats)}
    seat_of = np.array([numbers[id(column.seat)] for column in columns])
    _, job_of = np.unique([column.seat.wish.job for column in columns], return_inverse=True)
    for job in range(job_of.max() + 1):
        yield (index := np.flatnonzero(job_of == job)), np.ones(len(index)), 1
    firsts, ends = (
        np.array([column.first for column in columns]),
        np.array([column.end for column in columns]),
    )
    under_way = [np.flatnonzero((firsts <= at) & (at < ends)) for at in range(len(times))]
    free = np.maximum(0, [[line.free_at(time_s) for time_s in times] for line in empty.lines])
    needs = np.array([seat.way.need for seat in seats])
    users: defaultdict[frozenset[int], Counter[int]] = defaultdict(Counter)
    for at, seat in enumerate(seats):
        for zone, count in seat.zones:
            users[zone][at] += count
    for zone in dict.fromkeys([*users, frozenset[int]().union(*users)]):
        ranks = np.zeros(len(seats))
        for inner in (users[each] for each in users if each <= zone):
            ranks[list(inner)] += list(inner.values())
        sizes = Counter(seats[at].way.need for at in np.flatnonzero(ranks))
        for each, capacities in _measures([size for size, _ in sizes.most_common()], needs, free[list(zone)]):
            weights = (ranks * each)[seat_of]
            for index, capacity in zip(under_way, capacities, strict=True):
                index = index[weights[index] > 0]  # noqa: PLW2901
                most = np.zeros(job_of.max() + 1)
                np.maximum.at(most, job_of[index], weights[index])
                if most.sum() > capacity + ROUNDING:
                    yield index, weights[index], capacity + ROUNDING


def _measures(sizes: Sequence[Need], needs: Floats, free: Floats) -> Iterator[tuple[Floats, Floats]]:
    """What a rank of each seat counts for, and what the zone has at each time."""
    if len(sizes) > 1:
        yield from ((needs[:, resource], free[:, :, resource].sum(axis=0)) for resource in range(3))
    if len(sizes) == 1 or len(free) > 1:
        for size in sizes[:_MOST_SIZES]:
            yield _boxes(needs, size), _boxes(free, size).sum(axis=0)


def _boxes(amounts: Floats, size: Need) -> Floats:
    used = [resource for resource in range(3) if size[resource]]
    boxes: Floats = np.floor(amounts[..., used] / np.array(size)[used] + ROUNDING).min(axis=-1)
    return boxes
