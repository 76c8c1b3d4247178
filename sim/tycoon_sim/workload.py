"""Turns a trace into what the policies replay: a cluster, a load, and urgencies drawn from a seed."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tycoon_core.errors import InvalidInput
from tycoon_core.market import URGENCIES
from tycoon_sim.model import Host, Job, Workload
from tycoon_sim.traces.generated import user_weights
from tycoon_sim.traces.trace import Skipped, Trace, Unusable, peak, sift

URGENCY_PERCENTS = (50, 35, 12, 3)
DRAWN_USERS = 30
MIN_LOAD, MAX_LOAD = 0.01, 10
_PART_OF_PEAK = 0.5
"""Unless told otherwise, a list of nodes is cut to this part of the most that the jobs wanted at once."""


class Scenario(NamedTuple):
    """All that is the same for every seed. `load` is None if every job arrives at once."""

    hosts: Sequence[Host]
    jobs: Sequence[Job]
    load: float | None
    skipped: Sequence[Skipped]
    notes: Sequence[str]

    def draw(self, seed: int) -> Workload:
        """Give each job an urgency, and a user if the trace names none."""
        count = len(self.jobs)
        urgencies = random.Random(seed).choices(URGENCIES, URGENCY_PERCENTS, k=count)
        users = random.Random(f"users {seed}").choices(range(DRAWN_USERS), user_weights(DRAWN_USERS), k=count)
        return Workload(
            self.hosts,
            [
                job._replace(user=job.user or f"drawn{user + 1}", urgency=urgency)
                for job, urgency, user in zip(self.jobs, urgencies, users, strict=True)
            ],
        )


def prepare(
    trace: Trace, *, load: float | None = None, hosts: int | None = None, jobs: int | None = None
) -> Scenario:
    """Keep the first `jobs` jobs and `hosts` hosts, and scale arrival times to the offered `load`."""
    if load is not None and not MIN_LOAD <= load <= MAX_LOAD:
        raise InvalidInput(f"The load must be between {MIN_LOAD} and {MAX_LOAD}.", "For 90%, write 0.9.")
    if hosts is not None and not 1 <= hosts <= len(trace.hosts):
        raise InvalidInput(
            f"The number of hosts must be between 1 and the trace's {len(trace.hosts):,}.",
            "A pooled host is sized with --cores, --mem and --gpus." * (len(trace.hosts) == 1),
        )
    if jobs is not None and jobs < 1:
        raise InvalidInput("The number of jobs must be 1 or more.")
    rows = sorted(trace.jobs.items(), key=lambda row: row[1].submit_s)[:jobs]
    mixed = _in_proportion(trace.hosts)
    kept = mixed[: hosts or _hosts_for(mixed, [job for _, job in rows], load)]
    kinds = {host._replace(name="") for host in kept}

    def fitting(job: Job) -> Job:
        if not any(fits(job, host) for host in kinds):
            raise Unusable("the job fits no host of the simulated cluster")
        return job

    fitted, unfit = sift(trace.name, rows, fitting)
    chosen, notes = [*fitted.values()], [*trace.notes]
    if len(rows) < len(trace.jobs):
        notes.append(f"Only the first {len(rows):,} of {len(trace.jobs):,} jobs are replayed.")
    if len(kept) < len(mixed):
        notes.append(f"The cluster is shrunk from {len(mixed):,} hosts to {len(kept):,}.")
    if not all(job.user for job in chosen):
        notes.append(f"The trace names no users, so they are drawn from the seed, among {DRAWN_USERS}.")
    offered, stretch = offered_load(kept, chosen), 1.0
    if load is not None:
        if offered is None:
            raise InvalidInput("Every job arrives at the same moment, so there is no load to scale.")
        notes.append(f"Arrival times are scaled from an offered load of {offered:.0%} to {load:.0%}.")
        offered, stretch = load, offered / load
    timed = [job._replace(submit_s=(job.submit_s - chosen[0].submit_s) * stretch) for job in chosen]
    return Scenario(kept, timed, offered, [*trace.skipped, *unfit], notes)


def fits(job: Job, host: Host) -> bool:
    """Whether the job could run at full speed on this host, were it empty."""
    return (
        job.cpus <= host.cores
        and job.mem_bytes <= host.mem_bytes
        and job.gpus <= host.gpus
        and (not job.gpu_models or host.gpu_model in job.gpu_models)
    )


def demand(job: Job) -> tuple[float, float, float]:
    """Cores, bytes and cards."""
    return job.cpus, job.mem_bytes, job.gpus * job.gpu_part


def capacity(hosts: Iterable[Host]) -> tuple[float, float, float]:
    cores, mem_bytes, gpus = zip(*((host.cores, host.mem_bytes, host.gpus) for host in hosts), strict=True)
    return sum(cores), sum(mem_bytes), sum(gpus)


def dominant(amounts: Iterable[float], sizes: Iterable[float]) -> float:
    """The largest part that `amounts` take of any resource."""
    return max(amount / size for amount, size in zip(amounts, sizes, strict=True) if size)


def work(jobs: Sequence[Job]) -> list[float]:
    """Seconds of cores, bytes and cards."""
    return [sum(demand(job)[resource] * job.run_s for job in jobs) for resource in range(3)]


def offered_load(hosts: Sequence[Host], jobs: Sequence[Job]) -> float | None:
    """Work over capacity times the span of submissions, for the resource where that is highest."""
    span_s = jobs[-1].submit_s - jobs[0].submit_s
    return dominant(work(jobs), capacity(hosts)) / span_s if span_s else None


def _in_proportion(hosts: Sequence[Host]) -> list[Host]:
    """The hosts in an order of which every beginning has about the same mix of kinds as the whole."""
    kinds: defaultdict[Host, list[Host]] = defaultdict(list)
    for host in hosts:
        kinds[host._replace(name="")].append(host)
    turns = (((at + 0.5) / len(kind), host) for kind in kinds.values() for at, host in enumerate(kind))
    return [host for _, host in sorted(turns, key=lambda turn: turn[0])]


def _hosts_for(hosts: Sequence[Host], jobs: Sequence[Job], load: float | None) -> int:
    """The fewest that bring the offered load down to `load`, or else that meet a part of the peak."""
    if len(hosts) == 1:
        return 1
    if load is None:
        wanted = [
            _PART_OF_PEAK
            * peak((job.submit_s, job.submit_s + job.run_s, demand(job)[resource]) for job in jobs)
            for resource in range(3)
        ]
    else:
        span_s = jobs[-1].submit_s - jobs[0].submit_s or math.inf
        wanted = [amount / span_s / load for amount in work(jobs)]
    totals = zip(*map(accumulate, zip(*(capacity([host]) for host in hosts), strict=True)), strict=True)
    enough = (all(has >= wants for has, wants in zip(total, wanted, strict=True)) for total in totals)
    return next((count for count, met in enumerate(enough, 1) if met), len(hosts))
