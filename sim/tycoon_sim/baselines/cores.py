"""Runs the jobs that a host has admitted. Its cores are divided again, for free, whenever they change."""

import math
from bisect import bisect_left, insort

from tycoon_core.market import divide
from tycoon_sim.baselines.rooms import ROUNDING
from tycoon_sim.baselines.rules import Rank, Rules


class _Party:
    """One party's jobs on one host. Each either moves, and has an end, or stands, and has time left."""

    def __init__(self, rules: Rules, starts: dict[int, float]) -> None:
        self._rules, self._jobs, self._starts = rules, rules.jobs, starts
        self.queue: list[Rank] = []
        self.wanted = 0.0
        self.next_end_s = math.inf
        self._speeds: dict[int, float] = {}
        self._ends_s: dict[int, float] = {}
        self._left_s: dict[int, float] = {}
        self._given = 0.0
        self._changed = self._slowed = False

    def add(self, index: int) -> None:
        insort(self.queue, self._rules.order(index))
        self.wanted += self._jobs[index].cpus
        self._left_s[index] = self._jobs[index].run_s
        self._changed = True

    def pop_ended(self, now_s: float) -> list[int]:
        ended = [index for index, end_s in self._ends_s.items() if end_s <= now_s + ROUNDING]
        for index in ended:
            del self._speeds[index], self._ends_s[index]
            del self.queue[bisect_left(self.queue, self._rules.order(index))]
            self.wanted -= self._jobs[index].cpus
        self._changed = True
        return ended

    def give(self, cores: float, now_s: float) -> None:
        if cores == self._given and not self._changed:
            return
        slowed = cores < self.wanted - ROUNDING
        if slowed:
            speeds = self._split(cores)
            speeds.update(dict.fromkeys(self._speeds.keys() - speeds.keys(), 0.0))
        else:
            speeds = dict.fromkeys([*self._left_s, *(self._speeds if self._slowed else ())], 1.0)
        self._given, self._changed, self._slowed = cores, False, slowed
        for index, speed in speeds.items():
            if speed == (was := self._speeds.get(index, 0.0)):
                continue
            if was:
                left_s = (self._ends_s[index] - now_s) * was
            else:
                left_s = self._left_s.pop(index)
                self._starts.setdefault(index, now_s)
            if speed:
                self._speeds[index], self._ends_s[index] = speed, now_s + left_s / speed
            else:
                del self._speeds[index], self._ends_s[index]
                self._left_s[index] = left_s
        self.next_end_s = min(self._ends_s.values(), default=math.inf)

    def _split(self, cores: float) -> dict[int, float]:
        # Parts of a card never add up to more than the card, so only cores slow a job.
        jobs = self._jobs
        if self._rules.shares_evenly:
            indexes = [*self._speeds, *self._left_s]
            given = divide(cores, [1.0] * len(indexes), [jobs[index].cpus for index in indexes]).cores
            return {index: jobs[index].speed(has) for index, has in zip(indexes, given, strict=True)}
        speeds = {}
        for rank in self.queue:
            if cores <= ROUNDING:
                break
            index = int(rank[-1])
            speeds[index] = jobs[index].speed(cores)
            cores -= jobs[index].cpus
        return speeds


class Cores:
    def __init__(self, cores: float, rules: Rules, starts: dict[int, float]) -> None:
        """A job that is not yet in `starts` is entered when it first gets any cores."""
        self._cores, self._rules, self._starts = cores, rules, starts
        self._parties: dict[str, _Party] = {}

    def add(self, index: int) -> None:
        name = self._rules.party(self._rules.jobs[index])
        if name not in self._parties:
            self._parties[name] = _Party(self._rules, self._starts)
        self._parties[name].add(index)

    def pop_ended(self, now_s: float) -> list[int]:
        ended = []
        for name, party in [*self._parties.items()]:
            if party.next_end_s <= now_s + ROUNDING:
                ended += party.pop_ended(now_s)
                if not party.queue:
                    del self._parties[name]
        return ended

    def divide(self, now_s: float) -> float:
        """Returns when the next job will end."""
        parties = self._parties.values()
        given = [party.wanted for party in parties]
        if sum(given) > self._cores + ROUNDING:
            given = [*self._rules.allot(self._cores, self._parties)]
        for party, cores in zip(parties, given, strict=True):
            party.give(cores, now_s)
        return min((party.next_end_s for party in parties), default=math.inf)
