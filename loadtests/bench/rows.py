"""What each row measures, as named series of samples. A contender's first series is the one that counts."""

import multiprocessing
import operator
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from . import probes
from .contenders import CORES, TITLES, Missing
from .probes import Hogs, Stamps, race, scaled, series, timed

WAIT_S = 2
"""A job that has not started by then is taken to wait, and must start once the cores are free."""
LOADS = ("one job", "a job on every core")
LARGE_BYTES = 20 << 20
COUNTER = """
import binascii, time
def spin(seconds, data=bytes(16384)):
    began, used, turns = time.perf_counter(), time.process_time(), 0
    while (passed := time.perf_counter() - began) < seconds:
        binascii.crc_hqx(data, 0)
        turns += 1
    return turns / passed, (time.process_time() - used) / passed
spin(0.04)
print(*spin(0.25))
"""
"""Its work and CPU time in a second, over one tick of the agent.

Each step of this checksum waits for the last, so it hardly feels what else runs on the same physical core.
"""


def race_starts(contender, rounds, starters):
    stamps = Stamps()
    ways = {name: partial(stamps.time_start, start) for name, start in starters.items()}
    for way in ways.values():
        way()  # The first may open a connection or start a worker.
    return probes.race_ways(rounds, ways, partial(stamps.time_start, probes.spawn), contender.gap_s)


def start(contender, size, sleepers):
    contender.add_sleepers(sleepers)
    return race_starts(contender, scaled(contender.rounds, size), contender.starters())


def urgent(contender, size, sleepers):
    contender.add_sleepers(sleepers)
    hogs, found = Hogs(contender.start_hog, CORES), {}
    if ways := contender.urgent_starters(hogs):
        found = race_starts(contender, scaled(contender.busy_rounds, size), ways)
    if contender.start_first:
        stamps = Stamps()
        finish = contender.start_first(stamps.job)
        assert stamps.read_s(WAIT_S) is None, "it does make room"
        hogs.end()
        assert stamps.read_s(), "the job was not waiting, but lost"
        finish()
        found = {"library": series("ms", []), **found}
    return found


def array(contender, size, _):
    def floor():
        return (count := scaled(1500, size)) / timed(probes.spawn_many, count, CORES)

    count = scaled(contender.array_tasks, size)
    contender.run_array(scaled(count, 0.02))
    before, rate, after = floor(), count / timed(contender.run_array, count), floor()
    return {f"{count:,} tasks": series("/s", [rate]), "floor": series("/s", [before, after])}


def uneven_work(count):
    """A closure over records whose cost has a long tail, unlike the builtin that tiny calls are tuned on."""
    rng, separator = random.Random(1), " "
    lengths = (min(5000, int(5 * rng.paretovariate(1))) for _ in range(count))
    records = [{"id": at, "words": [str(rng.random()) for _ in range(n)]} for at, n in enumerate(lengths)]
    return lambda record: (record["id"], separator.join(sorted(record["words"]))[:200]), records


def calls(contender, size, _):
    def rates(map_all, function, items, rounds):
        expected = list(map(function, items))
        for _ in range(rounds):
            began = time.perf_counter()
            results = map_all(function, items)
            yield len(items) / (time.perf_counter() - began)
            assert results == expected

    count, began = scaled(2000, size), time.perf_counter()
    with contender.pool() as (call, maps):
        call(operator.neg, 1)
        first_s, found = time.perf_counter() - began, {}
        for name, map_all in maps.items():
            map_all(operator.neg, range(50))
            found[name] = series("/s", rates(map_all, operator.neg, range(count), 3))
            found[f"{name}, uneven records"] = series("/s", rates(map_all, *uneven_work(count), 1))
        found["from no cluster to a first result"] = series("ms", [first_s * 1000])
        found |= race(scaled(50, size), {"one call": partial(timed, call, operator.neg, 1)}, gap_s=0)
        found |= race(3, {"a result of 20 MiB": partial(timed, call, os.urandom, LARGE_BYTES)}, gap_s=0)
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        floor = rates(lambda *work: list(pool.map(*work)), operator.neg, range(count), 3)
        return found | {"floor": series("/s", floor)}


