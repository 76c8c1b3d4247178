"""The baselines: each says who is next for holds, and how a host's cores are divided."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from tycoon_core.market import URGENCIES, divide, share_leftovers
from tycoon_sim.model import Job, Workload
from tycoon_sim.workload import capacity, demand, dominant

Rank = tuple[float, ...]
"""Lower goes first. The last part is the job's index, so no two are equal."""

CAPACITY_QUEUES = 4
LEAST_USER_LIMIT = 0.1


class Claimant(Protocol):
    """One party's jobs on one host."""

    wanted: float
    queue: list[Rank]


class Rules:
    """Unless a baseline says otherwise, jobs go in order of arrival and each party gets all that it wants."""

    holds_cores = False
    """Whether a job starts only with all its cores, and keeps them."""
    shares_evenly = False
    """Whether a party's cores are shared among all its jobs, and not given out in `order`."""

    def __init__(self, workload: Workload) -> None:
        self.jobs = workload.jobs

    def party(self, job: Job) -> str:
        return job.user

    def order(self, index: int) -> Rank:
        """Among one party's jobs. It never changes."""
        return (index,)

    def rank(self, index: int) -> Rank:
        """Among the first jobs of the parties."""
        return (index,)

    def allot(self, cores: float, parties: Mapping[str, Claimant]) -> Sequence[float]:
        """Each party's cores, on a host that has too few for all."""
        return [min(cores, party.wanted) for party in parties.values()]

    def count(self, job: Job, sign: int) -> None:
        """A job has started (1) or ended (-1)."""


class Fifo(Rules):
    holds_cores = True


class FreePriorities(Rules):
    """Jobs share by priority. The highest costs nothing, so every job has it and all weigh the same."""

    shares_evenly = True

    def party(self, job: Job) -> str:
        return ""


class _Usage:
    """The dominant share of the cluster that each name's running jobs have asked for."""

    def __init__(self, workload: Workload) -> None:
        self._sizes = capacity(workload.hosts)
        self._used: defaultdict[object, list[float]] = defaultdict(lambda: [0.0] * len(self._sizes))
        self.shares: defaultdict[object, float] = defaultdict(float)

    def count(self, name: object, job: Job, sign: int) -> None:
        used = [has + sign * more for has, more in zip(self._used[name], demand(job), strict=True)]
        self._used[name] = used
        self.shares[name] = round(dominant(used, self._sizes), 9)


class Fair(Rules):
    shares_evenly = True

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._weights = workload.weights
        self._usage = _Usage(workload)

    def rank(self, index: int) -> Rank:
        user = self.jobs[index].user
        return self._usage.shares[user] / self._weights.get(user, 1), index

    def allot(self, cores: float, parties: Mapping[str, Claimant]) -> Sequence[float]:
        weights = [self._weights.get(user, 1) for user in parties]
        return divide(cores, weights, [party.wanted for party in parties.values()]).cores

    def count(self, job: Job, sign: int) -> None:
        self._usage.count(job.user, job, sign)


class OwnOrder(Fair):
    shares_evenly = False

    def order(self, index: int) -> Rank:
        job = self.jobs[index]
        return -URGENCIES.index(job.urgency), job.cpus * (job.limit_s or math.inf), index


class Capacity(Rules):
    """An administrator who knew every user's demand has made the queues, and matched their guarantees."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        sizes = capacity(workload.hosts)
        work: defaultdict[str, float] = defaultdict(float)
        for job in workload.jobs:
            work[job.user] += dominant(demand(job), sizes) * job.run_s
        total = sum(work.values())
        self._queue: dict[str, int] = {}
        self._guarantees = [0.0] * CAPACITY_QUEUES
        for user in sorted(work, key=work.__getitem__, reverse=True):
            self._queue[user] = emptiest = self._guarantees.index(min(self._guarantees))
            self._guarantees[emptiest] += work[user] / total
        self._usage = _Usage(workload)

    def rank(self, index: int) -> Rank:
        user = self.jobs[index].user
        queue, shares = self._queue[user], self._usage.shares
        guarantee = self._guarantees[queue]
        return shares[queue] / guarantee, shares[user] >= LEAST_USER_LIMIT * guarantee, index

    def allot(self, cores: float, parties: Mapping[str, Claimant]) -> Sequence[float]:
        queues: list[list[str]] = [[] for _ in self._guarantees]
        for user in sorted(parties, key=lambda user: parties[user].queue[0]):
            queues[self._queue[user]].append(user)
        wants = [[parties[user].wanted for user in users] for users in queues]
        rooms = divide(cores, self._guarantees, [sum(wanted) for wanted in wants]).cores
        given: dict[str, float] = {}
        for users, wanted, room in zip(queues, wants, rooms, strict=True):
            limit, left, first = room * max(LEAST_USER_LIMIT, 1 / max(1, len(users))), room, []
            for want in wanted:
                first.append(min(want, limit, left))
                left -= first[-1]
            given.update(zip(users, share_leftovers(room, first, wanted), strict=True))
        return [given[user] for user in parties]

    def count(self, job: Job, sign: int) -> None:
        self._usage.count(job.user, job, sign)
        self._usage.count(self._queue[job.user], job, sign)
