"""The CPU market's rule.

A job that bids b and can use c cores gets min(c, b / p), where the price p is the lowest at which the
host is not oversold. It pays p per core-hour, which is therefore never more than b per hour.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

Urgency = Literal["low", "normal", "high", "critical"]
URGENCIES: tuple[Urgency, ...] = get_args(Urgency)
URGENCY_STEP = 16
USEFUL_CORES = 0.05
"""A job starts only if it wins this much, so that jobs never thrash a host."""

CORES_PER_GPU = 8
BYTES_PER_CORE = 4 << 30
ANY_BID = 1e-9
"""Stands for the least that is more than nothing."""

_ROUNDING = 1e-9
_NEVER_GUARANTEED_CORES = 0.01
"""So that there is always something to put a price on."""


class Clearing(NamedTuple):
    price: float
    """In the bids' unit, per core."""
    cores: list[float]


def urgency_rate(pace: float, urgency: Urgency) -> int:
    """What a job bids at this urgency, given what it would bid at `normal`."""
    return max(1, round(pace * URGENCY_STEP ** (URGENCIES.index(urgency) - 1)))


def job_size(cpus: float, mem_bytes: int | None, gpus: int) -> float:
    """In cores, by the resource of which the job takes most. Urgencies and the queue for holds go by this."""
    return max(cpus, (mem_bytes or 0) / BYTES_PER_CORE, gpus * CORES_PER_GPU)


def reaches(bid: float, least: float) -> bool:
    return bid >= least * (1 - 1e-6)


def divide(capacity: float, bids: Sequence[float], caps: Sequence[float]) -> Clearing:
    """Divide `capacity` among positive bids alone."""
    bidders = [i for i, bid in enumerate(bids) if bid > 0 and caps[i] > 0]
    cores = [0.0] * len(bids)
    if sum(caps[i] for i in bidders) <= capacity + _ROUNDING:
        for i in bidders:
            cores[i] = caps[i]
        return Clearing(0.0, cores)
    # Caps bind in order of bid per core. `money[k]` is summed from the small end, so that a huge bid
    # cannot swallow tiny ones in rounding.
    bidders.sort(key=lambda i: bids[i] / caps[i])
    money = [0.0]
    for i in bidders:
        money.append(money[-1] + bids[i])
    left = capacity
    while caps[last := bidders[-1]] * money[len(bidders)] < bids[last] * left and caps[last] < left:
        cores[last] = caps[last]
        left -= caps[bidders.pop()]
    price = money[len(bidders)] / left
    for i in bidders:
        cores[i] = min(caps[i], bids[i] / price)
    return Clearing(price, cores)


def share_leftovers(capacity: float, held: Sequence[float], caps: Sequence[float]) -> list[float]:
    """Top `held` up towards `caps`, evenly, from whatever part of `capacity` nobody holds."""
    left = capacity - sum(held)
    if left <= _ROUNDING:
        return list(held)
    extra = divide(left, [1.0] * len(held), [cap - has for cap, has in zip(caps, held, strict=True)]).cores
    return [has + more for has, more in zip(held, extra, strict=True)]


def clear(capacity: float, bids: Sequence[float], caps: Sequence[float]) -> Clearing:
    """The price and everyone's cores. Jobs that bid nothing share what the others leave."""
    price, cores = divide(capacity, bids, caps)
    return Clearing(price, cores if price else share_leftovers(capacity, cores, caps))


def clear_above(
    floors: Sequence[float], capacity: float, bids: Sequence[float], caps: Sequence[float]
) -> Clearing:
    """As `clear`, but a job whose bid buys less than its floor gets that, and the others the rest."""
    floors = list(map(min, floors, caps))
    scale = min(1, (capacity - _NEVER_GUARANTEED_CORES) / (sum(floors) or 1))
    fixed = [0.0] * len(floors)
    while True:
        price, cores = clear(
            capacity - sum(fixed), bids, [cap * (not has) for cap, has in zip(caps, fixed, strict=True)]
        )
        cores = list(map(max, cores, fixed))
        if not (short := [i for i, floor in enumerate(floors) if cores[i] < floor * scale - _ROUNDING]):
            return Clearing(price, cores)
        for i in short:
            fixed[i] = floors[i] * scale


def pool_caps(capacity: float, caps: Sequence[float], arrays: Sequence[int | None]) -> list[float]:
    """An array is one bidder, which cannot want more than there is: its tasks never raise its own price."""
    totals: defaultdict[int | None, float] = defaultdict(float)
    for cap, array in zip(caps, arrays, strict=True):
        totals[array] += cap * (array is not None)
    return [cap / max(1, totals[array] / capacity) for cap, array in zip(caps, arrays, strict=True)]


def bid_for(capacity: float, bids: Sequence[float], caps: Sequence[float], cores: float) -> float:
    """The least that a newcomer must bid to get this many cores; infinite if no bid would."""
    if clear(capacity, [*bids, 0], [*caps, cores]).cores[-1] >= cores - _ROUNDING:
        return 0.0
    left = capacity - cores
    if left > _ROUNDING:
        return max(divide(left, bids, caps).price * cores, ANY_BID)
    contested = any(bid and cap for bid, cap in zip(bids, caps, strict=True))
    return math.inf if contested or left < -_ROUNDING else ANY_BID
