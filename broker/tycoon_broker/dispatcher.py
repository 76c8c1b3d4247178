"""What the broker does about each event. No handler awaits, so none sees another half done.

A job is sent to a host only once that choice is on disk, and sent again only to the same host in the same
epoch, where a repeat is ignored. That is why no job runs twice.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Protocol

import msgspec

from tycoon_broker import pacing
from tycoon_broker.placement import Group, HostBook, Queue, nearest_miss
from tycoon_broker.records import JobRecord, LiveJob, Records
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.jobs import MAX_NAME_CHARS, BidRequest, JobSpec, Needs, State
from tycoon_core.messages.link import Bid, Status, Terms
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import to_micros
from tycoon_core.text import text_bytes

_REPACE_STEP = 0.02
"""A smaller change of pace is not worth a message."""


class Link(Protocol):
    def send(self, message: msgspec.Struct) -> None: ...
    def close(self) -> None: ...


class Dispatcher:
    def __init__(
        self,
        records: Records,
        offers: Mapping[str, link.Offer],
        standing: Callable[[str], Standing],
        clock: Callable[[], float],
    ) -> None:
        self._records = records
        self._standing = standing
        self._clock = clock
        self._queue = Queue()
        self.books = {name: HostBook(name, offer) for name, offer in offers.items()}
        self.links: dict[str, Link] = {}
        for job_id, job in records.live.items():
            if job.record.host:
                self.books[job.record.host].bidders[job_id] = (0, job.record.terms.cpus)
            else:
                self._enqueue(job)

    def books_up(self) -> list[HostBook]:
        return [self.books[name] for name in self.links]

    def jobs_at(self, host: str) -> Iterator[LiveJob]:
        return (self._records.live[job_id] for job_id in list(self.books[host].bidders))

    def pace(self, owner: str, cpus: float) -> int:
        return pacing.pace_micros(self._standing(owner), cpus)

    def is_solvent(self, terms: Terms) -> bool:
        return pacing.affordable_micros(self._standing(terms.owner), terms.rate_micros) == terms.rate_micros

    def check_feasible(self, needs: Needs) -> None:
        if miss := nearest_miss(self.books.values(), needs.cpus, needs.mem_bytes):
            raise InvalidInput(
                f"No host could ever run this job. The nearest miss: {miss}.", code="no_host_fits"
            )

    def on_submit(self, owner: str, spec: JobSpec) -> int:
        self.check_feasible(spec)
        now = self._clock()
        program = os.path.basename(text_bytes(spec.command[0])).decode(errors="replace")
        terms = Terms(
            id=self._records.last_id + 1,
            # Names are public and commands are not, so the default gives away the least.
            name=spec.name or (program.split() or ["job"])[0][:MAX_NAME_CHARS],
            owner=owner,
            command=spec.command,
            cwd=spec.cwd,
            cpus=spec.cpus,
            mem_bytes=spec.mem_bytes,
            time_s=spec.time_s,
            budget_micros=None if spec.budget is None else to_micros(spec.budget, "budget"),
            submitted_at=now,
            bid=link.make_bid(spec, now),
            pace_micros=self.pace(owner, spec.cpus),
        )
        payload = msgspec.msgpack.encode(link.Payload(spec.script, spec.env, spec.umask))
        self._offer_around(self._records.add(JobRecord(terms, Status()), payload))
        return terms.id

    def on_bid(self, job: LiveJob, request: BidRequest) -> None:
        terms = job.record.terms
        terms.bid = link.make_bid(request, self._clock(), terms.bid)
        if job.record.host:
            # The host keeps and reports bids itself, so saving can wait for its answer.
            self._amend(job)
        else:
            self._offer_around(job)

    def on_bid_answered(self, job: LiveJob) -> None:
        """The host has confirmed the bid, or failed to."""
        if not job.record.status.finished:
            self._records.save(job)

    def on_cancel(self, job: LiveJob) -> None:
        if job.record.status.finished:
            return
        job.record.terms.cancel = True
        if job.record.host:
            self._records.save(job)
            self._amend(job)
        else:
            self._finish(job, "cancelled", "cancelled", "Cancelled before it started.")

    def on_standings(self) -> None:
        for host in self.links:
            for job in self.jobs_at(host):
                terms = job.record.terms
                pace = self.pace(terms.owner, terms.cpus)
                if abs(pace - terms.pace_micros) > _REPACE_STEP * terms.pace_micros:
                    terms.pace_micros = pace
                    self._amend(job)
        self._schedule()

    def on_hello(self, host: str, hello: link.Hello, channel: Link) -> None:
        if older := self.links.get(host):
            older.close()
        self.links[host] = channel
        self.books.setdefault(host, HostBook(host, hello.offer)).offer = hello.offer
        self._records.save_host(host, hello.offer)
        for report in hello.reports:
            self._take_report(host, report)
        known = {report.id for report in hello.reports}
        for job in self.jobs_at(host):
            record = job.record
            if record.terms.id in known:
                self._amend(job)
            elif record.epoch == hello.offer.epoch and record.status.state == "pending":
                self._records.store.then(partial(self._assign, job, channel))
            else:
                self._finish(job, "failed", "host_lost", f"{host} restarted and has no trace of the job.")
        self._schedule()

    def on_disconnect(self, host: str, channel: Link) -> None:
        if self.links.get(host) is channel:
            del self.links[host]
            for job in self.jobs_at(host):
                job.changes.notify()

    def on_reports(self, host: str, message: link.Reports) -> None:
        self.books[host].price_micros = message.price_micros
        for report in message.reports:
            self._take_report(host, report)
        self._schedule()

    def on_declined(self, host: str, message: link.Declined) -> None:
        if message.id not in self.books[host].bidders:
            return
        del self.books[host].bidders[message.id]
        job = self._records.live[message.id]
        record = job.record
        record.host = record.epoch = None
        record.declined[host] = message.detail
        others = [book for book in self.books.values() if book.name not in record.declined]
        if record.terms.cancel:
            self.on_cancel(job)
        elif not others or nearest_miss(others, record.terms.cpus, record.terms.mem_bytes) or not job.payload:
            self._finish(job, "failed", "launch_failed", message.detail)
        else:
            self._offer_around(job)

    def _take_report(self, host: str, report: link.Report) -> None:
        book, channel = self.books[host], self.links[host]
        forget = partial(channel.send, link.Forget(report.id))
        if report.id not in book.bidders:
            if report.status.finished:
                self._records.store.then(forget)
            else:
                channel.send(link.Amend(report.id, report.bid, 0, cancel=True))
            return
        job = self._records.live[report.id]
        record, status = job.record, report.status
        worth_saving = record.terms.adopt(report.bid) or status.state != record.status.state
        record.status, job.host_revision = status, report.bid.revision
        if status.finished:
            del book.bidders[report.id]
        else:
            book.bidders[report.id] = (status.funded_micros, status.wanted_cores)
        if worth_saving:
            self._records.save(job)
        if status.finished:
            self._records.store.then(forget)
        job.changes.notify()

    def _finish(self, job: LiveJob, state: State, reason: str, detail: str) -> None:
        record = job.record
        self._queue.discard(record.terms.id)
        if record.host:
            del self.books[record.host].bidders[record.terms.id]
        record.status.finish(state, reason, detail, self._clock())
        self._records.save(job)

    def _enqueue(self, job: LiveJob) -> None:
        terms = job.record.terms
        group = Group(
            terms.owner,
            terms.cpus,
            terms.mem_bytes,
            terms.bid.urgency,
            terms.bid.rate_micros,
            terms.budget_micros == 0,
            frozenset(job.record.declined),
        )
        self._queue.put(terms.id, group)

    def _offer_around(self, job: LiveJob) -> None:
        """Queue a job that has no host, and save it wherever it ends up."""
        self._enqueue(job)
        self._schedule()
        if not job.record.host:
            self._records.save(job)

    def _funded_bid(self, group: Group) -> float:
        rate = Bid(0, group.urgency, group.rate_micros).rate(self.pace(group.owner, group.cpus))
        return 0 if group.no_budget else pacing.affordable_micros(self._standing(group.owner), rate)

    def _schedule(self) -> None:
        for job_id, book in self._queue.place(self.books_up(), self._funded_bid):
            job = self._records.live[job_id]
            record = job.record
            record.host, record.epoch = book.name, book.offer.epoch
            record.terms.pace_micros = self.pace(record.terms.owner, record.terms.cpus)
            self._records.save(job)
            self._records.store.then(partial(self._assign, job, self.links[book.name]))

    def _assign(self, job: LiveJob, channel: Link) -> None:
        terms = job.record.terms
        if job.payload is not None:
            channel.send(link.Assign(terms, msgspec.Raw(job.payload), self.is_solvent(terms)))

    def _amend(self, job: LiveJob) -> None:
        terms = job.record.terms
        if channel := self.links.get(job.record.host or ""):
            channel.send(link.Amend(terms.id, terms.bid, terms.pace_micros, terms.cancel))
