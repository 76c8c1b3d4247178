"""Runs the seeded fault simulation, and says what the auditor found. See docs/fault-tests.md."""

import argparse
import gc
import sys
import time
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from faults.simulation import simulate


def summarise(seed, show=None):
    began = time.process_time()
    findings, faults, evidence, seconds = simulate(seed, show)
    work = Counter(
        {
            "transfers": len(evidence.transfers),
            "jobs": len(evidence.listings),
            "processes of jobs": len(evidence.runs),
            "journal entries": len(evidence.journal),
            "simulated seconds": seconds,
            "CPU seconds": time.process_time() - began,
        }
    )
    return seed, findings, faults, work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="run only this one, and print its events")
    parser.add_argument("--workers", type=int, help="by default one for each core")
    options = parser.parse_args()
    if options.seed is not None:
        return report([summarise(options.seed, print)])
    gc.freeze()
    with Pool(options.workers) as pool:
        return report(pool.imap(summarise, range(options.first, options.first + options.seeds), 10))


def report(summaries):
    faults, work, broken, seeds, failed = Counter(), Counter(), Counter(), 0, 0
    for seed, findings, its_faults, its_work in summaries:
        faults, work, seeds, failed = faults + its_faults, work + its_work, seeds + 1, failed + bool(findings)
        broken.update({finding.rule for finding in findings})
        for rule, detail in findings[:3]:
            print(f"Seed {seed}: {rule}: {detail}", flush=True)
    for title, counts in (("Faults", faults), ("Work", work), ("Seeds that broke each rule", broken)):
        if counts:
            print(f"\n{title}", *(f"{n:12,.0f}  {name}" for name, n in sorted(counts.items())), sep="\n")
    print(f"\n{seeds - failed:,} of {seeds:,} seeds passed the audit, with {faults.total():,} faults.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
