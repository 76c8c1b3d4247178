"""Turns on real processes, stopped and continued by a real driver. Only NVML and the card are stand-ins."""

import asyncio
import contextlib
import os
import threading
import time

import pytest

from harness import eventually
from standins.machine import FOREIGN, gpu_machine
from tycoon_core.money import HOUR_S
from tycoon_hostagent import procfs
from tycoon_hostagent.drivers import open_driver
from tycoon_hostagent.gpu import Gpus, card, discover

GIB = 2**30
BID = 1e6 * HOUR_S
"""A credit a second."""


class Host:
    """The agent's part, on an event loop of its own."""

    def __init__(self, machine, loop):
        self.machine, self._loop = machine, loop
        self.driver, _ = open_driver("duty-cycle", "unused", [], 1)
        self.gpus = Gpus(self.driver, discover())

    def call(self, function, *arguments):
        async def on_loop():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result(5)

    def start(self, slot, bid=BID, *, limit=2 * GIB, given=(0,), uses=0, **program):
        self.call(self.gpus.admit, slot, [self.machine.uuids[index] for index in given], limit)
        self.bid(slot, bid)
        job = self.machine.start(self.machine.program(**program), uses, {"SLOT": slot})
        self.call(self.driver.adopt, slot, {b"SLOT": slot.encode()}, job.pid, None)
        return job

    def bid(self, slot, bid, stopping=False):
        self.call(self.gpus.set_bid, slot, bid, stopping)

    def meter(self, slot):
        return self.call(self.gpus.meter, slot)

    def state(self, index=0):
        return self.call(self.gpus.states)[index]


@contextlib.contextmanager
def running_host(cards=1, **settings):
    with gpu_machine(cards, **settings) as machine, asyncio.Runner() as runner:
        loop = runner.get_loop()
        host = Host(machine, loop)
        task = loop.create_task(host.gpus.run())
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
        thread.start()
        try:
            yield host
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
        assert task.cancelled(), task.exception()
        assert not any(map(is_stopped, machine.children))


def is_stopped(job):
    process = procfs.process(job.pid)
    return process is not None and process.state == b"T"


@pytest.mark.measures(cores=0)
def test_card_follows_the_bids_and_an_idle_job_leaves_its_turn():
    with running_host() as host:
        jobs = [host.start("a", BID), host.start("b", 3 * BID)]
        eventually(lambda: host.meter("a").paused_s and host.meter("b").paid_share > 0.7)
        time.sleep(0.5)
        host.meter("a"), host.meter("b")
        began = time.monotonic()
        assert host.machine.shares(jobs, 5.5) == pytest.approx([0.25, 0.75], abs=0.03)
        low, high, elapsed_s = host.meter("a"), host.meter("b"), time.monotonic() - began
        assert (low.paid_share, high.paid_share) == pytest.approx((0.25, 0.75))
        assert (low.paying_micros, high.paying_micros) == pytest.approx((BID, 3 * BID))
        assert low.measured_share == pytest.approx(0.25, abs=0.12)
        assert low.paused_s / elapsed_s == pytest.approx(0.75, abs=0.1)
        assert (low.owed_micros + high.owed_micros) / elapsed_s == pytest.approx(4e6, rel=0.2)
        assert host.state().price_micros == pytest.approx(4 * BID, rel=0.05)

        host.bid("a", 9 * BID)
        assert host.machine.shares(jobs, 5.5) == pytest.approx([0.75, 0.25], abs=0.03)

        host.machine.set_duty(jobs[0], 0)
        eventually(lambda: host.meter("a").idle_s > 0.7)
        host.meter("b")
        assert host.machine.shares(jobs, 0.7) == pytest.approx([0, 1], abs=0.1)
        assert [(use.paused_s, use.owed_micros) for use in map(host.meter, "ab")] == [(0, 0), (0, 0)]

        host.machine.set_duty(jobs[0], 1)
        assert eventually(lambda: is_stopped(jobs[1]), 3)