def bid(contender, size, sleepers):
    contender.add_sleepers(sleepers)
    return contender.race_bids(size, floor=partial(Stamps().time_start, probes.spawn))


def throughput(name, _contender, size, _):
    from .. import throughput

    try:
        rates = getattr(throughput, name)(scaled(2, size))
    except FileNotFoundError as error:
        raise Missing(str(error)) from None
    floor = rates.pop("floor")
    return {name: series("/s", samples) for name, samples in (rates | {"floor": floor}).items()}


def commands(contender, size, _):
    argvs = contender.commands() | {"floor": [sys.executable, "-c", "pass"]}
    runners = {name: partial(timed, probes.run_quietly, argv) for name, argv in argvs.items()}
    for runner in runners.values():
        runner()
    return race(scaled(contender.command_rounds, size), runners, gap_s=contender.gap_s)


def idle(contender, size, _):
    contender.start(probes.TRUE)()
    time.sleep(3 * size)
    cpu, pss_mib = probes.footprint(contender.processes(), contender.idle_s * size)
    found = {"memory": series("MiB", [pss_mib]), "CPU": series("% of a core", [cpu])}
    if count := contender.add_sleepers(scaled(100, size)):
        time.sleep(2 * size)
        cpu, with_jobs_mib = probes.footprint(contender.processes(), 2 * size)
        found["memory for each job"] = series("MiB", [(with_jobs_mib - pss_mib) / count])
        found[f"CPU with {count} sleeping jobs"] = series("% of a core", [cpu])
    return found


def speed(contender, size, _):
    """Pairs of runs in random order, since the machine's own speed drifts by more than is looked for."""
    argv, found = [sys.executable, "-S", "-c", COUNTER], {}

    def bare(count):
        processes = [subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) for _ in range(count)]
        return [process.communicate()[0] for process in processes]

    for name, count in zip(LOADS, (1, CORES), strict=True):
        work, cpu = [], []
        for _ in range(scaled(30, size)):
            totals = {}
            for run in random.sample([bare, jobs := partial(contender.outputs, argv)], 2):
                figures = [float(word) for output in run(count) for word in output.split()]
                totals[run] = sum(figures[::2]), sum(figures[1::2])
            work.append(100 * totals[jobs][0] / totals[bare][0])
            cpu.append(100 * totals[jobs][1] / totals[bare][1])
        found[f"work, {name}"], found[f"CPU time, {name}"] = series("%", work), series("%", cpu)
    return found


class Row(NamedTuple):
    title: str
    measure: Callable
    contenders: tuple = ("tycoon",)
    floor: str = "`posix_spawn`"


ROWS = {
    "urgent": Row("An urgent job starts while all cores are busy", urgent, tuple(TITLES)),
    "start": Row("A job starts on an idle host", start, tuple(TITLES)),
    "array": Row("An array of `true` tasks", array, tuple(TITLES), "`posix_spawn`, one for each core"),
    "map": Row("A map of tiny functions", calls, ("tycoon", "dask"), "`ProcessPoolExecutor`"),
    "bid": Row("A bid reaches the kernel", bid, ("tycoon", "slurm")),
    "rest-bids": Row(
        "REST bids at one host with 100 jobs", partial(throughput, "bids"), floor="a bare aiohttp handler"
    ),
    "transfers": Row(
        "Durable signed transfers through REST",
        partial(throughput, "transfers"),
        floor="a loop of one Redis script for each",
    ),
    "commands": Row("Whole commands", commands, ("tycoon", "slurm", "ray"), "`python -c pass`"),
    "idle": Row("An idle cluster of one host", idle, ("tycoon", "dask", "slurm", "ray", "hyperqueue"), ""),
    "speed": Row("A CPU-bound job, as a part of the same run bare", speed, floor=""),
}
