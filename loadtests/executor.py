"""Tiny calls on `tycoon.Executor`, beside Dask's LocalCluster and ProcessPoolExecutor with as many workers.

python loadtests/executor.py [--calls N] [--workers N] [--rounds N]
"""

import argparse
import contextlib
import logging
import multiprocessing
import operator
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from harness import running_cluster

LARGE_BYTES = 20 << 20


@contextlib.contextmanager
def on_tycoon(workers, market):
    with tycoon.Executor(workers, client=market) as pool:
        yield pool.submit, lambda function, items: list(pool.map(function, items))


@contextlib.contextmanager
def on_processes(workers, _):
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield pool.submit, lambda function, items: list(pool.map(function, items))


@contextlib.contextmanager
def on_dask(workers, _):
    from distributed import Client

    options = {"n_workers": workers, "threads_per_worker": 1, "silence_logs": logging.ERROR}
    with Client(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as client:
        yield (
            lambda function, *args: client.submit(function, *args, pure=False),
            lambda function, items: client.gather(client.map(function, items, pure=False)),
        )


def median_s(rounds, action):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(name, start, market, args):
    started, items = time.perf_counter(), range(args.calls)
    with start(args.workers, market) as (submit, map_all):
        submit(operator.neg, 1).result()
        first_s = time.perf_counter() - started
        assert map_all(operator.neg, items) == [-item for item in items]
        rate = args.calls / median_s(args.rounds, lambda: map_all(operator.neg, items))
        trip_s = median_s(200, lambda: submit(operator.neg, 1).result())
        large_s = median_s(args.rounds, lambda: submit(os.urandom, LARGE_BYTES).result())
    print(f"{name:20} {first_s:14.2f} {rate:13,.0f} {trip_s * 1e3:14.2f} {large_s:18.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{'':20} first result s   map calls/s   one call ms    20 MiB result s")
    with running_cluster() as cluster:
        for name, start in (("Tycoon", on_tycoon), ("ProcessPoolExecutor", on_processes), ("Dask", on_dask)):
            measure(name, start, cluster.client(), args)


if __name__ == "__main__":
    main()
