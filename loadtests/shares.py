"""Shares and charges on real processes, beside what the market's rule says. CPU time is the kernel's.

python loadtests/shares.py [--driver NAME] [--cpus N]
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import running_cluster, spinner, watch_cores
from tycoon_core.market import clear

WINDOW_S = 5


def compare(label, jobs, bids, caps, cores, seconds):
    measured = watch_cores(jobs, seconds)
    due = clear(cores, bids, caps).cores
    got, wanted = ([100 * part / sum(parts) for part in parts] for parts in (measured, due))
    error = max(abs(a - b) for a, b in zip(got, wanted, strict=True))
    print(
        f"{label:<34} due {' '.join(f'{x:5.1f}' for x in wanted)}   got {' '.join(f'{x:5.1f}' for x in got)}"
        f"   worst {error:4.1f} points   host {sum(measured) / cores:4.0%} busy"
    )


def scenario(market, cores, threads):
    bids, caps = [3600, 7200, 25200], [threads] * 3
    jobs = [market.submit(spinner(threads), cpus=threads, bid=bid) for bid in bids]
    time.sleep(1)
    compare(f"{threads} process(es) each, 1:2:7, {WINDOW_S} s", jobs, bids, caps, cores, WINDOW_S)
    bids.reverse()
    for job, bid in zip(jobs, bids, strict=True):
        job.set_bid(bid)
    compare("  the first second after 7:2:1", jobs, bids, caps, cores, 1)
    compare(f"  the next {WINDOW_S} s", jobs, bids, caps, cores, WINDOW_S)
    for job in jobs:
        job.cancel(wait=False)
    for job in jobs:
        job.wait()

    # A second round at fixed bids, so that the whole bill can be set beside the rule.
    jobs = [market.submit(spinner(threads), cpus=threads, bid=bid) for bid in bids]
    time.sleep(WINDOW_S * 2)
    for job in jobs:
        job.cancel(wait=False)
    ends = [job.wait() for job in jobs]
    price, due = clear(cores, bids, caps)
    for end, share in zip(ends, due, strict=True):
        elapsed_s = end.ended_at - end.started_at
        rule = price * min(end.cpu_s, share * elapsed_s) / 3600
        print(
            f"  bid {end.bid:>6.0f}: paid {end.spent:7.3f}, rule {rule:7.3f} ({end.spent / rule - 1:+.1%}),"
            f" most allowed {end.bid * elapsed_s / 3600:7.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", default="auto")
    parser.add_argument("--cpus", type=int, default=2)
    args = parser.parse_args()
    with running_cluster("--cpus", str(args.cpus), "--driver", args.driver) as cluster:
        market = cluster.user(balance=1_000_000)
        print(f"{market.hosts()[0].driver}, {args.cpus} core(s)")
        for threads in sorted({1, args.cpus}):
            scenario(market, args.cpus, threads)


if __name__ == "__main__":
    main()
