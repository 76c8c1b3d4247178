"""Times every command, route, library call and dashboard view, and the services' start, on three clusters.

    python loadtests/width [--hosts 1000] [--jobs 100000] [--entries 1000000] [--keep FILE] [--rows FILE]

  small    8 hosts, and no history
  history  the same hosts, with --jobs finished jobs and --entries journal entries
  large    that history, and --hosts hosts

All hosts but the head are stand-ins, each full with two jobs. One account owns all jobs and makes all calls.
It fails if the code has something that is not timed here, if a person would see nothing for 200 ms, or if
something slows with history that has no need of it.
"""

import argparse
import contextlib
import logging
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.pop(0)
sys.path.extend([str(Path(__file__).parent.parent), str(Path(__file__).parents[2] / "tests")])
from harness import running_cluster
from width import commands, history, library, rest, scene, services, tables, views

SIZES = ("small", "history", "large")
KINDS = {"routes": rest, "library": library, "commands": commands, "views": views, "services": services}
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
        with history.cluster_with(options.jobs, options.entries, options.keep) as cluster:
            for size in (size for size in sizes if size != "small"):
                measure(cluster, size, options, rows)
    if options.rows:
        tables.write(options.rows, rows, sizes)
    sys.exit(not tables.summarise(rows, sizes))


if __name__ == "__main__":
    main()
