"""Large arrays on one host: the time and memory to accept one, the rate of tasks, and the calls about them.

python loadtests/arrays.py [--tasks N]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import running_cluster

MILLION = 1_000_000


def rss_mib(cluster):
    """The broker's and Redis's resident memory, now and at their peaks."""
    statuses = [
        Path(f"/proc/{cluster.service(name)['pid']}/status").read_text() for name in ("broker", "redis")
    ]
    return [
        sum(int(s.partition(f"{field}:")[2].split()[0]) for s in statuses) / 1024
        for field in ("VmRSS", "VmHWM")
    ]


def timed(label, call):
    started = time.perf_counter()
    result = call()
    print(f"{label}: {(time.perf_counter() - started) * 1e3:,.1f} ms")
    return result


def accept(label, **options):
    with running_cluster() as cluster:
        market = cluster.client()
        market.submit(["true"]).wait()
        before, _ = rss_mib(cluster)
        job = timed(f"Accept {label}", lambda: market.submit(["sh", "-c", "sleep 60"], **options))
        job.wait(until="started")
        after, peak = rss_mib(cluster)
        print(f"  the broker and Redis grew by {after - before:.1f} MiB, at the peak by {peak - before:.1f}")
        for name in ("show", "why", "cancel"):
            timed(f"  {name}", getattr(job, name))


def run(tasks):
    with running_cluster() as cluster:
        market, started = cluster.client(), time.perf_counter()
        job = market.submit(["echo", "one line"], array=range(tasks))
        assert job.wait().tasks.succeeded == tasks
        rate = tasks / (time.perf_counter() - started)
        started, quiet = time.perf_counter(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        for _ in range(tasks):
            os.waitpid(os.posix_spawnp("echo", ["echo"], os.environ, file_actions=quiet), 0)
        print(
            f"{tasks:,} tasks: {rate:,.0f} a second; a bare loop, "
            f"{tasks / (time.perf_counter() - started):,.0f}"
        )
        assert len(timed("  tasks", job.tasks)) == timed("  logs", job.logs).count("\n") == tasks
        for command in ("jobs", f"show {job.id}", f"tasks {job.id}", f"why {job.id}", f"logs {job.id}"):
            timed(f"  tycoon {command}", lambda: cluster.cli(*command.split()))  # noqa: B023


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=5000)
    accept("a million ids", array=range(MILLION))
    with tempfile.NamedTemporaryFile("w") as listing:
        print(*(f"in/{n:07}" for n in range(MILLION)), sep="\n", file=listing, flush=True)
        accept("a million lines of 10 bytes", each_line=listing.name)
    run(parser.parse_args().tasks)
