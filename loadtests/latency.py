"""How long a start and a bid take through each interface, beside the machine's floor in the same run.

python loadtests/latency.py [--rounds N] [--sleepers N]

A start runs from just before the call to a time stamp that the job itself takes. A bid runs from just before
the call until inotify says that a weight file was written; every round checks that the weights did change.
"""

import argparse
import asyncio
import ctypes
import http.client
import itertools
import json
import os
import random
import select
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from harness import TYCOON, running_cluster, spinner
from tycoon_hostagent.drivers.cgroup import own_group

IN_MODIFY = 2
STAMP = ["/bin/sh", "-c", "exec date +%s.%N"]


def spawn_floor():
    reader, writer = os.pipe()
    start = time.time()
    pid = os.posix_spawn(STAMP[0], STAMP, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)])
    os.close(writer)
    with open(reader) as output:
        stamp = float(output.read())
    os.waitpid(pid, 0)
    return stamp - start


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_to_write(files, call):
    """From the start of the call until a thread that inotify wakes has seen one of the files written."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init(), "rb", buffering=0) as events, ThreadPoolExecutor(1) as watcher:
        for file in files:
            assert libc.inotify_add_watch(events.fileno(), bytes(file), IN_MODIFY) >= 0
        seen = watcher.submit(lambda: select.select([events], [], [], 5)[0] and time.perf_counter())
        time.sleep(0.01)
        if seen.done():  # The agent's own correction came first.
            return time_to_write(files, call)
        start = time.perf_counter()
        call()
        return seen.result() - start


def race(title, rounds, contenders):
    """Run the contenders in turn with random gaps; the first is the floor."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(random.uniform(0.01, 0.03))
            samples[name].append(contender() * 1000)
    floor = statistics.median(next(iter(samples.values())))
    print(f"\n{title:<44} median ms   p99 ms   x first")
    for name, times in samples.items():
        median, p99 = statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
        print(f"  {name:<42} {median:9.2f} {p99:8.2f} {median / floor:9.2f}")


def rest(cluster, market, service, audience):
    connection = http.client.HTTPConnection(cluster.service(service)["url"].removeprefix("http://"))
    headers = {"Authorization": f"Bearer {market.token(audience, '1h')}"}

    def call(method, path, body):
        connection.request(method, path, json.dumps(body).encode(), headers)
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return json.loads(reply.read())

    return call


def weight_file(pid, driver):
    controller, name = ("cpu", "cpu.shares") if driver == "cgroup-v1" else (None, "cpu.weight")
    return own_group(controller, pid) / name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--sleepers", type=int, default=0, help="other jobs on the host")
    args = parser.parse_args()
    with running_cluster() as cluster, asyncio.Runner() as loop:
        market, async_market = cluster.client(), tycoon.AsyncClient(home=cluster.home)
        host = market.hosts()[0]
        broker, at_host = (
            rest(cluster, market, "broker", "broker"),
            rest(cluster, market, "agent", f"host:{host.name}"),
        )
        for sleeper in [market.submit(["sleep", "3600"], bid=1) for _ in range(args.sleepers)]:
            sleeper.wait(until="started")
        print(f"{host.driver}, {host.cores} cores, {args.sleepers} sleeping jobs, {args.rounds} rounds")

        def start(submit):
            began = time.time()
            job_id = submit()
            market.wait(job_id)
            return float(market.logs(job_id)) - began

        spec = {"command": STAMP, "urgency": "critical", "env": dict(os.environ)}
        starts = {
            "posix_spawn": spawn_floor,
            "Client.submit": lambda: start(lambda: market.submit(STAMP, urgency="critical").id),
            "AsyncClient.submit": lambda: start(
                lambda: loop.run(async_market.submit(STAMP, urgency="critical")).id
            ),
            "POST /v1/jobs": lambda: start(lambda: broker("POST", "/v1/jobs", spec)["id"]),
        }

        def race_bids(title, rivals):
            if host.driver == "duty-cycle":  # It has no weights.
                return
            files = [weight_file(rival.wait(until="started").pid, host.driver) for rival in rivals]
            job_id, rates = rivals[0].id, itertools.cycle([1, 5])

            def rebid(place):
                before, rate = [file.read_text() for file in files], next(rates)
                elapsed = time_to_write(files, lambda: place(rate))
                assert [file.read_text() for file in files] != before, "the kernel had no new weight yet"
                return elapsed

            path = f"/v1/jobs/{job_id}/bid"
            bids = {
                "posix_spawn": spawn_floor,
                "Client.set_bid": lambda: rebid(lambda rate: market.set_bid(job_id, rate)),
                "Client.set_bid, until it returns": lambda: timed(
                    lambda: market.set_bid(job_id, next(rates))
                ),
                "AsyncClient.set_bid": lambda: rebid(
                    lambda rate: loop.run(async_market.set_bid(job_id, rate))
                ),
                "PUT at the broker": lambda: rebid(lambda rate: broker("PUT", path, {"bid": rate})),
                "PUT at the host": lambda: rebid(lambda rate: at_host("PUT", path, {"bid": rate})),
            }
            race(title, args.rounds, bids)

        for load, work in {"free": ["sleep", "3600"], "busy": spinner(host.cores)}.items():
            rivals = [market.submit(work, cpus=host.cores, bid=10) for _ in range(2)]
            time.sleep(1)
            race_bids(f"Bid to kernel weight, cores {load}", rivals)
            race(f"Submit to start, cores {load}", args.rounds, starts)
            for rival in rivals:
                rival.cancel()

        def command(*words):
            return lambda: timed(
                lambda: subprocess.run(words, env=cluster.env, capture_output=True, check=True)
            )

        idle = str(market.submit(["sleep", "3600"]).id)
        commands = {
            "python -c pass": command(sys.executable, "-c", "pass"),
            "tycoon submit": command(TYCOON, "submit", "--", "true"),
            "tycoon run": command(TYCOON, "run", "--", "true"),
            "tycoon bid": command(TYCOON, "bid", idle, "high"),
            "tycoon show": command(TYCOON, "show", idle),
        }
        race("Whole commands", max(2, args.rounds // 10), commands)
        loop.run(async_market.close())


if __name__ == "__main__":
    main()
