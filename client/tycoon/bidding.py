"""Bidding agents. A strategy turns what a job faces into a bid, and does no I/O.

`Job.steer` runs any strategy from the user's own process. The broker runs these two for jobs with a goal.
"""

import math
from typing import NamedTuple, Protocol

from tycoon.best_response import best_response
from tycoon_core.market import USEFUL_CORES
from tycoon_core.messages.advice import Outlook

__all__ = ["HoldShare", "MeetDeadline", "Outlook", "Strategy", "best_response"]

_STANDBY_BID = 0.001
"""Where cores are free any bid wins them, but no bid would lose them to the first rival."""
_MOST_OF_MARKET = 0.95
"""The last of a contested host's cores have no finite price."""
_SPARE_TIME = 0.05
_SPARE_S = 1
_SPARE_WORK = 0.05
_UNKNOWN_WORK = 0.1
"""With no estimate, a job is taken to need this part of the time that it was given."""
_LATE_EFFORT = 0.1
_LEAST_LATE_EFFORT_S = 60


class Strategy(Protocol):
    def bid(self, outlook: Outlook) -> float:
        """What the job should bid now, in credits per hour."""
        ...


def _bid_for(outlook: Outlook, cores: float) -> float:
    if not outlook.cores:
        return _STANDBY_BID
    bid = outlook.bid_for(cores)
    if cores > outlook.cores * _MOST_OF_MARKET and bid > _STANDBY_BID:
        bid = outlook.bid_for(outlook.cores * _MOST_OF_MARKET)
    return max(bid, _STANDBY_BID)


class HoldShare(NamedTuple):
    """Keep `cores`, or as much of that as can be had for `max_price` credits per core-hour."""

    cores: float
    max_price: float | None = None

    def bid(self, outlook: Outlook) -> float:
        cores = min(self.cores, outlook.usable_cores)
        bid = _bid_for(outlook, cores)
        if self.max_price is None:
            return bid
        return min(bid, self.max_price * min(cores, outlook.cores_at(self.max_price)))


class MeetDeadline(NamedTuple):
    """Finish by `deadline` (Unix seconds) at least cost.

    Each further core costs more than the one before, so the cheapest way is the slowest steady speed that
    arrives in time. A job that is late tries its hardest for a while, and then bids its normal pace.
    """

    deadline: float

    def speed_needed(self, outlook: Outlook) -> float:
        """As a part of full speed, with some time and work to spare. It can be more than 1."""
        span_s = max(self.deadline - outlook.job.submitted_at, _SPARE_S)
        estimate_s, done_s = outlook.estimate_s or span_s * _UNKNOWN_WORK, outlook.done_s
        # Work that has overrun its estimate is expected to go on for as long again as the overrun.
        work_s = max(estimate_s * (1 + _SPARE_WORK) - done_s, estimate_s * _SPARE_WORK, done_s - estimate_s)
        time_s = self.deadline - outlook.now - span_s * _SPARE_TIME - _SPARE_S
        return work_s / time_s if time_s > 0 else math.inf

    def has_given_up(self, outlook: Outlook) -> bool:
        effort_s = max(_LEAST_LATE_EFFORT_S, (self.deadline - outlook.job.submitted_at) * _LATE_EFFORT)
        return outlook.now > self.deadline + effort_s

    def bid(self, outlook: Outlook) -> float:
        if self.has_given_up(outlook):
            return outlook.pace
        cores = min(1, self.speed_needed(outlook)) * outlook.usable_cores
        return _bid_for(outlook, max(cores, USEFUL_CORES * 1.2))
