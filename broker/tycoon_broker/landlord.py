"""Keeps rents up to date and carries out preemption, a few times a second and only while there is a hold."""

from collections import Counter, defaultdict

from tycoon_broker import preemption, rents
from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.messages import link

_STEP = 0.02
_LONGEST_TICK_S = 10
"""A clock that jumps must not wipe out the going prices."""


class Landlord:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self._standings = life, life.bids.standings
        self._ticked_at = self._preempted_at = life.clock()
        self._kept: tuple[object, dict[int, float]] = (None, {})

    def on_tick(self) -> bool:
        """If it says so, `schedule` next."""
        life, now = self._life, self._life.clock()
        holders = [job for job in life.watched.values() if job.shape.holds]
        self._set_rents(holders)
        self._standings.going.observe(holders, min(max(now - self._ticked_at, 0), _LONGEST_TICK_S))
        self._ticked_at = now
        if not life.queue.waiters or abs(now - self._preempted_at) < preemption.ROUND_S:
            return False
        self._preempted_at = now
        return self._preempt(holders, now)

    def _set_rents(self, holders: list[LiveJob]) -> None:
        life, paying = self._life, Counter[str]()
        state = (life.books.holds_clock, life.queue.waiters)
        if state != self._kept[0]:
            self._kept = state, rents.kept_waiting(life.books, life.queue.waiters)
        for job in holders:
            rate, protected = (
                job.record.terms.rate_micros * (not job.has_spent_budget),
                not job.is_preemptible,
            )
            if rents.owes_enough(life.books, job.record.terms.owner, life.bids.standing):
                rate, protected = 0, False
            for attempt in job.attempts.values():
                least = rents.promised_micros(attempt, job.record.terms.pace_micros) if protected else 0
                most = max(rate, least) * job.hosts[attempt.host].portion
                rent = int(min(self._kept[1].get(attempt.key, 0), most))
                if rent < attempt.rent_micros or rent > attempt.rent_micros * (1 + _STEP):
                    attempt.rent_micros = rent
                    if channel := life.links.get(attempt.host):
                        channel.send(link.Rent(attempt.key, rent))
                paying[job.record.terms.owner] += attempt.rent_micros
        self._standings.paying_micros = paying

    def _preempt(self, holders: list[LiveJob], now: float) -> bool:
        life, candidates, stopping, found = self._life, defaultdict(list), defaultdict(set), {}
        for job in holders:
            preemptible = job.is_preemptible
            rate = life.bids.weigh(job)[0] if preemptible and not job.has_spent_budget else 0
            team, quotas = job.record.terms.team, life.quotas
            guarantors = (
                quotas.guarantors(quotas.request(job), starting=False) if team and preemptible else ()
            )
            standing = team, guarantors, quotas.line_of(job.id) is not None
            for attempt in job.attempts.values():
                if attempt.stop_cause or job.record.terms.cancel:
                    stopping[attempt.host].add(attempt.key)
                elif preemptible and (started_at := attempt.status.started_at):
                    unit_bid = rate * job.hosts[attempt.host].portion / life.bids.task_size(job)
                    candidates[attempt.host].append(
                        preemption.Candidate(unit_bid, now - started_at, attempt.key, *standing)
                    )
                    found[attempt.key] = job, attempt
        victims = list(preemption.choose(life.books, life.queue.waiters, candidates, stopping))
        for _, key in victims:
            job, attempt = found[key]
            for each in job.attempts.values() if job.is_gang else [attempt]:
                life.stop(job, each, "preempted")
        return bool(victims)
