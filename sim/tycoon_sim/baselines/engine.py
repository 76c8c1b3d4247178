"""The event loop of every baseline. Nobody is preempted.

Waiting jobs start in the rules' order. The first that finds no room reserves the host that is expected to
have it soonest, and others pass it only if they should end by then or leave it enough.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tycoon_sim.baselines.cores import Cores
from tycoon_sim.baselines.rooms import Room
from tycoon_sim.baselines.rules import Rank, Rules
from tycoon_sim.baselines.waiting import Guesses, Waiting
from tycoon_sim.model import Job, Outcome, Workload
from tycoon_sim.workload import fits


class _Holder(NamedTuple):
    start_s: float
    expected_end_s: float
    card: int


class _Reservation(NamedTuple):
    """`room` is what the host is expected to have free at `at_s`."""

    at_s: float
    host: int
    room: Room


class Engine:
    def __init__(self, workload: Workload, rules: Rules) -> None:
        hosts = workload.hosts
        self._jobs, self._rules = workload.jobs, rules
        self._starts: dict[int, float] = {}
        self._rooms = [Room(host, rules.holds_cores, host.cores, host.mem_bytes, host.gpus) for host in hosts]
        self._cores = [Cores(host.cores, rules, self._starts) for host in hosts]
        self._holders: list[dict[int, _Holder]] = [{} for _ in hosts]
        self._waiting, self._guesses = Waiting(rules), Guesses()
        self._changed: set[int] = set()
        self._now_s = 0.0

    def run(self, progress: Callable[[int], None]) -> list[Outcome]:
        jobs, arrived = self._jobs, 0
        ends: dict[int, float] = {}
        next_ends_s = [math.inf] * len(self._rooms)
        while len(ends) < len(jobs):
            next_end_s = min(next_ends_s)
            self._now_s = min(next_end_s, jobs[arrived].submit_s if arrived < len(jobs) else math.inf)
            if self._now_s == math.inf:
                raise ValueError("A job fits no host.")
            if next_end_s == self._now_s:
                for host in [host for host, end_s in enumerate(next_ends_s) if end_s == next_end_s]:
                    for index in self._cores[host].pop_ended(self._now_s):
                        self._end(index, host)
                        ends[index] = self._now_s
                progress(len(ends))
            while arrived < len(jobs) and jobs[arrived].submit_s <= self._now_s:
                self._arrive(arrived)
                arrived += 1
            self._admit()
            while self._changed:
                host = self._changed.pop()
                next_ends_s[host] = self._cores[host].divide(self._now_s)
        return [Outcome(self._starts[index], ends[index]) for index in range(len(jobs))]

    def _holds(self, job: Job) -> bool:
        return bool(self._rules.holds_cores or job.mem_bytes or job.gpus)

    def _arrive(self, index: int) -> None:
        job = self._jobs[index]
        if self._holds(job) or not (hosts := self._admitting(job)):
            self._waiting.add(index)
        else:
            self._start(index, self._best(job, hosts))

    def _admitting(self, job: Job) -> list[int]:
        return [host for host, room in enumerate(self._rooms) if room.admits(job)]

    def _best(self, job: Job, hosts: Iterable[int]) -> int:
        return min(hosts, key=lambda host: self._rooms[host].waste(job))

    def _card(self, index: int, host: int) -> int:
        card = self._rooms[host].tightest_card(self._jobs[index])
        return index if card is None else card

    def _start(self, index: int, host: int) -> None:
        job, card = self._jobs[index], self._card(index, host)
        if self._holds(job):
            self._starts[index] = self._now_s
        self._holders[host][index] = _Holder(self._now_s, self._now_s + self._guesses.expected_s(job), card)
        self._rooms[host].take(job, card)
        self._cores[host].add(index)
        self._rules.count(job, 1)
        self._changed.add(host)

    def _end(self, index: int, host: int) -> None:
        job = self._jobs[index]
        self._rooms[host].release(job, self._holders[host].pop(index).card)
        self._rules.count(job, -1)
        if job.limit_s is None:
            self._guesses.learn(job)
        self._changed.add(host)

    def _admit(self) -> None:
        while (head := self._waiting.head()) is not None:
            if not (hosts := self._admitting(self._jobs[head])):
                self._backfill(self._jobs[head])
                return
            self._waiting.remove(head)
            self._start(head, self._best(self._jobs[head], hosts))

    def _backfill(self, head: Job) -> None:
        shapes = [shape for shape in self._waiting.shapes if self._admitting(shape)]
        if not shapes or not (reserved := self._reserve(head)):
            return
        while chosen := self._next_to_pass(head, reserved, shapes):
            index, hosts = chosen
            job = self._jobs[index]
            host = self._best(job, hosts)
            if host == reserved.host and not self._ends_by(job, reserved.at_s):
                reserved.room.take(job, self._card(index, host))
            self._waiting.remove(index)
            self._start(index, host)

    def _reserve(self, head: Job) -> _Reservation | None:
        options = []
        for host, room in enumerate(self._rooms):
            if not fits(head, room.host):
                continue
            later, holders, at_s = room.copy(), self._holders[host], self._now_s
            for end_s, index in sorted((self._expected_end_s(holders[index]), index) for index in holders):
                if end_s > at_s and later.admits(head):
                    break
                at_s = end_s
                later.release(self._jobs[index], holders[index].card)
            options.append(_Reservation(at_s, host, later))
        return min(options, default=None)

    def _expected_end_s(self, holder: _Holder) -> float:
        """A job that is overdue is expected to go on for as long again."""
        overdue = holder.expected_end_s < self._now_s
        return 2 * self._now_s - holder.start_s if overdue else holder.expected_end_s

    def _ends_by(self, job: Job, at_s: float) -> bool:
        return self._now_s + self._guesses.expected_s(job) <= at_s

    def _next_to_pass(
        self, head: Job, reserved: _Reservation, shapes: list[Job]
    ) -> tuple[int, list[int]] | None:
        """The best job that may start before `head`, and the hosts where it may."""
        rules, jobs = self._rules, self._jobs
        firsts: dict[str, tuple[Rank, int, list[int]]] = {}
        for shape in shapes:
            lines = [line[0] for line in self._waiting.shapes.get(shape, {}).values()]
            if not lines or not (hosts := self._admitting(shape)):
                continue
            lasting = hosts
            if reserved.host in hosts:
                beside = reserved.room.copy()
                beside.take(shape, self._card(lines[0], reserved.host))
                if not beside.admits(head):
                    lasting = [host for host in hosts if host != reserved.host]
            for index in lines:
                job = jobs[index]
                if allowed := hosts if lasting is hosts or self._ends_by(job, reserved.at_s) else lasting:
                    party, option = rules.party(job), (rules.order(index), index, allowed)
                    firsts[party] = min(firsts.get(party, option), option)
        return min((first[1:] for first in firsts.values()), key=lambda job: rules.rank(job[0]), default=None)
