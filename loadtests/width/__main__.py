"""Times every command, route, library call and dashboard view, and the services' start, on three clusters.

    python loadtests/width [--hosts 1000] [--jobs 100000] [--entries 1000000] [--keep FILE] [--rows FILE]

  small    8 hosts, and no history
  history  the same hosts, with --jobs finished jobs and --entries journal entries
  large    that history, and --hosts hosts

All hosts but the head are stand-ins, each full with two jobs. One account owns all jobs and makes all calls.
It fails if the code has something that is not timed here, or if a person would see nothing for 200 ms.
"""

import argparse
import contextlib
import csv
import logging
import re
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.pop(0)
sys.path.extend([str(Path(__file__).parent.parent), str(Path(__file__).parents[2] / "tests")])
from harness import running_cluster
from width import commands, library, rest, scene, services, views

SIZES = ("small", "history", "large")
KINDS = {"routes": rest, "library": library, "commands": commands, "views": views, "services": services}
PATIENCE_S = 0.2
_ENOUGH_S = 1


def tries(once, rounds):
    """Whatever is slow is tried less often."""
    timings = [once()]
    while len(timings) < rounds and sum(each.seconds for each in timings) < _ENOUGH_S:
        timings.append(once())
    return timings


def measure(cluster, size, options, rows):
    began, count = time.monotonic(), options.hosts if size == "large" else scene.FEW_HOSTS
    with scene.in_use(cluster, count, has_history=size != "small") as place:
        for kind in options.kinds:
            with contextlib.closing(KINDS[kind].cases(place)) as cases:
                for label, once in cases:
                    if kind == "services" or re.search(options.match, label):
                        rows[label][size] = tries(once, 1 if kind == "services" else options.rounds)
    if "services" in options.kinds:
        for label, once in services.without_hosts(cluster):
            rows[label][size] = tries(once, 1)
    print(f"Timed the {size} cluster in {time.monotonic() - began:.0f} s.", file=sys.stderr)


def median_s(timings):
    return statistics.median(each.seconds for each in timings)


def silent_s(row):
    return max(statistics.median(each.silent_s or 0 for each in timings) for timings in row.values())


def grows(row):
    """By the best tries, which noise has touched least."""
    small, history = (min((each.seconds for each in row.get(size, ())), default=0) for size in SIZES[:2])
    return small and history > 2 * small + 0.002


def print_rows(title, rows, sizes):
    print(f"\n{title:<56}", *(f"{size:>9}" for size in sizes), f"{'silent':>7}")
    for label, row in rows:
        cells = (f"{median_s(row[size]) * 1000:9,.1f}" if size in row else " " * 9 for size in sizes)
        print(f"  {label[:54]:<54}", *cells, f"{silent_s(row) * 1000:7,.0f}" * bool(silent_s(row)))


def report(rows, sizes):
    ranked = sorted(rows.items(), key=lambda item: -max(map(median_s, item[1].values())))
    slow = [(label, row) for label, row in ranked if max(map(median_s, row.values())) > PATIENCE_S]
    silent = [(label, row) for label, row in ranked if silent_s(row) > PATIENCE_S]
    print_rows(f"{len(slow)} of {len(rows)} rows take over 200 ms; medians in ms", slow, sizes)
    for title, chosen in {
        "Grow with history": [(label, row) for label, row in ranked if grows(row)],
        "Show nothing for over 200 ms": silent,
    }.items():
        print_rows(title + ": none" * (not chosen), chosen, sizes * bool(chosen))
    return not silent


def write_rows(path, rows, sizes):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["what", *(f"{size}_ms" for size in sizes), "silent_ms"])
        for label, row in rows.items():
            cells = (round(median_s(row[size]) * 1000, 2) if size in row else "" for size in sizes)
            writer.writerow([label.strip(), *cells, round(silent_s(row) * 1000) or ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--hosts", type=int, default=1000)
    add("--jobs", type=int, default=100_000)
    add("--entries", type=int, default=1_000_000)
    add("--rounds", type=int, default=3)
    add("--keep", type=Path, metavar="FILE", help="save the history in this backup, or if it exists use it")
    add("--rows", type=Path, metavar="FILE", help="write every row there, as CSV")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--match", default="", metavar="REGEX", help="only such rows")
    options, rows = parser.parse_args(), defaultdict(dict)
    logging.disable(logging.WARNING)  # Each stand-in would tell of each outage.
    if untimed := [name for kind in (rest, library, commands, views) for name in kind.missing()]:
        sys.exit(f"Neither timed nor left out: {', '.join(untimed)}")
    sizes = [size for size in SIZES if size in options.sizes]
    if "small" in sizes:
        with running_cluster("--cpus", "1") as cluster:
            scene.found(cluster)
            measure(cluster, "small", options, rows)
    if sizes != ["small"]:
        with scene.with_history(options.jobs, options.entries, options.keep) as cluster:
            for size in sizes["small" in sizes :]:
                measure(cluster, size, options, rows)
    if options.rows:
        write_rows(options.rows, rows, sizes)
    sys.exit(not report(rows, sizes))


if __name__ == "__main__":
    main()
