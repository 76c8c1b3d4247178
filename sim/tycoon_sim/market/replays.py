"""Users who submit a workload's jobs to a simulated cluster, and what became of each job."""

from collections.abc import Callable
from functools import partial

from tycoon_sim.market.cluster import Cluster
from tycoon_sim.model import Job, Outcome, Workload

Report = Callable[[Outcome], None]


class Honest:
    """Submits each job as it is, when it arrives."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def arrive(self, job: Job, report: Report) -> None:
        self.cluster.submit(job, lambda run: report(self.cluster.outcome(run)))


def play(
    cluster: Cluster, workload: Workload, conduct: Callable[[str], Honest], progress: Callable[[int], None]
) -> list[Outcome]:
    """`conduct` gives the way in which each user submits."""
    users = {user: conduct(user) for user in cluster.accounts}
    outcomes: dict[int, Outcome] = {}

    def report(number: int, outcome: Outcome) -> None:
        outcomes[number] = outcome
        progress(len(outcomes))

    for number, job in enumerate(workload.jobs):
        cluster.at(job.submit_s, partial(users[job.user].arrive, job, partial(report, number)))
    cluster.run()
    return [outcomes[number] for number in range(len(workload.jobs))]


def replay(workload: Workload, progress: Callable[[int], None], step: float = 1.0) -> list[Outcome]:
    cluster = Cluster(workload, step)
    return play(cluster, workload, lambda user: Honest(cluster), progress)
