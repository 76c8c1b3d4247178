"""An attempt's way to its host, and what its end means for its task.

An attempt is sent to a host only once that choice is on disk, and sent again only to the same host in the
same epoch, where a repeat is ignored. A task is pending again only when its attempt has ended or been given
up. That is why no task runs twice unless its owner asked for retries.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from tycoon_broker import batches, endings, gangs, usage
from tycoon_broker.bids import Link
from tycoon_broker.books import Stake
from tycoon_broker.groups import Spot
from tycoon_broker.jobs import Attempt, LiveJob, StopCause
from tycoon_broker.preemption import GRACE_S
from tycoon_broker.tasks import MAX_ATTEMPTS
from tycoon_core.messages import link
from tycoon_core.messages.batches import Done
from tycoon_core.messages.status import Status, absorb
from tycoon_core.messages.terms import attempt_key

if TYPE_CHECKING:
    from tycoon_broker.lifecycle import Lifecycle


class Attempts:
    def __init__(self, life: "Lifecycle") -> None:
        self._life, self._records, self._books = life, life.records, life.books
        self._bids, self._quotas, self._links = life.bids, life.quotas, life.links

    def start(self, job: LiveJob, spot: Spot, bid_micros: float, opening: tuple[float, int]) -> None:
        record, (book, hold) = job.record, spot
        allowance, position = self._bids.first_allowance(job), job.tasks.start()
        number, epoch = job.tasks.attempt(position), book.offer.epoch
        while attempt_key(job.id, record.launches) in book.strangers:
            record.launches += 1
        attempt = Attempt(job.id, record.launches, position, number, book.name, epoch, Status(), allowance)
        attempt.line, attempt.hold = job.line(position), hold
        attempt.opening_micros, attempt.opening_pace_micros = opening
        if job.batch_size and book.offer.runs_batches:
            attempt.followers = batches.reserve(job, self._bids.width(job))
        record.launches += 1
        job.add(attempt)
        if not job.is_array:
            record.host = book.name
        self.stake(job, attempt, bid_micros)
        self._records.save_tasks(job, position)
        self._records.save_attempt(attempt)
        self.assign(job, attempt)

    def stake(self, job: LiveJob, attempt: Attempt, bid_micros: float) -> None:
        terms, self._life.placed[job.id] = job.record.terms, job
        if attempt.hold or job.is_gang:
            self._life.watched[job.id] = job
        began_at = attempt.status.started_at or self._life.clock()
        ends_at = 0 if attempt.stop_cause else began_at + (terms.limit_s or math.inf)
        stake = Stake(
            job.id, bid_micros, terms.cpus, job.family, attempt.hold, ends_at, began_at, job.is_preemptible
        )
        self._books.put(self._books.hosts[attempt.host], attempt.key, stake)

    def assign(self, job: LiveJob, attempt: Attempt) -> None:
        """Send the attempt to its host once all that has been decided is on disk."""
        channel = self._links[attempt.host]
        if gangs.is_gathering(job):
            job.probed_s = self._life.timer()
            channel.send(link.Probe(attempt.key, job.record.terms.owner))
        else:
            self._records.store.then(partial(self._send, job, attempt, channel))

    def _send(self, job: LiveJob, attempt: Attempt, channel: Link) -> None:
        if job.attempts.get(attempt.position) is not attempt or job.payload is None:
            return
        attempt.rent_micros = attempt.floor_cores = 0  # The host drops what comes before the attempt does.
        terms = msgspec.structs.replace(
            job.record.terms,
            task=job.task_id(attempt.position),
            attempt=attempt.number,
            serial=attempt.serial,
            portion=job.hosts[attempt.host].portion,
            budget_micros=attempt.allowance_micros,
            cancel=job.record.terms.cancel or attempt.stop_cause is not None,
            cards=list(attempt.hold.cards) if attempt.hold else [],
            rendezvous=job.record.rendezvous,
            lease_s=self._life.lease_s if job.may_repeat else None,
        )
        payload, followers = msgspec.Raw(job.payload), batches.followers(job, attempt)
        channel.send(link.Assign(terms, payload, self._bids.is_solvent(job), attempt.line, followers))

    def settle_batch(self, job: LiveJob, attempt: Attempt, status: Status, done: list[Done]) -> Attempt:
        """Returns the attempt as it goes on, at the task that the batch has come to."""
        *ended, attempt = batches.settle(job, attempt, status, done)
        self._store_followers(job, ended)
        self._records.save_tasks(job, attempt.position)
        self._records.save_attempt(attempt)
        self._life.touch(job)
        return attempt

    def _store_followers(self, job: LiveJob, ended: list[Attempt]) -> None:
        if ended:
            self._records.save_tasks(job, *(task.position for task in ended))
            self._records.save_history(ended)
            usage.count_tasks(self._records.store, job, len(ended), self._life.clock())

    def stop(self, job: LiveJob, attempt: Attempt, cause: StopCause | None = None) -> None:
        """Without a cause, it is the job's cancellation or a stop that was decided earlier."""
        if cause and not attempt.stop_cause:
            attempt.stop_cause, book = cause, self._books.hosts[attempt.host]
            self._books.put(book, attempt.key, msgspec.structs.replace(book.stakes[attempt.key], ends_at=0))
            self._records.save_attempt(attempt)
            self._life.touch(job)
        if channel := self._links.get(attempt.host):
            stop = link.Stop(attempt.key, GRACE_S if attempt.stop_cause == "preempted" else None)
            if job.record.terms.cancel:
                channel.send(stop)
            else:  # A broker that forgot why it stopped an attempt would not try it again.
                self._records.store.then(partial(channel.send, stop))

    def take_back(self, job: LiveJob, attempt: Attempt) -> None:
        """Its host has started nothing."""
        job.tasks.take_back(attempt.position)
        job.tasks.release(attempt.followers)
        job.record.host = None
        self._close(job, attempt, keep=False)

    def give_up(self, job: LiveJob, attempt: Attempt, detail: str) -> None:
        """Its host will never say how it ended, or not in time."""
        if gangs.is_gathering(job):
            self.take_back(job, attempt)
            return
        if attempt.allowance_micros is not None:
            job.record.written_off_micros += attempt.allowance_micros - attempt.status.spent_micros
        if job.record.terms.cancel or attempt.stop_cause in ("gang", "preempted"):
            attempt.status.finish("cancelled", "cancelled", detail, self._life.clock())
        else:
            attempt.status.finish("failed", "host_lost", detail, self._life.clock())
        self.end(job, attempt)

    def end(self, job: LiveJob, attempt: Attempt) -> None:
        record, status = job.record, attempt.status
        endings.name_stop(job, attempt)
        record.status = absorb(record.status, status)
        retries = 0 if job.halted or job.is_gang else record.plan.retries
        requeued = status.reason == "preempted" and not job.is_gang
        state = job.tasks.end(attempt.position, "pending" if requeued else status.state, retries)
        if job.is_array:
            self._store_followers(job, batches.lose(job, attempt, retries))
            batches.note_end(job, status)
        if state == "succeeded":
            record.succeeded_work_s += status.work_s
        if not job.is_array and state != "pending":
            self._close(job, attempt, keep=attempt.number > 1)
            self._life.finish(job, status)
            return
        self._close(job, attempt, keep=True)
        if job.is_gang:
            self._end_rank(job, attempt)
        elif status.state == "failed" and (state == "failed" or not job.tasks.count("failed")):
            record.last_failure = (job.task_id(attempt.position) or 0, status)

    def _end_rank(self, job: LiveJob, attempt: Attempt) -> None:
        record = job.record
        if attempt.status.state == "failed":
            if job.tasks.count("failed") == 1:
                record.last_failure = None
            gangs.note_failure(job, attempt)
            for other in job.attempts.values():
                self.stop(job, other, "gang")
        if job.attempts or not job.tasks.count("failed"):
            return
        assert record.last_failure
        preempted = record.last_failure[1].reason == "preempted" or attempt.stop_cause == "preempted"
        if (preempted and not job.halted) or job.may_retry(attempt):
            record.gang_failures += not preempted
            record.rendezvous = None
            if attempt.number < MAX_ATTEMPTS:
                job.tasks.restart()
                self._records.save_tasks(job)

    def _close(self, job: LiveJob, attempt: Attempt, *, keep: bool) -> None:
        self._count_usage(job, attempt)
        job.remove(attempt)
        self._quotas.tallies.note(job)
        if job.is_array and attempt.host not in job.hosts:
            self._records.save_portion(job, attempt.host)
        if not job.attempts:
            del self._life.placed[job.id]
            self._life.watched.pop(job.id, None)
            self._bids.paces.forget(job.id)
        self._books.remove(self._books.hosts[attempt.host], attempt.key)
        self._records.save_tasks(job, attempt.position)
        self._records.close_attempt(attempt, keep=keep)
        self._life.touch(job)

    def count_usage(self, jobs: Iterable[LiveJob]) -> None:
        for job in jobs:
            for attempt in job.attempts.values():
                self._count_usage(job, attempt)
                self._records.save_attempt(attempt)

    def _count_usage(self, job: LiveJob, attempt: Attempt) -> None:
        gpus = self._quotas.tallies.task(job.shape).gpus if job.record.terms.gpus else 0
        self._life.leaps.note(now := self._life.clock(), self._life.timer())
        usage.count(self._records.store, job, attempt, gpus, now, self._life.leaps)
