"""Tycoon beside Slurm, Ray, Dask and HyperQueue, with each ratio against its target.

Each row starts a fresh cluster for each contender in turn, and measures a floor beside it.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import sys
import time
from pathlib import Path

from . import contenders, report, trials
from .rows import ROWS

FORMAT = "tycoon.bench.v1"


def parse_args():
    parser = argparse.ArgumentParser("python -m loadtests.bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    add("--only", nargs="+", choices=contenders.TITLES, default=contenders.TITLES, help="these contenders")
    add("--size", type=float, default=1, help="multiplies the numbers of rounds, tasks and seconds")
    add("--sleepers", type=int, default=0, help="other jobs on Tycoon's host during starts and bids")
    add("--peers", type=Path, default=trials.PEERS, help="a virtual environment that has the peers")
    add("--results", type=Path, default=Path("build/bench.json"), help="where the samples go")
    add("--report", type=Path, metavar="FOLDER", help="measure nothing; print Markdown and put plots there")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"{min(unknown)!r} is not a row; choose from {', '.join(ROWS)}")
    if not args.size > 0:
        parser.error("--size must be above 0")
    return args


def setting(args):
    installed = importlib.metadata.distribution("tycoon-broker")
    return {
        "date": time.strftime("%F"),
        "cores": contenders.CORES,
        "kernel": platform.release(),
        "python": platform.python_version(),
        "editable": '"editable": true' in (installed.read_text("direct_url.json") or ""),
        "load": round(os.getloadavg()[0], 2),
        "size": args.size,
        "sleepers": args.sleepers,
    }


def measure(args):
    began, rows = time.monotonic(), {}
    results = {"format": FORMAT, "setting": setting(args), "rows": rows}
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for row in args.rows or ROWS:
        print(f"\n{ROWS[row].title}", flush=True)
        for name in (name for name in ROWS[row].contenders if name in args.only):
            trial = rows.setdefault(row, {})[name] = trials.run(row, name, args)
            print(report.trial_lines(name, trial), flush=True)
            args.results.write_text(json.dumps(results))
    print(f"\n{report.verdict_lines(rows)}\n\nIt took {time.monotonic() - began:.0f} s: see {args.results}.")
    if results["setting"]["editable"] and "commands" in rows:
        print("Tycoon is installed as editable here, which slows its commands.")
    return any(trial.get("failed") for row in rows.values() for trial in row.values())


def publish(args):
    results = json.loads(args.results.read_text())
    if results.get("format") != FORMAT:
        sys.exit(f"{args.results} is not in the format {FORMAT}.")
    args.report.mkdir(parents=True, exist_ok=True)
    for row, trials_of_row in results["rows"].items():
        if drawing := report.plot(row, trials_of_row):
            (args.report / f"{row}.svg").write_text(drawing)
    print(report.markdown(results, args.report.name))


args = parse_args()
try:
    sys.exit(publish(args) if args.report else measure(args))
except KeyboardInterrupt:
    sys.exit(f"Interrupted. The trials that ended are in {args.results}.")
