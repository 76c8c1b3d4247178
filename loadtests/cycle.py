"""How long a live broker takes to plan, and what that does to the latency of bids.

    python loadtests/cycle.py [--hosts 256] [--requests 200] [--rounds N]

The hosts are stand-ins, in racks of 16, with two cards each that are all held. A
fifth of the requests are gangs, in one rack or across racks. Bids go to a real job on a real agent.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import eventually, running_cluster
from stand_ins import stand_ins
from tycoon import Hosts, OneOf
from tycoon_sim.deadlines.workload import KINDS

PHASES = 4


def submit_request(market, draw):
    run_s = draw.uniform(600, 7200)
    shape = draw.choices([{}, {"count": 4, "same": "rack"}, {"count": 3, "spread": "rack"}], [8, 1, 1])[0]
    ways = [Hosts(require=f"kind={kind}", time=run_s * 1.8**at, **shape) for at, kind in enumerate(KINDS)]
    deadline = draw.choice([None, run_s * draw.uniform(1.5, 5)])
    return market.submit(["train"], request=OneOf(*ways), gpus=draw.choice([1, 2]), deadline=deadline)


def bids_ms(job, rounds, between=lambda: None):
    times = []
    for rate in itertools.islice(itertools.cycle([1, 5]), rounds):
        between()
        time.sleep(random.uniform(0.01, 0.03))
        start = time.perf_counter()
        job.set_bid(rate)
        times.append((time.perf_counter() - start) * 1000)
    return times


def measure(cluster, options):
    market, draw = cluster.client(), random.Random(0)
    users = [cluster.user(income=10_000) for _ in range(8)]
    job = market.submit(["sleep", "3600"], require="!kind", bid=1)
    for _ in range(2 * options.hosts):
        draw.choice(users).submit(["train"], gpus=1, time=draw.uniform(600, 7200), bid=1)
    quiet, busy, cycles = [], [], {}

    def note_cycle():
        """Each finished cycle is followed by news, so that the planner never rests."""
        if (counts := market.scheduler()).plans not in cycles:
            cycles[counts.plans] = counts.plan_s, counts.solver_s
            waiting[0].set_bid(draw.uniform(1, 100))

    for _ in range(PHASES):
        time.sleep(3)
        quiet += bids_ms(job, options.rounds // PHASES, market.scheduler)
        waiting = [submit_request(draw.choice(users), draw) for _ in range(options.requests)]
        before = market.scheduler().plans
        eventually(lambda before=before: market.scheduler().plans > before)
        cycles[market.scheduler().plans] = None  # It began before all had been submitted.
        waiting[0].set_bid(1)
        busy += bids_ms(job, options.rounds // PHASES, note_cycle)
        for each in waiting:
            eventually(lambda each=each: each.show().plan)  # It has none for a moment while it is moved.
        for each in waiting:
            each.cancel()
    for label, times in zip(
        ("cycle", "in the solver"), zip(*filter(None, cycles.values()), strict=True), strict=True
    ):
        print(f"{label:22} median {statistics.median(times):.2f} s, most {max(times):.2f} s, of {len(times)}")
    for label, times in {"bid, no requests": quiet, "bid, while planning": busy}.items():
        cuts = statistics.quantiles(times, n=100, method="inclusive")
        print(f"{label:22} median {cuts[49]:.2f} ms, p90 {cuts[89]:.2f} ms, p99 {cuts[98]:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=256)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1200)
    options = parser.parse_args()
    with (
        running_cluster() as cluster,
        stand_ins(cluster, options.hosts, cores=16, mem_gib=64, with_cards=options.hosts),
    ):
        measure(cluster, options)


if __name__ == "__main__":
    main()
