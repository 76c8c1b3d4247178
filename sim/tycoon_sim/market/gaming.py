"""What a strategy gains. Groups of users try it in turn, and each user is compared with their honest self."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from tycoon_sim.market.cluster import Cluster
from tycoon_sim.market.replays import Honest, play
from tycoon_sim.metrics import delay_s
from tycoon_sim.model import WORTH, Outcome, Workload

NOTICEABLE = 0.05


class Cost(NamedTuple):
    """One user's jobs, summed with the weights of their true urgencies."""

    delay_s: float
    turnaround_s: float


class Gain(NamedTuple):
    """Each is a part of the honest figure, and negative for a loss."""

    delay: float
    """In weighted delay, over the jobs of all users."""
    turnaround: float
    """The mean of the users' own gains in weighted turnaround."""
    winners: float
    """The part of the users whose own gain is noticeable, and below, whose loss is."""
    losers: float


Trial = tuple[Cost, Cost]
"""One user when honest, and when not."""


def costs(workload: Workload, outcomes: Sequence[Outcome]) -> dict[str, Cost]:
    delays, turnarounds = defaultdict[str, float](float), defaultdict[str, float](float)
    for job, outcome in zip(workload.jobs, outcomes, strict=True):
        delays[job.user] += WORTH[job.urgency] * delay_s(job, outcome)
        turnarounds[job.user] += WORTH[job.urgency] * (outcome.end_s - job.submit_s)
    return {user: Cost(delays[user], turnarounds[user]) for user in delays}


def deviate(
    workload: Workload, strategy: Callable[[Cluster], Honest], users: Collection[str]
) -> list[Outcome]:
    cluster = Cluster(workload)
    return play(
        cluster, workload, lambda user: (strategy if user in users else Honest)(cluster), lambda _: None
    )


def trials(
    workload: Workload, honest: dict[str, Cost], strategy: Callable[[Cluster], Honest], groups: int
) -> list[Trial]:
    """Users are dealt into groups in order of turnaround, so that each group has heavy and light ones."""
    users, found = sorted(honest, key=lambda user: honest[user].turnaround_s), []
    for first in range(min(groups, len(users))):
        group = users[first::groups]
        gamed = costs(workload, deviate(workload, strategy, group))
        found += [(honest[user], gamed[user]) for user in group]
    return found


def gain(tried: Sequence[Trial]) -> Gain:
    honest_s, gamed_s = (sum(cost.delay_s for cost in side) for side in zip(*tried, strict=True))
    own = [1 - gamed.turnaround_s / honest.turnaround_s for honest, gamed in tried]
    return Gain(
        (honest_s - gamed_s) / honest_s if honest_s else 0.0,
        fmean(own),
        fmean(part > NOTICEABLE for part in own),
        fmean(part < -NOTICEABLE for part in own),
    )
