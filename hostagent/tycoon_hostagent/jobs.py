"""Each job's life on this host, from the broker's word to the last process gone.

A job is on disk before the keeper hears of it, and stays there until the broker has stored its end. So a
repeated assignment is ignored, and a restarted agent finds every job it ever started.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from signal import SIGCONT, SIGHUP, SIGTERM

import msgspec

from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.link import Status
from tycoon_core.service.tasks import Supervisor
from tycoon_hostagent import disk, feeding, launch, logfile, procfs, ranks, uploads
from tycoon_hostagent.auction import Bidder
from tycoon_hostagent.floor import NOTES, Floor
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.log_retention import LogRetention
from tycoon_hostagent.parts import EARLIER_BOOT, Parts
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
_TRY_AGAIN_S = 2
_NO_ROOM, _NO_KEEPER = "short of disk space", "starting its job keeper"
_decode_payload = msgspec.msgpack.Decoder(link.Payload).decode
_CANCELLED = Outcome("cancelled", "cancelled", None)


class Jobs:
    def __init__(self, parts: Parts, tasks: Supervisor, send: Callable[[link.FromHost], None]) -> None:
        self._parts = parts
        self._state, self._driver, self._keeper = parts.state, parts.driver, parts.keeper
        self._holdings, self._host = parts.holdings, parts.session.name.partition(":")[2]
        self._interface: str | None = None
        self._tasks = tasks
        self._send = send
        self._slots = Slots(parts.driver, parts.keeper, parts.progress, parts.cpus)
        self._inventory: protocol.Inventory | None = None
        self._living: set[int] = set()
        self.floor = Floor(parts, self.report)
        self.known = {state.terms.key: _job(state) for state in parts.inherited}
        parts.inherited.clear()
        self._declined_for: str | None = None
        self._no_room_until = 0.0
        self._keeper_is_old = False
        tasks.start(LogRetention(parts.folder, parts.bounds.keep_records_s).run(self._logs_in_use))

    def _logs_in_use(self) -> set[str]:
        running = [job.state.terms for job in self.unfinished()]
        return {
            *map(launch.log_path, running),
            *(uploads.note_path(each) for each in running if each.upload_bytes),
        }

    def _present_trouble(self) -> str | None:
        if not self._keeper.connected:
            return _NO_KEEPER
        with contextlib.suppress(FileNotFoundError):  # With its home deleted, the agent is about to end.
            if time.monotonic() < self._no_room_until or not disk.has_room(self._parts.folder / "logs"):
                return _NO_ROOM
        return None

    def trouble(self) -> str | None:
        """Why no new job is taken. A job's refusal shows here at least once, so that its end is news too."""
        declined_for, self._declined_for = self._declined_for, None
        return self._present_trouble() or declined_for

    def reports(self, jobs: list[HostJob]) -> list[link.Report]:
        return [link.Report(job.state.terms.key, job.state.terms.bid, job.state.status) for job in jobs]

    def report(self, jobs: list[HostJob]) -> None:
        self._send(link.Reports(self.floor.price_micros, self.reports(jobs)))

    def unfinished(self) -> list[HostJob]:
        return [job for job in self.known.values() if not job.state.status.finished]

    def attempts_of(self, job_id: int) -> list[HostJob]:
        return [job for job in self.known.values() if job.state.terms.id == job_id]

    def on_assign(self, assign: link.Assign) -> None:
        terms, now = assign.terms, time.monotonic()
        if terms.key in self.known:
            return
        assert self._inventory
        job = _job(JobState(terms, Status(), "", self._inventory.lineage, now, is_confined=True))
        for sibling in self.attempts_of(terms.id):  # Its owner may just have bid here.
            terms.adopt(sibling.state.terms.bid)
        if terms.cancel:
            self.known[terms.key] = job
            self._conclude(job, Outcome("cancelled", "cancelled", "Cancelled before it started."), None)
            return
        if trouble := self._present_trouble():
            self._decline_for_now(terms.key, trouble)
            return
        payload = _decode_payload(assign.payload)
        if launch.least_edition(terms, payload) > self._inventory.edition:
            self._send(link.Declined(terms.key, launch.OLD_KEEPER))
            return
        place, progress_path = self._slots.take()
        job.state.slot = place.slot
        if not self._state.save(job.state):
            self._decline(job, protocol.Failure("The host cannot write to its disk.", no_room=True))
            self._tasks.start(self._slots.destroy(place.slot))
            return
        self.known[terms.key] = job
        unix_user = self._parts.host.members[terms.owner].unix_user
        given = {b"TYCOON_PROGRESS": progress_path.encode(), **ranks.variables(terms)}
        given |= self._holdings.gpus.environment(terms.cards)
        defaults, process_cap = ranks.defaults(terms, self._interface), self._parts.process_cap
        program = launch.encode_program(
            terms,
            payload,
            assign.line,
            self._host,
            unix_user,
            given,
            defaults,
            process_cap.most_for_user,
        )
        process_cap.admit(place.slot)
        self._holdings.take(job.state)
        self._holdings.close_other_cards(job.state)
        order = launch.order(terms, payload, place, program, self._parts.bounds.max_log_bytes)
        if terms.upload_bytes:
            job.is_fetching = True
            self._tasks.start(self._launch_with_upload(job, order, unix_user, assign.solvent))
        else:
            self._launch(job, order, assign.solvent)
        self._follow(job)

    def _launch(self, job: HostJob, order: protocol.Launch, is_solvent: bool) -> None:
        self._keeper.send(order)
        job.trusted_until = job.state.metered_at + _TRUST_S * is_solvent
        self.floor.enter(job)

    async def _launch_with_upload(
        self, job: HostJob, order: protocol.Launch, unix_user: str, is_solvent: bool
    ) -> None:
        try:
            await self._parts.uploads.fetch(job.state.terms, unix_user)
        except (TycoonError, OSError) as error:
            failure = protocol.Failure(f"This host could not fetch the upload: {error}", declined=True)
            ended = protocol.Exit(127, 0, time.monotonic())
            if not job.over:
                self.on_fate(protocol.Fate(order.job, 0, failure=failure, exit=ended, drained=True))
        job.is_fetching = False
        if job.over:
            self._drop_archive(job)
        elif self.known.get(order.job) is job:
            job.state.metered_at = time.monotonic()
            self._launch(job, order, is_solvent)
            self.floor.clear()

    def _drop_archive(self, job: HostJob) -> None:
        if job.state.terms.upload_bytes and all(each.over for each in self.attempts_of(job.state.terms.id)):
            self._parts.uploads.drop_archive(job.state.terms)

    def on_amend(self, amend: link.Amend) -> None:
        if jobs := [job for job in self.attempts_of(amend.id) if not job.state.status.finished]:
            for job in jobs:
                terms = job.state.terms
                terms.pace_micros, terms.steered_micros = amend.pace_micros, amend.steered_micros
                terms.portion = amend.portion
            self.set_bid(jobs, amend.bid)

    def set_bid(self, jobs: list[HostJob], bid: link.Bid) -> None:
        for job in jobs:
            job.state.terms.adopt(bid)
        self._enforce(jobs)

    def on_allow(self, allow: link.Allow) -> None:
        if job := self._unfinished(allow.key):
            job.state.terms.budget_micros = max(job.state.terms.budget_micros or 0, allow.budget_micros)
            self._enforce([job])

    def on_rent(self, rent: link.Rent) -> None:
        if job := self._unfinished(rent.key):
            self.floor.set_rent(job, rent.rate_micros)
            self._enforce([job])

    def on_guarantee(self, guarantee: link.Guarantee) -> None:
        if job := self._unfinished(guarantee.key):
            job.bidder.floor_cores = guarantee.cores
            self._enforce([job])

    def on_link_lost(self) -> None:
        """Only the broker knows who waits and what teams use elsewhere, so rents and guarantees lapse."""
        for job in self.unfinished():
            job.bidder.floor_cores = 0
            self.floor.set_rent(job, 0)

    async def on_probe(self, probe: link.Probe) -> None:
        if trouble := self._present_trouble():
            self._decline_for_now(probe.key, trouble)
            return
        meetings = (job.state.terms.rendezvous for job in self.unfinished())
        taken = {meeting.port for meeting in meetings if meeting}
        unix_user = self._parts.host.members[probe.owner].unix_user
        self._interface = await asyncio.to_thread(ranks.interface_of, self._parts.offer.url)
        self._send(await asyncio.to_thread(ranks.answer, probe, unix_user, taken))

    def on_stop(self, key: int, grace_s: float | None = None) -> None:
        if job := self._unfinished(key):
            job.grace_s, job.unwanted = grace_s, True
            job.stop(_CANCELLED)
            job.lost |= job.is_fetching
            job.changes.notify()
            self._enforce([job])

    def _unfinished(self, key: int) -> HostJob | None:
        job = self.known.get(key)
        return None if job is None or job.state.status.finished else job

    def _enforce(self, changed: list[HostJob]) -> None:
        self.floor.clear()
        self._state.save(*(job.state for job in changed))
        self.report(changed)

    def on_forget(self, key: int) -> None:
        if (job := self.known.get(key)) and job.state.status.finished:
            del self.known[key]
            self._state.delete(job.state)

    def on_inventory(self, inventory: protocol.Inventory) -> None:
        """Match what should be running with what the keeper has."""
        self._inventory, self._keeper_is_old = inventory, inventory.edition < protocol.EDITION
        fates = {fate.job: fate for fate in inventory.fates}
        self._slots.abandon_spares()
        for job in self.unfinished():
            state, key = job.state, job.state.terms.key
            fate, same_boot = fates.pop(key, None), state.keeper_lineage != EARLIER_BOOT
            if fate is None and state.keeper_lineage == inventory.lineage and state.status.state == "pending":
                # The last agent died just before the launch. Left out of Hello, the job is sent again.
                del self.known[key]
                self._state.delete(state)
                continue
            if fate is None:
                job.lost = True
                if state.status.pid and same_boot:
                    self._driver.adopt(state.slot, launch.marks(state.terms), state.status.pid, None)
            else:
                self.on_fate(fate)
            if key not in self._living:
                if fate and same_boot:
                    self._holdings.take(state)
                    self.floor.resume(job)
                    self._parts.process_cap.resume(state.slot)
                self._follow(job)
            job.changes.notify()
        for key in fates:
            self._keeper.send(protocol.Release(key))
        job_slots = {job.state.slot for job in self.unfinished()}
        self._parts.progress.keep_only(job_slots)
        for slot in self._slots.unused(job_slots):
            self._tasks.start(self._slots.destroy(slot))
        self._state.commit()
        self._slots.fill()
        self.floor.clear()

    def on_fate(self, fate: protocol.Fate) -> None:
        if (job := self._unfinished(fate.job)) is None:
            return
        assert self._inventory
        job.fate, status = fate, job.state.status
        if fate.starved:
            job.blame(feeding.STARVED[job.state.terms.feed or "pipe"])
        if fate.started:
            if job.state.keeper_lineage != EARLIER_BOOT:
                pid = 0 if fate.exit and procfs.process(fate.pid) else fate.pid  # It is a stranger's by now.
                self._driver.adopt(job.state.slot, launch.marks(job.state.terms), pid, self._inventory.pid)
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

    def on_wrote(self, key: int) -> None:
        if job := self.known.get(key):
            job.writes += 1
            job.changes.notify()

    async def close(self) -> None:
        """Let go of the jobs, which run on, and of everything that no job needs."""
        self._holdings.gpus.close()
        self._slots.abandon_spares()
        await self._keeper.close(expect_exit=not self.unfinished())
        await self._slots.close({job.state.slot for job in self.unfinished()})

    def _follow(self, job: HostJob) -> None:
        self._living.add(job.state.terms.key)
        self._tasks.start(self._see_through(job))
        if job.state.terms.feed:
            self._tasks.start(feeding.watch_writer(self._parts, job))

    async def _see_through(self, job: HostJob) -> None:
        state = job.state
        self.floor.clear()  # Not at the launch, whose message leaves only when that handler ends.
        await job.changes.until(lambda: job.over or (state.stop and state.status.pid), None)
        if state.stop and not job.lost:
            self.floor.clear()
            self._state.save(state)
            hang_up = [SIGHUP] * (state.terms.feed == "pty")  # An interactive shell ignores SIGTERM.
            for signal in (SIGTERM, *hang_up, SIGCONT):
                self._driver.signal(state.slot, signal)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._slots.vacate(state.slot), job.grace_s or STOP_GRACE_S)
        else:
            await job.changes.until(lambda: job.drained, _DRAIN_S)
        self.floor.leave(job)
        # Of an array's tasks here, the last one to end settles for all.
        settles = not any(map(self.floor.holds, self.attempts_of(state.terms.id)))
        await self._slots.destroy(state.slot)
        self._holdings.let_go(state)
        self._parts.process_cap.release(state.slot)
        await job.changes.until(lambda: job.over, None)
        await self._await_last_output(job)
        if settles and (state.status.spent_micros or state.terms.task is not None):
            await self._parts.cashier.settle_now(state.terms.owner, _CLAIM_WAIT_S)
        self._living.remove(state.terms.key)
        self._drop_archive(job)
        if job.fate and job.fate.failure and job.fate.failure.declined:
            del self.known[state.terms.key]
            self._decline(job, job.fate.failure)
        else:
            self._conclude(job, *launch.judge(job.fate, state.stop))
        while not self._state.commit():
            await asyncio.sleep(1)
        self._keeper.send(protocol.Release(state.terms.key))
        if self._keeper_is_old and not self.unfinished():  # It would otherwise last as long as this agent.
            self._keeper_is_old = False
            await self._keeper.close(expect_exit=True)

    async def _await_last_output(self, job: HostJob) -> None:
        """The keeper drops what it holds of a job that is released, so a full disk is waited out."""
        status = job.state.status
        while not await job.changes.until(lambda: job.drained, _LAST_OUTPUT_S) and job.stalled:
            if job.unwanted:
                return
            status.reason, status.detail = "disk_full", NOTES["disk_full"]
            self.report([job])
            await job.changes.until(lambda: job.unwanted or not job.stalled, None)

    def _decline(self, job: HostJob, failure: protocol.Failure) -> None:
        self._state.delete(job.state)
        if failure.no_room:  # Perhaps on another disk than the one that is watched, such as that of /tmp.
            self._no_room_until = time.monotonic() + _TRY_AGAIN_S
            self._decline_for_now(job.state.terms.key, _NO_ROOM)
        else:
            self._send(link.Declined(job.state.terms.key, failure.detail))

    def _decline_for_now(self, key: int, trouble: str) -> None:
        self._declined_for = trouble
        self._send(link.Declined(key, trouble, for_now=True))

    def _conclude(self, job: HostJob, outcome: Outcome, exit_code: int | None) -> None:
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
        self.report([job])
        job.changes.notify()


def _job(state: JobState) -> HostJob:
    terms = state.terms
    return HostJob(state, Bidder(terms.cpus, demand=terms.cpus, array=terms.array))
