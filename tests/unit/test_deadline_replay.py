"""The comparison of the planner with schedulers that do not plan."""

import pytest

from tycoon_sim.deadlines import baselines, market
from tycoon_sim.deadlines.workload import Job, generate, kinds_of, score

SLOWDOWNS = {"fast": 1, "medium": 2, "slow": 4}


def test_only_greedy_and_capacity_take_a_slow_host_that_makes_a_job_late():
    jobs = [Job("ada", 0, 600, 600, SLOWDOWNS, None), Job("bob", 120, 1200, 1200, SLOWDOWNS, 2400)]
    kinds = ["fast", "slow"]
    for choose in (baselines.greedy, baselines.capacity(0.9)):
        assert baselines.replay(jobs, kinds, choose) == [600, 4920]
    assert baselines.replay(jobs, kinds, baselines.choosy) == [600, 1800]
    with_all_kinds = [job._replace(slowdowns={"fast": 1, "slow": 4}) for job in jobs]
    assert market.replay(with_all_kinds, kinds, window=1).ends_s == pytest.approx([600, 1800])


@pytest.mark.parametrize("error", [(0.5, 0.5), (1.5, 1.5)])
def test_every_job_runs_for_its_true_time_whatever_its_estimate(error):
    kinds, jobs = kinds_of(8), generate(1, 8, 16, 0.7, error)
    for ends_s in (
        market.replay(jobs, kinds, window=1).ends_s,
        baselines.replay(jobs, kinds, baselines.choosy),
    ):
        assert all(end_s >= job.submit_s + job.run_s - 1e-6 for job, end_s in zip(jobs, ends_s, strict=True))
        assert score(jobs, ends_s).missed < 1
