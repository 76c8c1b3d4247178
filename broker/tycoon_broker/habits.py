"""What an account has lately bought, against which its next jobs' urgency and length are judged.

Being judged by its own habits is what makes it useless to call everything critical or to cut every job short.
Only cores that were paid for count, so the use of an idle cluster leaves no mark.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import msgspec

from tycoon_core.market import URGENCY_STEP
from tycoon_core.money import HOUR_S

EVERYONE = "*"
_HALF_LIFE_S = 60 * 86400
_LONGEST_GAP_S = 3 * HOUR_S
"""A clock that jumps must not pass for use."""
_LEAST_HOURS = 1
"""A small cluster's first minutes would otherwise set everyone's habits."""
_URGENCY_DOUBT_H = 2
_TIME_DOUBT_H = 0.4
_SIZE_DOUBT_H = 0.1
"""Habits count for half after so many hours' use of the whole cluster."""
_TIME_POWER, _SIZE_POWER = 1.75, 1.25
"""Above 1, since shares follow bids only in proportion, and it is best to finish the shortest job first."""
_INFLATION_COST = 1.25
"""Above 1, so that always claiming more does worse than never claiming anything."""
_MOST_FOR_WORK = 64


class Work(NamedTuple):
    """What is left of a job, by its own statement: the size of all its tasks, and the time of each."""

    size: float
    time_s: float


class Purchase(NamedTuple):
    """`levels` is how many steps of urgency above normal the job bids."""

    owner: str
    size: float
    levels: float
    work: Work


class Habit(msgspec.Struct):
    """Core-hours, and their sums weighted by levels and by the logarithms of the work that was left."""

    hours: float = 0.0
    levels: float = 0.0
    log_size: float = 0.0
    log_time: float = 0.0
    at: float = 0.0

    def add(self, rates: "Habit", hours: float, now: float) -> None:
        self.fade(now)
        self.hours += rates.hours * hours
        self.levels += rates.levels * hours
        self.log_size += rates.log_size * hours
        self.log_time += rates.log_time * hours

    def fade(self, now: float) -> None:
        kept, self.at = 0.5 ** (max(0.0, now - self.at) / _HALF_LIFE_S), now
        self.hours, self.levels = self.hours * kept, self.levels * kept
        self.log_size, self.log_time = self.log_size * kept, self.log_time * kept


_NO_HABIT = Habit()


class Buying:
    """What is being bought now, as the habits that an hour of it would make."""

    def __init__(self) -> None:
        self.by_owner: defaultdict[str, Habit] = defaultdict(Habit)

    def add(self, purchase: Purchase) -> None:
        owner, size, levels, work = purchase
        log_size, log_time = map(math.log, work)
        for rates in (self.by_owner[owner], self.by_owner[EVERYONE]):
            rates.hours += size
            rates.levels += size * levels
            rates.log_size += size * log_size
            rates.log_time += size * log_time


class Habits:
    def __init__(self, by_owner: dict[str, Habit]) -> None:
        self._by_owner = by_owner
        self._buying = Buying()
        self._at = 0.0

    def observe(self, buying: Buying, now: float) -> None:
        """What is being bought from now on."""
        hours = min(max(0.0, now - self._at), _LONGEST_GAP_S) / HOUR_S
        for owner, rates in self._buying.by_owner.items():
            self._by_owner.setdefault(owner, Habit(at=now)).add(rates, hours, now)
        self._at, self._buying = now, buying

    def for_urgency(self, owner: str, cluster_size: float) -> float:
        """The part of its pace that is left to an account that has mostly claimed more than normal."""
        habit = self._of(owner)
        if habit.levels <= 0:
            return 1.0
        levels = habit.levels / (habit.hours + _URGENCY_DOUBT_H * cluster_size)
        return math.pow(URGENCY_STEP, -_INFLATION_COST * levels)

    def for_work(self, owner: str, work: Work, cluster_size: float) -> float:
        """More for a job that is shorter or smaller than the account's usual. Everyone's habits stand in for
        a newcomer's.
        """
        log_size, log_time, smaller, shorter = math.log(work.size), math.log(work.time_s), 0.0, 0.0
        size_doubt, time_doubt = _SIZE_DOUBT_H * cluster_size or 1, _TIME_DOUBT_H * cluster_size or 1
        for habit in (self._of(EVERYONE), self._of(owner)):
            hours = habit.hours
            smaller = (habit.log_size - hours * log_size + size_doubt * smaller) / (hours + size_doubt)
            shorter = (habit.log_time - hours * log_time + time_doubt * shorter) / (hours + time_doubt)
        factor = math.exp(_SIZE_POWER * smaller + _TIME_POWER * shorter)
        return min(max(factor, 1 / _MOST_FOR_WORK), _MOST_FOR_WORK)

    def _of(self, owner: str) -> Habit:
        if self._by_owner.get(EVERYONE, _NO_HABIT).hours < _LEAST_HOURS:
            return _NO_HABIT
        habit = self._by_owner.get(owner, _NO_HABIT)
        if habit.hours and self._at - habit.at > HOUR_S:
            habit.fade(self._at)
        return habit
