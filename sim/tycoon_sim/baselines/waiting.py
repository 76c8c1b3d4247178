"""The jobs that wait, grouped so that a long queue of like jobs costs no more to search than one of them."""

from collections import deque
from collections.abc import Iterable
from heapq import heappop, heappush
from statistics import fmean

from tycoon_sim.baselines.rules import Rank, Rules
from tycoon_sim.model import Job

_FIRST_GUESS_S = 3600.0


def shape(job: Job) -> Job:
    """All that decides where the job fits."""
    return Job("", 0, 0, job.cpus, None, job.mem_bytes, job.gpus, job.gpu_part, job.gpu_models)


class Waiting:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.shapes: dict[Job, dict[object, deque[int]]] = {}
        """For each shape, lines of jobs that differ only in when they came."""
        self._by_party: dict[str, list[Rank]] = {}
        self._gone: set[float] = set()

    def _line(self, index: int) -> object:
        job = self._rules.jobs[index]
        return job.user, job.limit_s, self._rules.order(index)[:-1]

    def add(self, index: int) -> None:
        job = self._rules.jobs[index]
        self.shapes.setdefault(shape(job), {}).setdefault(self._line(index), deque()).append(index)
        heappush(self._by_party.setdefault(self._rules.party(job), []), self._rules.order(index))

    def remove(self, index: int) -> None:
        job, line = self._rules.jobs[index], self._line(index)
        lines = self.shapes[shape(job)]
        lines[line].remove(index)
        if not lines[line]:
            del lines[line]
        if not lines:
            del self.shapes[shape(job)]
        self._gone.add(index)
        heap = self._by_party[self._rules.party(job)]
        while heap and heap[0][-1] in self._gone:
            self._gone.remove(heappop(heap)[-1])
        if not heap:
            del self._by_party[self._rules.party(job)]

    def head(self) -> int | None:
        return min((int(heap[0][-1]) for heap in self._by_party.values()), key=self._rules.rank, default=None)


class Guesses:
    """A job is expected to take its limit, or else as long as the last two that were most like it."""

    def __init__(self) -> None:
        self._last_s: dict[object, float] = {}
        self._guesses_s: dict[object, float] = {}

    @staticmethod
    def _kinds(job: Job) -> Iterable[object]:
        size = job.cpus, job.mem_bytes, job.gpus, job.gpu_part
        return (job.user, size), size, job.user, None

    def learn(self, ended: Job) -> None:
        for kind in self._kinds(ended):
            self._guesses_s[kind] = fmean((ended.run_s, self._last_s.get(kind, ended.run_s)))
            self._last_s[kind] = ended.run_s

    def expected_s(self, job: Job) -> float:
        if job.limit_s is not None:
            return job.limit_s
        for kind in self._kinds(job):
            if kind in self._guesses_s:
                return self._guesses_s[kind]
        return _FIRST_GUESS_S
