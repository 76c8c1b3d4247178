"""Runs the planner whenever requests wait and something has changed, without holding up the event loop."""

import asyncio
import contextlib
import logging
import sys
import time

import msgspec

from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.plan_snapshot import Snapshot
from tycoon_broker.planner import Planner
from tycoon_broker.slices import in_slices
from tycoon_broker.solver import solving
from tycoon_broker.solver.problem import Plan, Problem

_SPARE_S = 4
"""A solver that is this far over its limit is ended."""
_RETRY_S = 30
_REFRESH_S = 1
_QUIET_PART = 0.1
"""Of a core, while nothing changes."""
_IDLE_S = 300
_PLAN_BYTES = 64 << 20
_log = logging.getLogger(__name__)


class Solver:
    """A process that is started when it is first needed. Without it, jobs are laid out in turn."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()
        self._failed_at = -float(_RETRY_S)

    async def solve(self, problem: Problem) -> Plan:
        if not problem.wishes:
            return Plan([])
        async with self._lock:
            if time.monotonic() - self._failed_at >= _RETRY_S:
                try:
                    async with asyncio.timeout(problem.limit_s + _SPARE_S):
                        return await self._ask(problem)
                except (OSError, ValueError) as error:
                    _log.warning("The solver failed, so requests are placed in turn for now: %r", error)
                    self._failed_at = time.monotonic()
                    await self._end()
            return await asyncio.to_thread(solving.lay_out, problem)

    async def _ask(self, problem: Problem) -> Plan:
        if self._process is None or self._process.returncode is not None:
            pipe, words = asyncio.subprocess.PIPE, ("-P", "-m", solving.__package__ or "")
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, *words, stdin=pipe, stdout=pipe, limit=_PLAN_BYTES
            )
        process, self._process = (
            self._process,
            None,
        )  # If this call is cancelled, its answer must not be read.
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(msgspec.json.encode(problem) + b"\n")
            plan = msgspec.json.decode(await process.stdout.readline(), type=Plan)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            raise
        self._process = process
        return plan

    async def close(self) -> None:
        async with self._lock:
            await self._end()

    async def _end(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


class Cycles:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self._planner, self.solver = life, Planner(life), Solver()
        self._woken = asyncio.Event()
        life.on_news = self._woken.set

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                began, wait_s = time.monotonic(), float(_IDLE_S)
                if self._life.requests:
                    try:
                        await self._cycle()
                    except Exception:  # A plan is only advice, and plain jobs must not go down with it.
                        _log.exception("A plan could not be made.")
                        await asyncio.sleep(_REFRESH_S)
                    wait_s = max(_REFRESH_S, (time.monotonic() - began) / _QUIET_PART)
                try:
                    await asyncio.wait_for(self._woken.wait(), wait_s)
                except TimeoutError:
                    if wait_s == _IDLE_S:
                        await self.solver.close()
        finally:
            await self.solver.close()

    async def _cycle(self) -> None:
        counts, began = self._life.queue.counts, time.monotonic()
        snapshot = await self.snapshot()
        plan = await self.solver.solve(snapshot.problem)
        await in_slices(self._planner.apply(snapshot, plan))
        counts.plans, counts.plan_s, counts.solver_s = (
            counts.plans + 1,
            time.monotonic() - began,
            plan.solver_s,
        )
        await asyncio.sleep(plan.solver_s / 2)  # On a busy cluster there is always news.

    async def snapshot(self, *more: LiveJob) -> Snapshot:
        snapshot = self._planner.snapshot()
        await in_slices(snapshot.steps([*self._planner.waiting(), *more]))
        return snapshot
