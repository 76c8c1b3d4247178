"""simulate: replays a job trace through the market and through other schedulers. It needs no cluster."""

import argparse
from pathlib import Path

import tycoon_sim
from tycoon_cli import arguments, display, progress
from tycoon_core.text import printable
from tycoon_core.units import parse_size
from tycoon_sim import report, tables
from tycoon_sim.comparison import DEFAULT_SEEDS


def simulate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def count(option: str, help: str, default: int | None = None) -> None:
        what = "seed" if option == "seed" else f"number of {option}"
        add(f"--{option}", type=arguments.whole(what), default=default, metavar="N", help=help)

    add(
        "trace",
        nargs="?",
        metavar="TRACE",
        help="output of sacct --parsable2, an SWF file or Alibaba's pod list (default: a generated trace)",
    )
    add("nodes", nargs="?", metavar="NODES", help="Alibaba's node list (default: the one beside the pods)")
    add(
        "--policy",
        action="extend",
        type=lambda text: [name.strip().lower() for name in text.split(",")],
        metavar="NAMES",
        help=f"some of {', '.join(tycoon_sim.POLICIES)} (default: all)",
    )
    add("--load", type=arguments.number("load"), help="scale arrival times to this offered load, such as 0.9")
    count("jobs", "replay only the first N jobs")
    count("seeds", "draw the urgencies this many times (default: %(default)s)", DEFAULT_SEEDS)
    count("seed", "the first seed (default: %(default)s)", 1)
    count("hosts", "keep this many of the node list (default: few enough for jobs to wait)")
    count("cores", "the cluster's cores, for a trace without a node list (default: from the trace)")
    add("--mem", type=parse_size, metavar="SIZE", help="likewise its memory")
    count("gpus", "likewise its GPUs")
    count("processes", "run this many replays at once (default: one for each core)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--report", type=Path, default="tycoon-report.html", metavar="PATH", help="default: %(default)s"
    )
    where.add_argument("--no-report", action="store_true", help="write no HTML report")
    display.add_json(parser)


def simulate(args: argparse.Namespace) -> None:
    if not args.no_report:
        report.check(args.report)
    with progress.reporting() as tell:
        comparison = tycoon_sim.simulate(
            args.trace,
            args.nodes,
            policies=args.policy or [*tycoon_sim.POLICIES],
            seeds=args.seeds,
            seed=args.seed,
            load=args.load,
            jobs=args.jobs,
            hosts=args.hosts,
            pool=tycoon_sim.Pool(args.cores, args.mem, args.gpus),
            processes=args.processes,
            progress=lambda done: tell(done, f"Replayed {done:.0%} {progress.bar(done)}"),
        )
    # Whichever of the two outputs fails, the other still keeps the work.
    try:
        _print(comparison, args.json)
    finally:
        if not args.no_report:
            report.write(comparison, args.report)
            display.note(f"The report is in {args.report}.")


def _print(comparison: tycoon_sim.Comparison, as_json: bool) -> None:
    if as_json:
        display.print_json(comparison)
        return
    print(printable(tables.summary(comparison)))
    for table in tables.tables(comparison):
        print(f"\n{table.title}")
        display.print_table(table.headers, table.rows)
    print("", *map(printable, tables.remarks(comparison)), sep="\n", flush=True)
