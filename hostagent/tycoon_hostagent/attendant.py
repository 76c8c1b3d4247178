"""Sees each attempt through, from its launch to the last process gone, by what the keeper says of it."""

import asyncio
import contextlib
import time
from signal import SIGCONT, SIGHUP, SIGTERM

from msgspec.structs import replace

from tycoon_core.service.tasks import Supervisor
from tycoon_hostagent import feeding, launch, logfile, procfs
from tycoon_hostagent.floor import NOTES, Floor
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.parts import EARLIER_BOOT, Parts
from tycoon_hostagent.roll import Roll
from tycoon_hostagent.slots import Slots
from tycoon_hostagent.state import Outcome

STOP_GRACE_S = 5
_START_REPORT_DELAY_S = 0.003
"""Bookkeeping keeps off the cores while a job loads, and a job that is over by then is reported once."""
_DRAIN_S = 1
"""How long output may keep coming after the main process has exited, say from a `tee`."""
_LAST_OUTPUT_S = 10
_CLAIM_WAIT_S = 2


class Attendant:
    def __init__(self, parts: Parts, tasks: Supervisor, roll: Roll, floor: Floor, slots: Slots) -> None:
        self._parts, self._tasks, self._roll, self._floor, self._slots = parts, tasks, roll, floor, slots
        self._state, self._driver, self._keeper = parts.state, parts.driver, parts.keeper
        self._living: set[int] = set()
        self.inventory = protocol.Inventory(protocol.VERSION, "", 0, [])
        """The present keeper's first message. No job is taken before there is one."""

    def on_inventory(self, inventory: protocol.Inventory) -> None:
        """Match what should be running with what the keeper has."""
        self.inventory = inventory
        fates = {fate.job: fate for fate in inventory.fates}
        self._slots.abandon_spares()
        for job in self._roll.unfinished():
            self._take_up(job, fates.pop(job.key, None))
        for key in fates:
            self._keeper.send(protocol.Release(key))
        job_slots = {job.state.slot for job in self._roll.unfinished()}
        self._parts.progress.keep_only(job_slots)
        for slot in self._slots.unused(job_slots):
            self._tasks.start(self._slots.destroy(slot))
        self._state.commit()
        self._slots.fill()
        self._floor.clear()

    def _take_up(self, job: HostJob, fate: protocol.Fate | None) -> None:
        state, same_boot = job.state, job.state.keeper_lineage != EARLIER_BOOT
        if fate:
            self.on_fate(fate)
        elif state.keeper_lineage == self.inventory.lineage and state.status.state == "pending":
            # The last agent died just before the launch. Left out of Hello, the job is sent again.
            self._roll.remove(job)
            return
        else:
            job.lost = True
            if state.status.pid and same_boot:
                self._driver.adopt(state.slot, launch.marks(state.terms), state.status.pid, None)
        if job.key not in self._living:
            if fate and same_boot:
                self._parts.holdings.take(state)
                self._floor.resume(job)
                self._parts.process_cap.resume(state.slot)
            self.follow(job)
        job.changes.notify()

    def on_fate(self, fate: protocol.Fate) -> None:
        if (job := self._roll.get_unfinished(fate.job)) is None:
            return
        job.fate, state, started_at = fate, job.state, self._parts.session.now()
        if state.followers and (fate.started or fate.exit):
            started_at = self._end_batch(job, fate) or started_at
        if fate.starved:
            job.blame(feeding.STARVED[state.terms.feed or "pipe"])
        if fate.started:
            if state.keeper_lineage != EARLIER_BOOT:
                pid = 0 if fate.exit and procfs.process(fate.pid) else fate.pid  # It is a stranger's by now.
                self._driver.adopt(state.slot, launch.marks(state.terms), pid, self.inventory.pid)
            if (status := state.status).state == "pending":
                status.state, status.pid, status.started_at = "running", fate.pid, started_at
                self._state.touch(state)
                self._tasks.start(self._report_start(job))
        job.changes.notify()

    def _end_batch(self, job: HostJob, fate: protocol.Fate) -> float | None:
        """The attempt is now at the task after those that are done. Returns when that began."""
        state, skew_s = job.state, self._parts.session.clock_skew_s
        followers, state.followers = state.followers, []
        self._state.touch(state)
        if not fate.done:
            return None
        state.terms.task, state.terms.attempt = followers[len(fate.done) - 1]
        state.done = [
            replace(each, started_at=each.started_at + skew_s, ended_at=each.ended_at + skew_s)
            for each in fate.done
        ]
        self._floor.restart_clock(job)
        return state.done[-1].ended_at

    async def _report_start(self, job: HostJob) -> None:
        await asyncio.sleep(_START_REPORT_DELAY_S)
        if not job.state.status.finished:
            self._state.commit()  # Or a restarted agent would take the job to start when it finds it.
            self._roll.report([job])

    def on_wrote(self, key: int) -> None:
        if job := self._roll.get(key):
            job.writes += 1
            job.changes.notify()

    def follow(self, job: HostJob) -> None:
        self._living.add(job.key)
        self._tasks.start(self._see_through(job))
        if job.state.terms.feed:
            self._tasks.start(feeding.watch_writer(self._parts, job))

    async def _see_through(self, job: HostJob) -> None:
        state = job.state
        self._floor.clear()  # Not at the launch, whose message leaves only when that handler ends.
        await job.changes.until(lambda: job.over or (state.stop and state.status.pid), None)
        if state.stop and not job.lost:
            await self._ask_to_end(job)
        else:
            await job.changes.until(lambda: job.drained, _DRAIN_S)
        await self._clear_away(job)
        self._living.remove(job.key)
        self.drop_archive(job)
        if job.fate and job.fate.failure and job.fate.failure.declined:
            self._roll.decline(job, job.fate.failure)
        else:
            self.conclude(job, *launch.judge(job.fate, state.stop))
        while not self._state.commit():
            await asyncio.sleep(1)
        self._keeper.send(protocol.Release(job.key))
        # An old keeper would otherwise last as long as this agent.
        if self.inventory.edition < protocol.EDITION and not self._roll.unfinished():
            await self._keeper.close(expect_exit=True)

    async def _ask_to_end(self, job: HostJob) -> None:
        state = job.state
        self._floor.clear()
        self._state.save(state)
        hang_up = [SIGHUP] * (state.terms.feed == "pty")  # An interactive shell ignores SIGTERM.
        for signal in (SIGTERM, *hang_up, SIGCONT):
            self._driver.signal(state.slot, signal)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._slots.vacate(state.slot), job.grace_s or STOP_GRACE_S)

    async def _clear_away(self, job: HostJob) -> None:
        state = job.state
        self._floor.leave(job)
        # Of an array's tasks here, the last one to end settles for all.
        settles = not any(map(self._floor.holds, self._roll.attempts_of(state.terms.id)))
        await self._slots.destroy(state.slot)
        self._parts.holdings.let_go(state)
        await job.changes.until(lambda: job.over, None)
        await self._await_last_output(job)
        if settles and (state.status.spent_micros or state.terms.task is not None):
            await self._parts.cashier.settle_now(state.terms.owner, _CLAIM_WAIT_S)

    async def _await_last_output(self, job: HostJob) -> None:
        """The keeper drops what it holds of a job that is released, so a full disk is waited out."""
        status = job.state.status
        while not await job.changes.until(lambda: job.drained, _LAST_OUTPUT_S) and job.stalled:
            if job.unwanted:
                return
            status.reason, status.detail = "disk_full", NOTES["disk_full"]
            self._roll.report([job])
            await job.changes.until(lambda: job.unwanted or not job.stalled, None)

    def drop_archive(self, job: HostJob) -> None:
        terms = job.state.terms
        if terms.upload_bytes and all(each.over for each in self._roll.attempts_of(terms.id)):
            self._parts.uploads.drop_archive(terms)

    def conclude(self, job: HostJob, outcome: Outcome, exit_code: int | None) -> None:
        status, ended_at = job.state.status, self._parts.session.now()
        if job.fate and job.fate.exit:
            # The monotonic clock starts at boot, and of an exit before that nothing closer is known.
            exit_at = 0 if job.state.keeper_lineage == EARLIER_BOOT else job.fate.exit.at
            ended_at = max(status.started_at or 0, ended_at - max(0, time.monotonic() - exit_at))
        detail = job.explain(outcome.detail)
        if job.stalled:
            detail = f"{detail or ''} The end of its output is lost, since the host's disk was full.".lstrip()
        status.finish(outcome.state, outcome.reason, detail, ended_at)
        status.exit_code = exit_code
        status.output_bytes = logfile.size(f"{self._parts.folder}/{launch.log_path(job.state.terms)}")
        self._state.save(job.state)
        self._roll.report([job])
        job.changes.notify()
