"""The cost of a scheduling pass after one host changes, beside the same pass with a scan of every host.

Both are the broker's own code for a host's report and the pass that follows, in one process with
no sockets or disk.

python loadtests/placement.py [--hosts N] [--tasks N] [--groups N] [--scans N]
"""

import argparse
import gc
import random
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from lab import Lab, scanning
from tycoon_core.messages import link

EVENTS = 200
SELECTORS = [
    "",
    "arch=x86_64",
    "arch=aarch64",
    "gpu in (a100,h100)",
    "!gpu",
    "speed>=2",
    "rack notin (r0,r1)",
]


def build(hosts, tasks, groups):
    """Every host is held by a high bidder, and all the tasks wait."""
    rng, lab = random.Random(1), Lab()
    for index in range(hosts):
        labels = {
            "arch": rng.choice(["x86_64", "aarch64"]),
            "speed": str(rng.randrange(4)),
            "rack": f"r{index // 40}",
        }
        labels |= rng.choice([{}, {}, {"gpu": "a100"}, {"gpu": "h100"}])
        lab.connect(f"h{index}", cores=4, labels=labels)
    for _ in range(hosts):
        lab.submit("holder", cpus=4, bid=10_000)
    lab.run()
    kinds = [(rng.choice(SELECTORS), rng.choice([1, 2, 4]), 1 + index / 100) for index in range(groups)]
    with mock.patch.object(lab.life.queue, "place", return_value=()):  # One pass for all, not one each.
        for index in range(tasks):
            require, cpus, bid = kinds[index % groups]
            lab.submit(require=require, cpus=cpus, bid=bid)
    started = time.perf_counter()
    lab.life.schedule()
    first_pass_s = time.perf_counter() - started
    assert (lab.life.queue.counts.waiting_jobs, lab.life.queue.counts.groups) == (tasks, groups)
    gc.collect()
    gc.freeze()
    return lab, first_pass_s


def events(lab, count):
    """At each of some hosts the holder's demand falls so that one task can start. Times and placements."""
    times, placements = [], []
    for host in random.Random(2).sample(list(lab.hosts.values()), count):
        reports = host.run()
        reports.reports[0].status.wanted_cores = 3.94
        started = time.perf_counter()
        lab.roster.on_reports(host.name, reports)
        if lab.life.queue.is_long:  # Its pass comes with the next tick.
            lab.life.schedule()
        lab.store.sync()
        times.append(time.perf_counter() - started)
        placements.append([assign.terms.id for assign in host.of(link.Assign)[1:]])
    return times, placements


def measure(hosts, tasks, groups, scans):
    lab, first_pass_s = build(hosts, tasks, groups)
    before = lab.life.queue.counts.examined
    times, placements = events(lab, EVENTS)
    examined = (lab.life.queue.counts.examined - before) / EVENTS
    del lab
    gc.unfreeze()
    lab, _ = build(hosts, tasks, groups)
    with scanning():
        scan_times, scanned = events(lab, scans)
    assert placements[:scans] == scanned
    assert all(placements)
    pass_s, scan_s = statistics.median(times), statistics.median(scan_times)
    print(
        f"{hosts:,} hosts, {tasks:,} tasks in {groups} groups: pass {pass_s * 1e3:.2f} ms "
        f"(slowest {max(times) * 1e3:.2f}; {examined:.0f} auctions predicted), "
        f"full scan {scan_s * 1e3:,.0f} ms, "
        f"{scan_s / pass_s:,.0f}x; same placements. First pass {first_pass_s:.2f} s."
    )
    return pass_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--groups", type=int, default=200)
    parser.add_argument("--scans", type=int, default=5)
    args = parser.parse_args()
    tenth = measure(args.hosts // 10, args.tasks // 10, args.groups // 10, args.scans)
    same_groups = measure(args.hosts // 10, args.tasks // 10, args.groups, args.scans)
    whole = measure(args.hosts, args.tasks, args.groups, args.scans)
    print(
        f"Ten times the size costs {whole / tenth:.1f}x; "
        f"with the groups unchanged, {whole / same_groups:.1f}x."
    )
