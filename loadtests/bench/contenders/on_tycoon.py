"""Tycoon as `tycoon up` starts it: syncing, authentication, metering and enforcement are all on."""

import asyncio
import contextlib
import http.client
import itertools
import json
import os
from functools import cached_property, partial

import tycoon
from harness import TYCOON, family, running_cluster, spinner
from tycoon_hostagent.drivers.cgroup import own_group

from .. import probes
from . import CORES, Contender, Missing


class Tycoon(Contender):
    version = tycoon.__version__
    busy_rounds = 100
    idle_s = 10

    def __init__(self):
        super().__init__()
        self._sleepers = []

    @cached_property
    def cluster(self):
        """Started on first use, since the rows of throughput bring their own."""
        cluster = self.enter_context(running_cluster())
        os.environ["TYCOON_HOME"] = str(cluster.home)
        self.host = cluster.client().hosts()[0]
        self.version += f", {self.host.driver}"
        return cluster

    @cached_property
    def market(self):
        return self.cluster.client()

    @cached_property
    def _awaited(self):
        """Calls a method of the async client."""
        loop, market = self.enter_context(asyncio.Runner()), tycoon.AsyncClient(home=self.cluster.home)
        self.callback(lambda: loop.run(market.close()))
        return lambda method, *args, **options: loop.run(getattr(market, method)(*args, **options))

    def _rest(self, service, audience):
        connection = http.client.HTTPConnection(self.cluster.service(service)["url"].removeprefix("http://"))
        headers = {"Authorization": f"Bearer {self.market.token(audience, '1h')}"}

        def call(method, path, body):
            connection.request(method, path, json.dumps(body).encode(), headers)
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            return json.loads(reply.read())

        return call

    def start(self, argv, urgency="normal"):
        return self.market.submit(argv, urgency=urgency).wait

    def starters(self, urgency="normal"):
        broker, spec = self._rest("broker", "broker"), {"urgency": urgency, "env": dict(os.environ)}

        def waiting(submit):
            return lambda argv: partial(self.market.wait, submit(argv))

        return {
            "library": partial(self.start, urgency=urgency),
            "async library": waiting(lambda argv: self._awaited("submit", argv, urgency=urgency).id),
            "REST": waiting(lambda argv: broker("POST", "/v1/jobs", spec | {"command": argv})["id"]),
            "command": lambda argv: probes.spawn([TYCOON, "run", "-n", "--urgency", urgency, "--", *argv]),
        }

    def urgent_starters(self, hogs):
        return self.starters("critical")

    def add_sleepers(self, count):
        jobs = [self.market.submit(["sleep", "3600"], bid=1) for _ in range(count)]
        self._sleepers += [job.wait(until="started").pid for job in jobs]
        return count

    def run_array(self, count):
        assert self.market.submit(probes.TRUE, array=range(count)).wait().tasks.succeeded == count

    @contextlib.contextmanager
    def pool(self):
        with tycoon.Executor(CORES, client=self.market) as pool:
            yield lambda *call: pool.submit(*call).result(), {"map": lambda *work: list(pool.map(*work))}

    def race_bids(self, size, floor):
        """Between two jobs that each want every core. Every round checks that the weights did change."""
        rivals = [self.market.submit(spinner(CORES), cpus=CORES, bid=10) for _ in range(2)]
        if self.host.driver == "duty-cycle":
            raise Missing("the duty-cycle driver has no weights")
        controller, name = ("cpu", "cpu.shares") if self.host.driver == "cgroup-v1" else (None, "cpu.weight")
        files = [own_group(controller, rival.wait(until="started").pid) / name for rival in rivals]
        job, rates = rivals[0], itertools.cycle([1, 5])
        broker, host = self._rest("broker", "broker"), self._rest("agent", f"host:{self.host.name}")

        def rebid(place):
            before, rate = [file.read_text() for file in files], next(rates)
            elapsed_s = probes.time_to_write(files, lambda: place(rate))
            assert [file.read_text() for file in files] != before, "the kernel had no new weight yet"
            return elapsed_s

        path = f"/v1/jobs/{job.id}/bid"
        ways = {
            "library": partial(rebid, job.set_bid),
            "library, until it returns": lambda: probes.timed(job.set_bid, next(rates)),
            "async library": partial(rebid, lambda rate: self._awaited("set_bid", job.id, rate)),
            "REST at the broker": partial(rebid, lambda rate: broker("PUT", path, {"bid": rate})),
            "REST at the host": partial(rebid, lambda rate: host("PUT", path, {"bid": rate})),
        }
        for way in ways.values():
            way()
        return probes.race_ways(probes.scaled(200, size), ways, floor)

    def commands(self):
        job_id = str(self.market.submit(["sleep", "3600"]).id)
        return {
            "submit": [TYCOON, "submit", "--", "true"],
            "bid": [TYCOON, "bid", job_id, "high"],
            "show": [TYCOON, "show", job_id],
            "run": [TYCOON, "run", "--", "true"],
        }

    def processes(self):
        return {pid for service in self.cluster.processes() for pid in family(service)} - set(self._sleepers)

    def outputs(self, argv, count):
        jobs = [self.market.submit(argv) for _ in range(count)]
        assert all(job.wait().state == "succeeded" for job in jobs)
        return [job.logs() for job in jobs]
