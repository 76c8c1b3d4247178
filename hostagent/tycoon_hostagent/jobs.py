"""What this host does about each of the broker's words on a job, and about a bid that is made here.

A job is on disk before the keeper hears of it, and stays there until the broker has stored its end. So a
repeated assignment is ignored, and a restarted agent finds every job it ever started.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec

from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Bid
from tycoon_core.service.tasks import Supervisor
from tycoon_hostagent import launch, ranks, uploads
from tycoon_hostagent.attendant import Attendant
from tycoon_hostagent.enforcer import Enforcer
from tycoon_hostagent.floor import Floor
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.log_retention import LogRetention
from tycoon_hostagent.parts import Parts
from tycoon_hostagent.roll import Roll
from tycoon_hostagent.slots import Slots
from tycoon_hostagent.state import JobState, Outcome

_TRUST_S = 1
_decode_payload = msgspec.msgpack.Decoder(link.Payload).decode
_CANCELLED = Outcome("cancelled", "cancelled", None)


class Jobs:
    def __init__(self, parts: Parts, tasks: Supervisor, send: Callable[[link.FromHost], None]) -> None:
        self._parts, self._tasks, self._send = parts, tasks, send
        self._state, self._holdings = parts.state, parts.holdings
        self._interface: str | None = None
        self._slots = Slots(parts)
        self.roll = Roll(parts, send)
        self.floor = Floor(parts, self.roll)
        self.enforcer = Enforcer(parts.state, self.roll, self.floor)
        self.attendant = Attendant(parts, tasks, self.roll, self.floor, self._slots)
        tasks.start(LogRetention(parts.folder, parts.bounds.keep_records_s).run(self._logs_in_use))

    def _logs_in_use(self) -> set[str]:
        running = [job.state.terms for job in self.roll.unfinished()]
        return {
            *map(launch.log_path, running),
            *(uploads.note_path(each) for each in running if each.upload_bytes),
        }

    def on_assign(self, assign: link.Assign) -> None:
        terms, roll, keeper = assign.terms, self.roll, self.attendant.inventory
        if roll.get(terms.key):
            return
        job = HostJob.of(JobState(terms, Status(), "", keeper.lineage, time.monotonic(), is_confined=True))
        for sibling in roll.attempts_of(terms.id):  # Its owner may just have bid here.
            terms.adopt(sibling.state.terms.bid)
        payload = _decode_payload(assign.payload)
        if terms.cancel:
            roll.add(job)
            outcome = Outcome("cancelled", "cancelled", "Cancelled before it started.")
            self.attendant.conclude(job, outcome, None)
        elif trouble := roll.present_trouble():
            roll.decline_for_now(terms.key, trouble)
        elif launch.least_edition(terms, payload) > keeper.edition:
            self._send(link.Declined(terms.key, launch.OLD_KEEPER))
        else:
            if keeper.edition < protocol.BATCHES_EDITION or not self._parts.offer.runs_batches:
                assign.followers = []
            self._admit(job, assign, payload)

    def _admit(self, job: HostJob, assign: link.Assign, payload: link.Payload) -> None:
        state, slot = job.state, self._slots.take()
        state.slot = slot.place.slot
        state.followers = [(follower.task, follower.attempt) for follower in assign.followers]
        self.roll.add(job)
        if not self._state.save(state):
            self.roll.decline(job, protocol.Failure("The host cannot write to its disk.", no_room=True))
            self._tasks.start(self._slots.destroy(state.slot))
            return
        self._holdings.take(state)
        self._holdings.close_other_cards(state)
        order = launch.order(self._parts, assign, payload, slot, self._interface)
        if state.terms.upload_bytes:
            job.is_fetching = True
            self._tasks.start(self._launch_with_upload(job, order, assign.solvent))
        else:
            self._launch(job, order, assign.solvent)
        self.attendant.follow(job)

    def _launch(self, job: HostJob, order: protocol.Launch, is_solvent: bool) -> None:
        self._parts.keeper.send(order)
        job.trusted_until = job.state.metered_at + _TRUST_S * is_solvent
        self.floor.enter(job)

    async def _launch_with_upload(self, job: HostJob, order: protocol.Launch, is_solvent: bool) -> None:
        terms = job.state.terms
        try:
            await self._parts.uploads.fetch(terms, self._parts.host.members[terms.owner].unix_user)
        except (TycoonError, OSError) as error:
            failure = protocol.Failure(f"This host could not fetch the upload: {error}", declined=True)
            ended = protocol.Exit(127, 0, time.monotonic())
            if not job.over:
                self.attendant.on_fate(protocol.Fate(order.job, 0, failure=failure, exit=ended, drained=True))
        job.is_fetching = False
        if job.over:
            self.attendant.drop_archive(job)
        elif self.roll.get(order.job) is job:
            job.state.metered_at = time.monotonic()
            self._launch(job, order, is_solvent)
            self.floor.clear()

    def on_amend(self, amend: link.Amend) -> None:
        """The broker also repeats each bid that was made here."""
        wanted = amend.pace_micros, amend.steered_micros, amend.portion
        for job in self.roll.attempts_of(amend.id):
            terms = job.state.terms
            if job.state.status.finished:
                continue
            if terms.adopt(amend.bid) or wanted != (terms.pace_micros, terms.steered_micros, terms.portion):
                terms.pace_micros, terms.steered_micros, terms.portion = wanted
                self.enforcer.note(job)

    async def set_bid(self, jobs: list[HostJob], bid: Bid) -> None:
        for job in jobs:
            job.state.terms.adopt(bid)
            self.enforcer.note(job, by_broker=False)
        await self.enforcer.wait()

    def on_allow(self, allow: link.Allow) -> None:
        if job := self.roll.get_unfinished(allow.key):
            job.state.terms.budget_micros = max(job.state.terms.budget_micros or 0, allow.budget_micros)
            self.enforcer.note(job)

    def on_rent(self, rent: link.Rent) -> None:
        if job := self.roll.get_unfinished(rent.key):
            self.floor.set_rent(job, rent.rate_micros)
            self.enforcer.note(job)

    def on_guarantee(self, guarantee: link.Guarantee) -> None:
        if job := self.roll.get_unfinished(guarantee.key):
            job.bidder.floor_cores = guarantee.cores
            self.enforcer.note(job)

    def on_link_lost(self) -> None:
        """Only the broker knows who waits and what teams use elsewhere, so rents and guarantees lapse."""
        for job in self.roll.unfinished():
            job.bidder.floor_cores = 0
            self.floor.set_rent(job, 0)

    async def on_probe(self, probe: link.Probe) -> None:
        if trouble := self.roll.present_trouble():
            self.roll.decline_for_now(probe.key, trouble)
            return
        meetings = (job.state.terms.rendezvous for job in self.roll.unfinished())
        taken = {meeting.port for meeting in meetings if meeting}
        unix_user = self._parts.host.members[probe.owner].unix_user
        self._interface = await asyncio.to_thread(ranks.interface_of, self._parts.offer.url)
        self._send(await asyncio.to_thread(ranks.answer, probe, unix_user, taken))

    def on_stop(self, key: int, grace_s: float | None = None) -> None:
        if job := self.roll.get_unfinished(key):
            job.grace_s, job.unwanted = grace_s, True
            job.stop(_CANCELLED)
            if job.is_fetching:
                job.lost, job.state.followers = True, []
            job.changes.notify()
            self.enforcer.note(job)

    def on_forget(self, key: int) -> None:
        if (job := self.roll.get(key)) and job.state.status.finished:
            self.roll.remove(job)

    async def close(self) -> None:
        """Let go of the jobs, which run on, and of everything that no job needs."""
        self._holdings.gpus.close()
        self._slots.abandon_spares()
        await self._parts.keeper.close(expect_exit=not self.roll.unfinished())
        await self._slots.close({job.state.slot for job in self.roll.unfinished()})
