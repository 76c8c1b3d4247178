"""One host under many jobs and much history: throughput, the time of each call, and the services' footprint.

python loadtests/scale.py [--jobs N] [--sleepers N] [--transfers N] [--driver NAME]
"""

import argparse
import asyncio
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from harness import running_cluster
from latency import timed


def footprint(cluster, label):
    spares = Path(f"/proc/{(keeper := cluster.keeper())}/task/{keeper}/children").read_text().split()
    pids = {*cluster.processes(), *map(int, spares)}

    def cpu_s():
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    before = cpu_s()
    time.sleep(5)
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    pss_mib = sum(int(rollup.partition("Pss:")[2].split()[0]) for rollup in rollups) / 1024
    print(f"{label}: services take {pss_mib:.0f} MiB (PSS) and {(cpu_s() - before) / 5:.1%} of a core")


async def in_parallel(home, count, call):
    """Calls per second, from 32 callers."""
    async with tycoon.AsyncClient(home=home) as market:
        turns = iter(range(count))

        async def caller():
            for _ in turns:
                await call(market)

        start = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(32)))
        return count / (time.perf_counter() - start)


async def run_true(market):
    assert (await (await market.submit(["true"])).wait()).state == "succeeded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--sleepers", type=int, default=100)
    parser.add_argument("--transfers", type=int, default=20000)
    parser.add_argument("--driver", default="auto")
    args = parser.parse_args()
    with running_cluster("--driver", args.driver) as cluster:
        market, payee = cluster.client(), cluster.user().account
        footprint(cluster, "Idle")
        print(
            f"{args.jobs} jobs of `true`: {asyncio.run(in_parallel(cluster.home, args.jobs, run_true)):.0f}/s"
        )
        rate = asyncio.run(
            in_parallel(cluster.home, args.transfers, lambda payer: payer.transfer(payee, 0.001))
        )
        print(f"{args.transfers} transfers: {rate:.0f}/s")
        sleepers = [market.submit(["sleep", "3600"]) for _ in range(args.sleepers)]
        for job in sleepers:
            job.wait(until="started")
        footprint(cluster, f"{args.sleepers} sleeping jobs")
        calls = {
            "set_bid": lambda: sleepers[0].set_bid(20),
            "show": sleepers[0].show,
            **{
                name: getattr(market, name)
                for name in ("jobs", "hosts", "quote", "balance", "statement", "audit")
            },
        }
        for name, call in calls.items():
            print(f"  {name:<10} {statistics.median(timed(call) for _ in range(9)) * 1000:8.2f} ms")


if __name__ == "__main__":
    main()
