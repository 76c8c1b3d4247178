"""What the broker does about each host's comings, goings and reports. No handler awaits.

A host's entry is soft state. It leaves the market the moment that its link drops, and is forgotten once it
has been silent for the timeout and has no attempt left. A host that returns says all it knows, and that is
reconciled with what the broker wants.
"""

from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from tycoon_broker import gangs, log_lines
from tycoon_broker.bids import Link
from tycoon_broker.books import HostBook, HostRules
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.errors import NotFound
from tycoon_core.messages import link
from tycoon_core.messages.cards import IDLE_S
from tycoon_core.messages.hosts import HostChange, check_labels
from tycoon_core.messages.terms import job_of
from tycoon_core.units import format_duration

TIMEOUT_S = 600
LAST_ATTEMPT_TIMEOUT_S = 7 * 86400
"""A job may well be running still, so one that cannot be tried again waits much longer for its host."""
_MOST_LOST_JOBS = 1 << 24
"""Since a backup. No host may use up the ids by reporting a higher one."""


class Roster:
    def __init__(self, life: Lifecycle, timer: Callable[[], float], timeout_s: float | None = None) -> None:
        """`timer` never jumps, and `timeout_s` replaces both default timeouts."""
        self._life, self._records, self._books = life, life.records, life.books
        self._timer = life.timer = timer
        self._timeout_s = life.lease_s = timeout_s or TIMEOUT_S
        self._most_id = self._records.last_id + _MOST_LOST_JOBS
        self._last_timeout_s = timeout_s or LAST_ATTEMPT_TIMEOUT_S
        # Time in which the broker itself was away is not held against a host.
        self._silent_since = dict.fromkeys(self._records.offers, timer())
        for name, offer in self._records.offers.items():
            self._books.describe(name, offer, self._rules(name))

    def find(self, host: str) -> HostBook:
        if book := self._books.hosts.get(host):
            return book
        raise NotFound(f"There is no host {host!r}.", "`tycoon hosts` lists them.", code="unknown_host")

    def silent_for_s(self, host: str) -> float | None:
        return self._timer() - self._silent_since[host] if host in self._silent_since else None

    def patience_s(self, job: LiveJob, attempt: Attempt) -> float:
        """How long a host may be silent before this attempt is given up."""
        can_go = job.may_retry(attempt) or job.record.terms.cancel or attempt.stop_cause
        stalls_gang = job.is_gang and attempt.status.state == "pending"
        return self._timeout_s if can_go or stalls_gang else self._last_timeout_s

    def attempts_at(self, host: str) -> list[tuple[LiveJob, Attempt]]:
        return [self._attempt(host, key) for key in self._books.hosts[host].stakes]

    def _attempt(self, host: str, key: int) -> tuple[LiveJob, Attempt]:
        job = self._records.live[self._books.hosts[host].stakes[key].job]
        return job, job.hosts[host].attempts[key]

    def _tell(self, job: LiveJob) -> None:
        """Whether its host answers is part of what a job's watchers see."""
        if news := self._records.news:
            news.note_again(job.id)

    def _rules(self, host: str) -> HostRules:
        return self._records.rules.get(host) or HostRules()

    def on_hello(self, host: str, hello: link.Hello, channel: Link) -> None:
        life = self._life
        if older := life.links.get(host):
            older.close()
        life.links[host] = channel
        log_lines.host_up(host)
        self._silent_since.pop(host, None)
        self._books.set_up(book := self._books.describe(host, hello.offer, self._rules(host)), True)
        self._books.set_condition(book, hello.condition)
        self._books.set_ghosts(book, set())
        self._records.save_offer(host, hello.offer)
        known = {report.key for report in hello.reports}
        book.strangers = known - book.stakes.keys()
        self._skip_ids(book.strangers)
        for report in hello.reports:
            self._take_report(host, report)
        for job, attempt in self.attempts_at(host):
            attempt.rent_micros = attempt.floor_cores = 0
            if attempt.key in known:
                life.bids.send_allowance(attempt)
                if job.record.terms.cancel or attempt.stop_cause:
                    life.attempts.stop(job, attempt)
            elif gangs.is_gathering(job):
                life.attempts.stop(job, attempt, "evicted")
            elif attempt.epoch == hello.offer.epoch and attempt.status.state == "pending":
                life.attempts.assign(job, attempt)
            else:
                life.attempts.give_up(job, attempt, f"{host} restarted and has no trace of the job.")
        for job in dict.fromkeys(job for job, _ in self.attempts_at(host)):
            life.bids.amend(job, host)
            self._tell(job)
            if job.is_array:
                life.touch(job)
        life.schedule()

    def _skip_ids(self, keys: set[int]) -> None:
        """A broker that was restored from a backup has forgotten the jobs that came after it."""
        ids = (job_id for job_id in map(job_of, keys) if job_id <= self._most_id)
        if (highest := max(ids, default=0)) > self._records.last_id:
            self._records.last_id = highest
            self._records.store.write("SET", "last_id", highest)

    def on_disconnect(self, host: str, channel: Link) -> None:
        if self._life.links.get(host) is channel:
            del self._life.links[host]
            log_lines.host_down(host)
            self._silent_since[host] = self._timer()
            self._books.set_up(self._books.hosts[host], False)
            for job in dict.fromkeys(job for job, _ in self.attempts_at(host)):
                job.changes.notify()
                self._tell(job)
                if gangs.is_gathering(job) or self._life.bids.recall_portion(job, host):
                    self._life.touch(job)
            self._life.schedule()

    def on_condition(self, host: str, condition: link.Condition) -> None:
        before = self._books.clock, set(self._books.arrears)
        self._books.set_condition(self._books.hosts[host], condition)
        if before != (self._books.clock, set(self._books.arrears)):
            self._life.schedule()

    def on_ready(self, host: str, ready: link.Ready) -> None:
        if ready.key not in self._books.hosts[host].stakes:
            return
        job, attempt = self._attempt(host, ready.key)
        attempt.port = ready.port
        if gangs.is_gathering(job) and (rendezvous := gangs.rendezvous(job, self._books)):
            job.record.rendezvous, job.record.rounds = rendezvous, attempt.number
            self._records.save(job)
            for rank in job.attempts.values():
                self._life.attempts.assign(job, rank)

    def on_reports(self, host: str, message: link.Reports) -> None:
        if (news := self._records.news) and message.price_micros != self._books.hosts[host].price_micros:
            news.drifted[host] = None
        self._books.hosts[host].price_micros, before = message.price_micros, self._books.clock
        changed = [self._take_report(host, report) for report in message.reports]
        books, queue = self._books, self._life.queue
        # A long queue has a pass at the next tick, rather than one for each new price.
        may_be_cheaper = books.clock != before and queue.minds_prices and not queue.is_long
        if any(changed) or books.holds_clock > before or may_be_cheaper:
            self._life.schedule()

    def on_declined(self, host: str, message: link.Declined) -> None:
        book = self._books.hosts[host]
        if message.for_now:
            self._books.set_trouble(book, message.detail)
        if message.key not in book.stakes:
            self._books.set_ghosts(book, book.ghosts - {message.key})
            self._life.schedule()
            return
        job, attempt = self._attempt(host, message.key)
        detail = f"{host} was {message.detail}." if message.for_now else message.detail
        if not message.for_now:
            job.record.declined[host] = detail
        if job.record.rendezvous:  # The other ranks have been sent, so to start again takes a retry.
            attempt.status.finish("failed", "launch_failed", detail, self._life.clock())
            self._life.attempts.end(job, attempt)
        else:
            self._life.attempts.take_back(job, attempt)
        self._life.schedule()

    def on_change(self, host: str, change: HostChange) -> None:
        book, rules = self.find(host), self._rules(host)
        changed = {name.lower() for name in change.labels or ()}
        labels = {name: value for name, value in rules.labels.items() if name.lower() not in changed}
        labels |= change.labels or {}
        check_labels({name: value or "x" for name, value in labels.items()})
        draining = rules.draining if change.draining is None else change.draining
        rules = msgspec.structs.replace(rules, draining=draining, labels=labels)
        if change.dedicated is not None:
            rules = msgspec.structs.replace(rules, dedicated=change.dedicated, allowed=change.allowed or [])
        self._records.save_rules(host, rules)
        self._books.describe(host, book.offer, rules)
        for job, attempt in self.attempts_at(host) if change.evict else ():
            if book.up:
                self._life.attempts.stop(job, attempt, "evicted")
            else:
                self._life.attempts.give_up(
                    job, attempt, f"An administrator gave up on {host}, which was silent."
                )
        self._life.schedule()

    def on_revoked(self, host: str) -> None:
        if channel := self._life.links.get(host):
            channel.close()
            self.on_disconnect(host, channel)
        for job, attempt in self.attempts_at(host):
            self._life.attempts.give_up(job, attempt, f"{host} was removed from the cluster.")
        self._forget(host)
        self._records.save_rules(host, HostRules())
        self._life.schedule()

    def sweep(self) -> bool:
        """Give up the attempts and entries of hosts that are long silent. If it says so, `schedule` next."""
        swept = False
        for host in list(self._silent_since):
            if (silent_s := self.silent_for_s(host) or 0) < self._timeout_s:
                continue
            for job, attempt in self.attempts_at(host):
                if silent_s >= self.patience_s(job, attempt):
                    self._life.attempts.give_up(
                        job, attempt, f"{host} was silent for {format_duration(silent_s)}."
                    )
                    swept = True
                elif self._life.bids.release_portion(job, host):
                    self._life.touch(job)
                    swept = True
            if not self._books.hosts[host].stakes:
                self._forget(host)
        return swept

    def _forget(self, host: str) -> None:
        del self._silent_since[host]
        log_lines.host_forgotten(host)
        self._books.drop(self._books.hosts[host])
        self._records.save_offer(host, None)

    def _take_report(self, host: str, report: link.Report) -> bool:
        """Whether the job's record has changed."""
        life, book, status = self._life, self._books.hosts[host], report.status
        if (stake := book.stakes.get(report.key)) is None:
            self._take_ghost(book, report)
            return False
        job = self._records.live[stake.job]
        attempt = job.hosts[host].attempts[report.key]
        record, moved_on = job.record, status.state != attempt.status.state
        if news := self._records.news:
            news.note_report(job.id, host, attempt.status, status)
        touched = False
        if attempt.followers and status.state != "pending" and report.done is not None:
            attempt, touched = life.attempts.settle_batch(job, attempt, status, report.done), True
        attempt.status, job.hosts[host].revision = status, report.bid.revision
        if record.terms.adopt(report.bid):
            touched = True
            life.bids.follow_goal(job, life.clock())
            life.bids.amend_all(job)
        if status.started_at and not record.status.started_at:
            record.status.started_at, touched = status.started_at, True
        if status.finished:
            life.attempts.end(job, attempt)
            self._let_forget(host, report.key)
            return True
        stake = replace(
            book.stakes[report.key],
            bid_micros=max(status.funded_micros, attempt.floor_cores * book.price_micros),
            wanted_cores=status.wanted_cores,
            is_preemptible=job.is_preemptible,
            uses_card=status.gpu_idle_s < IDLE_S,
        )
        self._books.put(book, report.key, stake)
        life.bids.top_up(job, attempt)
        if moved_on:
            self._records.save_attempt(attempt)
            if not job.may_repeat:
                self._records.drop_payload(job)
        if touched:
            life.touch(job)
        job.changes.notify()
        return touched

    def _take_ghost(self, book: HostBook, report: link.Report) -> None:
        """An attempt that the broker has given up, or whose end it has stored already."""
        if report.status.finished:
            self._books.set_ghosts(book, book.ghosts - {report.key})
            self._let_forget(book.name, report.key)
        else:
            self._books.set_ghosts(book, book.ghosts | {report.key})
            self._life.links[book.name].send(link.Stop(report.key))

    def _let_forget(self, host: str, key: int) -> None:
        self._records.store.then(partial(self._life.links[host].send, link.Forget(key)))
