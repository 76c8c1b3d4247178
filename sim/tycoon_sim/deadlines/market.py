"""The same jobs as requests, through the production broker, planner and ledger."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tycoon_core.messages.specs import JobSpec
from tycoon_core.requests import Node
from tycoon_sim import model
from tycoon_sim.deadlines.workload import Job
from tycoon_sim.market.cluster import Cluster
from tycoon_sim.market.hosts import MODEL_LABEL, Run

GRAIN_S = 60
"""Arrivals and ends are noticed only this often, which spares cycles and costs the market that much time."""


class Replayed(NamedTuple):
    ends_s: list[float]
    solver_s: list[float]
    """Of each cycle that needed the solver."""


def replay(jobs: Sequence[Job], kinds: Sequence[str], window: float) -> Replayed:
    hosts = [model.Host(f"host{at}", 8, 64 << 30, 1, kind) for at, kind in enumerate(kinds)]
    works = [model.Job(job.user, job.submit_s, job.run_s, 1, gpus=1) for job in jobs]
    cluster, result = Cluster(model.Workload(hosts, works), grain_s=GRAIN_S), Replayed([0.0] * len(jobs), [])

    def on_done(at: int, run: Run) -> None:
        result.ends_s[at] = cluster.now + run.left_s  # What is left is how far it has been overshot.

    def submit(at: int) -> None:
        job, labels = jobs[at], cluster.specs.models
        ways = [
            Node(require=f"{MODEL_LABEL}={labels[kind]}", time_s=job.estimate_s * slowdown)
            for kind, slowdown in job.slowdowns.items()
        ]
        deadline = job.deadline_s and cluster.clock() + max(1, job.deadline_s - cluster.now)
        spec = JobSpec(command=["job"], gpus=1, request=Node(one_of=ways), deadline=deadline)
        cluster.submit(works[at], partial(on_done, at), spec).slowdowns = job.slowdowns

    def cycle() -> None:
        if solver_s := cluster.plan(window):
            result.solver_s.append(solver_s)
        if not all(result.ends_s):
            cluster.at(cluster.now + GRAIN_S, cycle)

    for at, job in enumerate(jobs):
        cluster.at(job.submit_s, partial(submit, at))
    cluster.at(0, cycle)
    cluster.run()
    return result
