"""Spreads a budget over hosts that each divide themselves in proportion to bids.

At the result, one more credit would gain the same at every host whose bid is neither nothing nor its limit.
The rule is Feldman, Lai and Zhang's (EC 2005), extended to limits and to hosts with no rival.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence

from tycoon_core.errors import InvalidInput

_TOKEN_SHARE = 1e-6
"""Any bid wins all of a host with no rival, so together those hosts get at most this part of the budget."""


def best_response(
    budget: float, worth: Sequence[float], rivals: Sequence[float], most: Sequence[float] | None = None
) -> list[float]:
    """The bids x, at most `budget` in all, that maximise the sum of worth[j] * x[j] / (x[j] + rivals[j]).

    `rivals[j]` is what everyone else bids at host j, and `most[j]` is the highest bid that is of use there.
    Money that no host can use is left unspent.
    """
    limits = [math.inf] * len(worth) if most is None else most
    _check(budget, worth, rivals, limits)
    bids = [0.0] * len(worth)
    contested = []
    for j in range(len(worth)):
        if worth[j] and rivals[j]:
            contested.append(j)
        elif worth[j]:
            bids[j] = float(min(limits[j], budget * _TOKEN_SHARE / len(worth)))
    left = budget - sum(bids)
    hosts = [(worth[j], rivals[j], float(min(limits[j], left))) for j in contested]
    for j, bid in zip(contested, _fill(left, hosts), strict=True):
        bids[j] = bid
    while sum(bids) > budget:  # By rounding alone.
        bids = [math.nextafter(bid, 0) for bid in bids]
    return bids


def _check(budget: float, worth: Sequence[float], rivals: Sequence[float], most: Sequence[float]) -> None:
    if not len(worth) == len(rivals) == len(most):
        raise InvalidInput("The lists worth, rivals and most differ in length.", "Give one number per host.")
    for name, numbers in (("budget", [budget]), ("worth", worth), ("rivals", rivals), ("most", most)):
        for j, number in enumerate(numbers):
            if not (number >= 0 and (number < math.inf or name == "most")):
                where = name if name == "budget" else f"{name}[{j}]"
                kind = "a number" if name == "most" else "a finite number"
                raise InvalidInput(f"The value of {where} must be {kind} from 0 up, not {number}.")


def _fill(budget: float, hosts: Sequence[tuple[float, float, float]]) -> list[float]:
    # Where one more credit gains 1 / level**2, the bid is sqrt(w * y) * level - y, held within its limits.
    # So each bid is a ramp in the level, and between two neighbouring corners all of them are straight.
    ramps = []
    for worth, rival, limit in hosts:
        slope, start = math.sqrt(worth) * math.sqrt(rival), math.sqrt(rival) / math.sqrt(worth)
        ramps.append((start, start + limit / slope, slope, limit))

    def bids_at(level: float) -> list[float]:
        return [
            limit if level >= end else slope * (level - start) if level > start else 0.0
            for start, end, slope, limit in ramps
        ]

    corners = [-1.0, *sorted(corner for ramp in ramps for corner in ramp[:2])]
    above = bisect_right(corners, budget, key=lambda level: sum(bids_at(level)))
    low = bids_at(corners[above - 1])
    if above == len(corners):
        return low
    # Interpolating bids, rather than solving for the level, keeps a budget that is tiny beside its rivals.
    high = bids_at(corners[above])
    part = (budget - sum(low)) / (sum(high) - sum(low))
    return [min(a + part * (b - a), ramp[3]) for a, b, ramp in zip(low, high, ramps, strict=True)]
