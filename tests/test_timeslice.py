"""The services ask for short time slices, and jobs do not inherit them."""

import os
import re
from pathlib import Path

import pytest


def slice_ns(pid):
    return int(re.search(r"se\.slice\s*:\s*(\d+)", Path(f"/proc/{pid}/sched").read_text())[1])


def test_services_have_the_shortest_slice_and_a_job_the_usual_one(cluster, market):
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 12):
        pytest.skip("this kernel has one slice for all")
    if not Path("/proc/self/sched").exists() or os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("slices cannot be seen here")
    job = market.submit(["sleep", "60"]).wait(until="started")
    pids = [cluster.keeper(), *(service["pid"] for service in cluster.services())]
    assert set(map(slice_ns, pids)) == {100_000}
    assert slice_ns(job.pid) == slice_ns(os.getpid()) > 100_000
