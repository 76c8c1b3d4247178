"""A small live run and its replay agree on finish times and charges."""

import sys
import time

import pytest

from tycoon_sim.market import replay
from tycoon_sim.model import Host, Job, Workload

pytestmark = pytest.mark.measures

WEIGHTS = {"ada": 1, "bob": 2, "eve": 1}
JOBS = [
    Job("ada", 0, 3.0, 1, urgency="normal"),
    Job("bob", 0, 3.0, 1, urgency="normal"),
    Job("eve", 0, 2.5, 1, urgency="high"),
    Job("ada", 0, 1.0, 1, urgency="high"),
    # Brief, since beside it a normal job is owed less than a kernel tick, and may get and pay nothing.
    Job("bob", 2, 0.4, 1, urgency="critical"),
]


def burner(cpu_s):
    """It burns CPU time, not a count of loops, so the machine's speed does not matter."""
    return [sys.executable, "-ISc", f"import time\nwhile time.process_time() < {cpu_s}: sum(range(9999))"]


def test_a_live_run_agrees_with_its_replay(cluster):
    income = cluster.user().balance().income
    clients = {user: cluster.user(income=income * weight) for user, weight in WEIGHTS.items()}
    handles, start = [], time.monotonic()
    for job in JOBS:
        time.sleep(max(0, start + job.submit_s - time.monotonic()))
        handles.append(clients[job.user].submit(burner(job.run_s), cpus=job.cpus, urgency=job.urgency))
    live = [handle.wait() for handle in handles]
    began = live[0].submitted_at
    jobs = [job._replace(submit_s=info.submitted_at - began) for job, info in zip(JOBS, live, strict=True)]
    simulated = replay(Workload([Host("only", 1, 1 << 30)], jobs, WEIGHTS), lambda ended: None)

    ends = [info.ended_at - began for info in live]
    for job, info, end_s, outcome in zip(jobs, live, ends, simulated, strict=True):
        print(
            f"{job.user} {job.urgency}: ended at {end_s:.2f} s against {outcome.end_s:.2f} s "
            f"({end_s / outcome.end_s - 1:+.1%}), and paid {info.spent:.5f} against {outcome.spent:.5f} "
            f"({info.spent / outcome.spent - 1:+.1%})"
        )
    assert [info.state for info in live] == ["succeeded"] * len(JOBS)
    assert ends == pytest.approx([outcome.end_s for outcome in simulated], rel=0.1)
    assert [info.spent for info in live] == pytest.approx([outcome.spent for outcome in simulated], rel=0.1)
