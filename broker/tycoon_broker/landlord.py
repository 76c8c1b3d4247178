"""Keeps rents up to date and carries out preemption, a few times a second and only while there is a hold."""

from collections import defaultdict
from collections.abc import Callable, Generator
from functools import cache

from tycoon_broker import preemption, rents
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.messages import link

_STEP = 0.02
_LONGEST_TICK_S = 10
"""A clock that jumps must not wipe out the going prices."""


class Landlord:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self._standings = life, life.bids.standings
        self._ticked_at = self._preempted_at = life.clock()

    def tend(self) -> Generator[None, None, bool]:
        """Anything may happen between two steps. If it says so at the end, `schedule` next."""
        life, now, roll = self._life, self._life.clock(), rents.RentRoll()
        bidders, yielding = rents.best_bidders(life.queue.waiters), []
        stopping = defaultdict[str, set[int]](set)
        kept_at = cache(lambda host: rents.kept_waiting(life.books.hosts[host], bidders) if bidders else {})
        for job in list(life.watched.values()):
            if job.attempts and job.shape.holds:
                self._set_rents(job, kept_at)
                roll.add(job)
                for attempt in job.attempts.values():
                    if attempt.stop_cause or job.record.terms.cancel:
                        stopping[attempt.host].add(attempt.key)
                    elif attempt.status.started_at and job.is_preemptible:
                        yielding.append((job, attempt))
            yield
        self._standings.roll = roll
        self._standings.going.follow(roll, min(max(now - self._ticked_at, 0), _LONGEST_TICK_S))
        self._ticked_at = now
        if not life.queue.waiters or abs(now - self._preempted_at) < preemption.ROUND_S:
            return False
        self._preempted_at = now
        return (yield from self._preempt(yielding, stopping, now))

    def _set_rents(self, job: LiveJob, kept_at: Callable[[str], dict[int, float]]) -> None:
        life, terms = self._life, job.record.terms
        is_paused = rents.owes_enough(life.books, terms.owner, life.bids.standing)
        for attempt in job.attempts.values():
            waiting_micros = 0 if is_paused else kept_at(attempt.host).get(attempt.key, 0)
            rent = int(waiting_micros and min(waiting_micros, rents.most_micros(job, attempt)))
            if rent < attempt.rent_micros:  # By a whole step, or every host would be told of every drift.
                rent = min(rent, int(attempt.rent_micros / (1 + _STEP)))
            if rent < attempt.rent_micros or rent > attempt.rent_micros * (1 + _STEP):
                attempt.rent_micros = rent
                if channel := life.links.get(attempt.host):
                    channel.send(link.Rent(attempt.key, rent))

    def _preempt(
        self, yielding: list[tuple[LiveJob, Attempt]], stopping: dict[str, set[int]], now: float
    ) -> Generator[None, None, bool]:
        life, weighed, candidates = self._life, [], defaultdict(list)
        for job, attempt in yielding:
            if _may_yield(job, attempt):
                weighed.append((job, attempt, job.record.terms.bid, self._candidate(job, attempt, now)))
            yield
        for job, attempt, bid, candidate in weighed:
            if job.record.terms.bid is bid and _may_yield(job, attempt):
                candidates[attempt.host].append(candidate)
        victims = list(preemption.choose(life.books, life.queue.all_waiters(), candidates, stopping))
        for book, key in victims:
            job = life.records.live[book.stakes[key].job]
            for each in job.attempts.values() if job.is_gang else [job.hosts[book.name].attempts[key]]:
                life.attempts.stop(job, each, "preempted")
        return bool(victims)

    def _candidate(self, job: LiveJob, attempt: Attempt, now: float) -> preemption.Candidate:
        quotas, team = self._life.quotas, job.record.terms.team
        return preemption.Candidate(
            self._life.bids.holder_unit_micros(job, attempt.host),
            now - (attempt.status.started_at or now),
            attempt.key,
            team,
            quotas.guarantors(quotas.request(job), starting=False) if team else (),
            quotas.line_of(job.id) is not None,
        )


def _may_yield(job: LiveJob, attempt: Attempt) -> bool:
    """Still, though it may have ended, or been given more budget, since it was found."""
    return job.attempts.get(attempt.position) is attempt and job.is_preemptible
