"""How much of an account's money a host is to hold. It follows the bids that the broker knows of."""

import math

from tycoon_broker import pacing
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import MAX_CREDITS, MICROS

_ATTEMPTS_PER_USE = 32


class Funding:
    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._totals: dict[str, tuple[int, int]] = {}
        """Each account's bids at all hosts, and for how many more vouchers that sum will do."""

    def voucher_micros(self, account: str, standing: Standing | None, host: str) -> int:
        books, live = self._life.books, self._life.records.live
        stakes = books.hosts[host].stakes if host in books.hosts else {}
        rate = sum(
            _rate_micros(job, job.hosts[host].attempts[key])
            for key, stake in stakes.items()
            if (job := live[stake.job]).record.terms.owner == account
        )
        micros = pacing.voucher_micros(standing, rate, max(rate, self._total(account))) if standing else 0
        if books.arrears[account]:  # Income goes to those first.
            owed = {
                name: book.arrears_micros.get(account, 0) for name, book in books.hosts.items() if book.up
            }
            micros = micros + owed[host] if owed.get(host) else micros * (not any(owed.values()))
        return min(micros, MAX_CREDITS * MICROS)

    def _total(self, account: str) -> int:
        """Of many attempts, a few more or less hardly change it."""
        total, uses = self._totals.get(account, (0, 0))
        if not uses:
            jobs = map(self._life.records.live.__getitem__, self._life.bids.paces.jobs_of(account))
            rates = [_rate_micros(job, attempt) for job in jobs for attempt in job.attempts.values()]
            total, uses = sum(rates), 1 + len(rates) // _ATTEMPTS_PER_USE
        self._totals[account] = total, uses - 1
        return total


def _rate_micros(job: LiveJob, attempt: Attempt) -> int:
    return math.ceil(max(job.record.terms.rate_micros * job.hosts[attempt.host].portion, attempt.rent_micros))
