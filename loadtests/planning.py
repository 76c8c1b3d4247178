"""Deadlines missed on unequal hosts, with the planner and without, in the simulator.

    python loadtests/planning.py [--seeds N] [--load L] [--estimates NAME]... [--window W]...

Capacity is given whichever of several guarantees misses fewest deadlines. The window is in longest run times.
"""

import argparse
from statistics import fmean, median

from tycoon_broker.solver.problem import WINDOW
from tycoon_sim.deadlines import baselines, market
from tycoon_sim.deadlines.workload import generate, kinds_of, score

ESTIMATES = {"exact": (1, 1), "low": (0.5, 0.5), "high": (1.5, 1.5), "mixed": (0.5, 1.5)}
GUARANTEES = (0.5, 0.7, 0.9, 0.99)


def report(estimates, policy, scores, solver_s=()):
    missed, delay_s = map(fmean, zip(*scores, strict=True))
    each = " ".join(f"{each.missed:.1%}" for each in scores)
    solver = f"{median(solver_s):8.3f} {max(solver_s):6.3f}" if solver_s else " " * 15
    print(f"{estimates:10}{policy:16}{missed:7.1%} {delay_s:9,.0f} {solver}  {each}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=256)
    parser.add_argument("--jobs", type=int, default=1500)
    parser.add_argument("--load", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--estimates", action="append", choices=ESTIMATES, help="by default, all")
    parser.add_argument("--window", action="append", type=float)
    options = parser.parse_args()
    kinds, seeds = kinds_of(options.hosts), range(options.seed, options.seed + options.seeds)
    print("estimates policy           missed   delay s  solver s, most  missed for each seed")
    for name in options.estimates or ESTIMATES:
        loads = [generate(seed, options.hosts, options.jobs, options.load, ESTIMATES[name]) for seed in seeds]

        def scores(choose, loads=loads):
            return [score(jobs, baselines.replay(jobs, kinds, choose)) for jobs in loads]

        report(name, "greedy", scores(baselines.greedy))
        tried = [scores(baselines.capacity(part)) for part in GUARANTEES]
        report(name, "capacity", min(tried, key=lambda found: sum(each.missed for each in found)))
        report(name, "choosy", scores(baselines.choosy))
        for window in options.window or [WINDOW]:
            runs = [market.replay(jobs, kinds, window) for jobs in loads]
            found = [score(jobs, run.ends_s) for jobs, run in zip(loads, runs, strict=True)]
            report(name, f"market {window:g}", found, [each for run in runs for each in run.solver_s])


if __name__ == "__main__":
    main()
