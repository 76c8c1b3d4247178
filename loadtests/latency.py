"""How long a start and a bid take through each interface, beside the machine's floor in the same run.

python loadtests/latency.py [--rounds N] [--sleepers N]

A start runs from just before the call to a time stamp that the job itself takes. A bid runs from just before
the call to its return, by which time the kernel's weight file has changed; every round checks that it has.
"""

import argparse
import asyncio
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from harness import TYCOON, running_cluster, spinner
from tycoon_hostagent.drivers.cgroup import own_group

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
        race("Submit to start, cores free", args.rounds, starts)

        rivals = [market.submit(spinner(host.cores), cpus=host.cores, bid=10) for _ in range(2)]
        job = rivals[0].wait(until="started")
        time.sleep(1)
        race("Submit to start, cores busy", args.rounds, dict(list(starts.items())[:2]))
        if host.driver != "duty-cycle":
            weights, path = weight_file(job.pid, host.driver), f"/v1/jobs/{job.id}/bid"
            rates = iter([1, 5] * 4 * args.rounds)

            def rebid(place):
                before, rate = weights.read_text(), next(rates)
                elapsed = timed(lambda: place(rate))
                assert weights.read_text() != before, "the bid returned before the kernel had the new weight"
                return elapsed

            bids = {
                "posix_spawn": spawn_floor,
                "Client.set_bid": lambda: rebid(lambda rate: market.set_bid(job.id, rate)),
                "AsyncClient.set_bid": lambda: rebid(
                    lambda rate: loop.run(async_market.set_bid(job.id, rate))
                ),
                "PUT at the broker": lambda: rebid(lambda rate: broker("PUT", path, {"bid": rate})),
                "PUT at the host": lambda: rebid(lambda rate: at_host("PUT", path, {"bid": rate})),
            }
            race("Bid to kernel weight, cores busy", args.rounds, bids)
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
