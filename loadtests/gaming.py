"""Measure what users gain by gaming the market, in a replay of a trace.

    python loadtests/gaming.py TRACE|cards [--jobs N] [--load 0.9] [--seeds N] [--strategy NAME]...

One group of users deviates at a time, so each strategy takes a replay for each group and seed. Urgencies are
drawn from the seed. `control` is no strategy: its figures show how much is chance. `cards` stands for a
made-up GPU cluster, with no month-long jobs to swamp the figures.
"""

import argparse
import math
import random
import sys

from tycoon_core.errors import TycoonError
from tycoon_sim import traces
from tycoon_sim.market import gaming, replay
from tycoon_sim.market.strategies import STRATEGIES
from tycoon_sim.model import Host, Job
from tycoon_sim.traces.generated import user_weights
from tycoon_sim.traces.trace import Trace
from tycoon_sim.workload import prepare


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def cards(jobs=1500, users=12):
    """Two hosts of eight cards, and jobs of one, two or four that state no time."""
    draw, now, made = random.Random(0), 0.0, {}
    for number in range(jobs):
        [user], [gpus] = draw.choices(range(users), user_weights(users)), draw.choices([1, 2, 4], [85, 12, 3])
        run_s = min(3 * 86400, draw.lognormvariate(math.log(3000), 1.3))
        made[number] = Job(f"user{user}", now, run_s, 4 * gpus, mem_bytes=gpus * 16 << 30, gpus=gpus)
        now += draw.expovariate(1 / 600)
    return Trace("cards", "generated", [Host(name, 64, 512 << 30, 8, "any") for name in "ab"], made)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--jobs", type=count, help="replay only the first so many")
    parser.add_argument("--load", type=float, help="scale arrivals to this offered load")
    parser.add_argument("--hosts", type=count, help="shrink a list of nodes to so many")
    parser.add_argument("--groups", type=count, default=8)
    parser.add_argument("--seeds", type=count, default=1)
    parser.add_argument("--strategy", action="append", choices=STRATEGIES, help="by default, all")
    options = parser.parse_args()
    trace = cards() if options.trace == "cards" else traces.read(options.trace)
    scenario = prepare(trace, load=options.load, hosts=options.hosts, jobs=options.jobs)
    has_cards = any(job.gpus for job in scenario.jobs)
    workloads = [scenario.draw(seed) for seed in range(options.seeds)]
    honest = [gaming.costs(workload, replay(workload, lambda _: None)) for workload in workloads]
    print(f"{len(scenario.jobs):,} jobs of {len(honest[0])} users.", *scenario.notes)
    print("Gains against honest use, weighted by true urgency. A negative gain is a loss.")
    over = f"over {gaming.NOTICEABLE:.0%}"
    print(f"{'':16}{'delay, all':>12}{'turnaround, mean':>18}{'gain ' + over:>14}{'lose ' + over:>14}")
    for name in options.strategy or [name for name in STRATEGIES if has_cards or name != "squat"]:
        tried = [
            trial
            for workload, costs in zip(workloads, honest, strict=True)
            for trial in gaming.trials(workload, costs, STRATEGIES[name], options.groups)
        ]
        delay, turnaround, winners, losers = gaming.gain(tried)
        print(f"{name:16}{delay:>+12.1%}{turnaround:>+18.1%}{winners:>14.0%}{losers:>14.0%}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except TycoonError as error:
        sys.exit(str(error))