@pytest.mark.measures(cores=0)
def test_jobs_that_leave_each_other_room_are_never_paused_and_pay_nothing():
    with running_host(4) as host:
        lone = host.start("lone", 0)
        light = [host.start(slot, given=[1], uses=1, duty=0.3) for slot in ("light1", "light2")]
        host.start("busy", 0, given=[2], uses=2)
        host.start("loading", 100 * BID, given=[2], uses=2, duty=0)
        host.start("whole", limit=None, given=[3], uses=3, mem_mib=4096)
        assert host.machine.shares(light, 1.5, card=1) == pytest.approx([0.3, 0.3], abs=0.06)
        assert host.machine.shares([lone], 0.5)[0] > 0.9
        uses = {slot: host.meter(slot) for slot in ("lone", "light1", "light2", "busy", "loading", "whole")}
        assert {(use.paused_s, use.owed_micros, use.over_memory) for use in uses.values()} == {(0, 0, False)}
        assert uses["loading"].idle_s > 1 > uses["busy"].idle_s
        assert (uses["whole"].paid_share, uses["whole"].peak_bytes) == (1, 4 * GIB)
        assert not any(host.state(index).strangers for index in range(4))


@pytest.mark.measures(cores=0)
def test_nothing_stays_paused_that_is_stopping_or_whose_card_has_failed(monkeypatch):
    monkeypatch.setattr(card, "ANSWER_S", 0.5)
    with running_host() as host:
        host.start("rich")
        broke = host.start("broke", 0)
        eventually(lambda: is_stopped(broke))
        host.bid("broke", 0, stopping=True)
        eventually(lambda: not is_stopped(broke), 1)
        host.bid("broke", 0)
        for trouble, fault in [("lost", "NVML says: GPU is lost."), ("hung", "NVML does not answer.")]:
            eventually(lambda: is_stopped(broke))
            host.machine.change(0, **{trouble: True})
            eventually(lambda fault=fault: host.state().fault == fault and not is_stopped(broke))
            host.machine.change(0, **{trouble: False})
        eventually(lambda: is_stopped(broke))
        assert host.state().fault is None
        host.call(host.gpus.close)
        assert eventually(lambda: not is_stopped(broke), 1)


def test_strangers_and_jobs_over_their_memory_are_told_from_the_rest():
    with running_host([{"graphics": [(os.getpid(), 4)]}, {}, {"unsupported": ["process_memory"]}]) as host:
        host.start("greedy", mem_mib=2049)
        host.start("exact", mem_mib=2048)
        host.start("brief", seconds=0.3)
        astray = host.start("astray", uses=1)
        outsider = host.machine.start(host.machine.program(), 2)
        eventually(lambda: host.state(1).strangers and host.state(2).strangers)
        assert [host.meter(slot).over_memory for slot in ("greedy", "exact")] == [True, False]
        seen = [[(s.pid, s.mem_bytes) for s in host.state(index).strangers] for index in range(3)]
        assert seen == [[], [(astray.pid, GIB)], [(outsider.pid, None)]]
        assert host.state(1).strangers[0].program.startswith("python")
        outsider.kill()
        assert eventually(lambda: not host.state(2).strangers)


@pytest.mark.measures(cores=0)
def test_jobs_take_turns_when_nvml_reports_the_pids_of_another_namespace():
    with running_host(2, pid_shift=FOREIGN) as host:
        outsider = host.machine.start(host.machine.program(), 1)
        jobs = [host.start("a", BID), host.start("b", 3 * BID)]
        eventually(lambda: host.meter("a").paused_s and host.meter("b").paid_share > 0.7)
        assert host.machine.shares(jobs, 4) == pytest.approx([0.25, 0.75], abs=0.08)
        assert host.state(0).strangers == ()
        assert [(s.pid, s.user) for s in host.state(1).strangers] == [(outsider.pid + FOREIGN, "")]
