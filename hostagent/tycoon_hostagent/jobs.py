"""Each job's life on this host, from the broker's word to the last process gone.

A job is on disk before the keeper hears of it, and stays there until the broker has stored its end. So a
repeated assignment is ignored, and a restarted agent finds every job it ever started.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from signal import SIGCONT, SIGTERM

import msgspec

from tycoon_core.messages import link
from tycoon_core.messages.link import Status
from tycoon_core.service.tasks import Supervisor
from tycoon_hostagent import launch, logfile
from tycoon_hostagent.auction import Bidder
from tycoon_hostagent.floor import Floor, HostJob
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.parts import Parts
from tycoon_hostagent.slots import Slots
from tycoon_hostagent.state import JobState, Outcome

STOP_GRACE_S = 5
_TRUST_S = 1
_START_REPORT_DELAY_S = 0.003
"""Bookkeeping keeps off the cores while a job loads, and a job that is over by then is reported once."""
_DRAIN_S = 1
"""How long output may keep coming after the main process has exited, say from a `tee`."""
_LAST_OUTPUT_S = 10
_CLAIM_WAIT_S = 2
_decode_payload = msgspec.msgpack.Decoder(link.Payload).decode
_CANCELLED = Outcome("cancelled", "cancelled", None)


class Jobs:
    def __init__(self, parts: Parts, tasks: Supervisor, send: Callable[[link.FromHost], None]) -> None:
        self._parts = parts
        self._state, self._driver, self._keeper = parts.state, parts.driver, parts.keeper
        self._tasks = tasks
        self._send = send
        self._slots = Slots(parts.driver, parts.keeper, parts.cpus)
        self._inventory: protocol.Inventory | None = None
        self._living: set[int] = set()
        self.floor = Floor(len(parts.cpus), parts.driver, parts.cashier, parts.state, self.report)
        self.known = {state.terms.id: _job(state) for state in parts.state.load(JobState)}

    def reports(self, jobs: list[HostJob]) -> list[link.Report]:
        return [link.Report(job.state.terms.id, job.state.terms.bid, job.state.status) for job in jobs]

    def report(self, jobs: list[HostJob]) -> None:
        self._send(link.Reports(self.floor.price_micros, self.reports(jobs)))

    def unfinished(self) -> list[HostJob]:
        return [job for job in self.known.values() if not job.state.status.finished]

    def log_path(self, job_id: int) -> str:
        return logfile.log_path(job_id, launch.ATTEMPT)

    def on_assign(self, assign: link.Assign) -> None:
        terms, now = assign.terms, time.monotonic()
        if terms.id in self.known:
            return
        assert self._inventory
        job = _job(JobState(terms, Status(), "", self._inventory.lineage, now))
        if terms.cancel:
            self.known[terms.id] = job
            self._conclude(job, Outcome("cancelled", "cancelled", "Cancelled before it started."), None)
            return
        place = self._slots.take()
        job.state.slot = place.slot
        if not self._state.save(job.state):
            self._decline(job, "The host cannot write to its disk.")
            self._tasks.start(self._slots.destroy(place.slot))
            return
        self.known[terms.id] = job
        payload = _decode_payload(assign.payload)
        program = launch.encode_program(terms, payload, self._parts.host.members[terms.owner].unix_user)
        self._keeper.send(
            protocol.Launch(terms.id, place, self.log_path(terms.id), payload.script is not None, program)
        )
        job.trusted_until = now + _TRUST_S * assign.solvent
        self.floor.enter(job)
        self._follow(job)

    def on_amend(self, amend: link.Amend) -> None:
        if (job := self.known.get(amend.id)) and not job.state.status.finished:
            job.state.terms.pace_micros = amend.pace_micros
            if amend.cancel:
                job.stop(_CANCELLED)
            self.set_bid(job, amend.bid)

    def set_bid(self, job: HostJob, bid: link.Bid) -> None:
        job.state.terms.adopt(bid)
        self.floor.clear()
        self._state.save(job.state)
        self.report([job])

    def on_forget(self, job_id: int) -> None:
        if (job := self.known.get(job_id)) and job.state.status.finished:
            del self.known[job_id]
            self._state.delete(job.state)

    def on_inventory(self, inventory: protocol.Inventory) -> None:
        """Match what should be running with what the keeper has."""
        self._inventory = inventory
        fates = {fate.job: fate for fate in inventory.fates}
        self._slots.abandon_spares()
        for job in self.unfinished():
            state, job_id = job.state, job.state.terms.id
            fate = fates.pop(job_id, None)
            if fate is None and state.keeper_lineage == inventory.lineage and state.status.state == "pending":
                # The last agent died just before the launch. Left out of Hello, the job is sent again.
                del self.known[job_id]
                self._state.delete(state)
                continue
            if fate is None:
                job.lost = True
                if state.status.pid and not self._parts.rebooted:
                    self._driver.adopt(state.slot, job_id, state.status.pid, None)
            else:
                self.on_fate(fate)
            if job_id not in self._living:
                if fate and not self._parts.rebooted:
                    self.floor.resume(job)
                self._follow(job)
            job.changes.notify()
        for job_id in fates:
            self._keeper.send(protocol.Release(job_id))
        for slot in self._slots.unused({job.state.slot for job in self.unfinished()}):
            self._tasks.start(self._slots.destroy(slot))
        self._state.commit()
        self._slots.fill()
        self.floor.clear()

    def on_fate(self, fate: protocol.Fate) -> None:
        job = self.known.get(fate.job)
        if job is None or job.state.status.finished:
            return
        assert self._inventory
        job.fate, status = fate, job.state.status
        if fate.started:
            self._driver.adopt(job.state.slot, fate.job, fate.pid, self._inventory.pid)
            if status.state == "pending":
                status.state, status.pid, status.started_at = "running", fate.pid, self._parts.session.now()
                self._state.touch(job.state)
                self._tasks.start(self._report_start(job))
        job.changes.notify()

    async def _report_start(self, job: HostJob) -> None:
        await asyncio.sleep(_START_REPORT_DELAY_S)
        if not job.state.status.finished:
            self._state.commit()  # Or a restarted agent would take the job to start when it finds it.
            self.report([job])

    def on_wrote(self, job_id: int) -> None:
        if job := self.known.get(job_id):
            job.writes += 1
            job.changes.notify()

    async def close(self) -> None:
        """Let go of the jobs, which run on, and of everything that no job needs."""
        self._slots.abandon_spares()
        await self._keeper.close(expect_exit=not self.unfinished())
        await self._slots.close({job.state.slot for job in self.unfinished()})

    def _follow(self, job: HostJob) -> None:
        self._living.add(job.state.terms.id)
        self._tasks.start(self._see_through(job))

    async def _see_through(self, job: HostJob) -> None:
        state = job.state
        self.floor.clear()  # Not at the launch, whose message leaves only when that handler ends.
        await job.changes.until(lambda: job.over or (state.stop and state.status.pid), None)
        if state.stop and not job.lost:
            self.floor.clear()
            self._state.save(state)
            for signal in (SIGTERM, SIGCONT):
                self._driver.signal(state.slot, signal)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._slots.vacate(state.slot), STOP_GRACE_S)
        else:
            await job.changes.until(lambda: job.drained, _DRAIN_S)
        self.floor.leave(job)
        await self._slots.destroy(state.slot)
        await job.changes.until(lambda: job.over, None)
        await job.changes.until(lambda: job.drained, _LAST_OUTPUT_S)
        if state.status.spent_micros:
            await self._parts.cashier.settle_now(state.terms.owner, _CLAIM_WAIT_S)
        self._living.remove(state.terms.id)
        if job.fate and job.fate.failure and job.fate.failure.declined:
            del self.known[state.terms.id]
            self._decline(job, job.fate.failure.detail)
        else:
            self._conclude(job, *launch.judge(job.fate, state.stop))
        while not self._state.commit():
            await asyncio.sleep(1)
        self._keeper.send(protocol.Release(state.terms.id))

    def _decline(self, job: HostJob, detail: str) -> None:
        self._state.delete(job.state)
        self._send(link.Declined(job.state.terms.id, detail))

    def _conclude(self, job: HostJob, outcome: Outcome, exit_code: int | None) -> None:
        status, ended_at = job.state.status, self._parts.session.now()
        if job.fate and job.fate.exit:
            ended_at = max(status.started_at or 0, ended_at - max(0, time.monotonic() - job.fate.exit.at))
        status.finish(outcome.state, outcome.reason, outcome.detail, ended_at)
        status.exit_code = exit_code
        self._state.save(job.state)
        self.report([job])
        job.changes.notify()


def _job(state: JobState) -> HostJob:
    return HostJob(state, Bidder(state.terms.cpus, demand=state.terms.cpus))
