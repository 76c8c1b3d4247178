"""A stand-in for the agent: a real driver, keeper and memory guard, with jobs launched straight into them."""

import asyncio
import contextlib
import os
import pwd
import secrets
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

import msgspec

from tycoon_hostagent import logfile
from tycoon_hostagent.drivers import open_driver
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.keeper_link import KeeperLink
from tycoon_hostagent.memory import MemoryGuard
from tycoon_hostagent.process_cap import ProcessCap
from tycoon_hostagent.progress import ProgressFiles
from tycoon_hostagent.slots import Slots

MIB = 1 << 20
SOLD_BYTES = 400 * MIB


class Job(NamedTuple):
    key: int
    slot: str
    declared_bytes: int | None

    @property
    def marks(self):
        return {b"CONFINED_SLOT": self.slot.encode()}


async def until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
    return value


def python(code):
    return [sys.executable, "-I", "-S", "-c", code]


class Host:
    def __init__(self, folder, driver_name):
        self.folder, self._driver_name = folder, driver_name
        self._group = f"tycoon-confined-{secrets.token_hex(6)}"
        self.driver = self._progress = None
        self.jobs, self.fates = [], {}
        self._listening = None

    def open(self, roots=None):
        roots = roots or (self.driver.roots if self.driver else [])
        self.driver, _ = open_driver(self._driver_name, self._group, roots, 1, cards=True)
        self._progress = self._progress or ProgressFiles("", secrets.token_bytes(32))
        self.guard = MemoryGuard(self.driver, SOLD_BYTES)

    async def connect(self):
        self._keeper, self.keeper_pid = KeeperLink(self.folder), None
        parts = SimpleNamespace(driver=self.driver, keeper=self._keeper, progress=self._progress)
        parts.cpus, parts.process_cap = sorted(os.sched_getaffinity(0)), ProcessCap(self.driver, 0)
        self._slots = Slots(parts)
        self._listening = asyncio.create_task(self._listen())
        await until(lambda: self.keeper_pid)
        self._slots.fill()
        for job in self.jobs:
            self.guard.admit(job.slot, job.declared_bytes)
            self.adopt(job)

    async def _listen(self):
        async for message in self._keeper.messages():
            if isinstance(message, protocol.Inventory):
                self.keeper_pid = message.pid
                self.fates |= {fate.job: fate for fate in message.fates}
            elif isinstance(message, protocol.Fate):
                self.fates[message.job] = message

    async def hang_up(self, *, expect_exit=False):
        """All that the keeper sees of an agent's death. The driver is not told."""
        self._slots.abandon_spares()
        self._listening.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._listening
        self._listening = None
        await self._keeper.close(expect_exit=expect_exit)

    async def start(self, argv, mib=None, *, before=None, expendable=True, user=None):
        """`before` is called with the slot just ahead of the launch."""
        place, _ = self._slots.take()
        job = Job(len(self.jobs) + 1, place.slot, mib and mib * MIB)
        self.jobs.append(job)
        self.guard.admit(job.slot, job.declared_bytes)
        if before:
            before(job.slot)
        cwd = b"/" if user else os.fsencode(self.folder)
        user = user or pwd.getpwuid(os.geteuid()).pw_name
        program = protocol.Program(
            "ada", user, list(map(os.fsencode, argv)), None, job.marks, cwd, 0o22, expendable and not mib
        )
        encoded = msgspec.msgpack.encode(program)
        self._keeper.send(protocol.Launch(job.key, place, f"./{job.key}.log", False, encoded, pausable=True))
        assert not (await until(lambda: self.fates.get(job.key))).failure
        self.adopt(job)
        return job

    def adopt(self, job):
        self.driver.adopt(job.slot, job.marks, self.fates[job.key].pid, self.keeper_pid)

    def written(self, job):
        return logfile.size(f"{self.folder}/{job.key}.log")

    def said(self, job, text):
        return bool(self.written(job)) and text.encode() in (self.folder / f"{job.key}.log").read_bytes()

    def ended(self, job):
        return self.fates[job.key].exit

    async def guard_until(self, condition):
        return await until(lambda: self.guard.check() or condition())

    async def finish(self, job):
        """The job's exit code and its last look, once its main process has ended."""
        ended = await self.guard_until(lambda: self.fates[job.key].drained and self.ended(job))
        return ended.code, self.guard.look(job.slot)

    async def close(self):
        for job in self.jobs:
            await self._slots.destroy(job.slot)
        if self._listening:
            await self.hang_up(expect_exit=True)
        await self._slots.close(set())
        self.driver.close()
