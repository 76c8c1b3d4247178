"""The trading floor: the running jobs, their bids and their meters.

Any change clears the auction and reaches the kernel at once. The meter runs only while there are jobs.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from signal import SIGKILL

from tycoon_core.messages.terms import Terms
from tycoon_core.money import HOUR_S
from tycoon_core.units import format_duration
from tycoon_hostagent import demand
from tycoon_hostagent.auction import Auctioneer
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.parts import Parts
from tycoon_hostagent.prices import PriceHistory, PriceHour
from tycoon_hostagent.roll import Roll
from tycoon_hostagent.state import Outcome

TICK_S = 0.25
_STORE_EVERY_S = 1
_REPORT_AT_LEAST_EVERY_S = 5
_REPORTS_A_SECOND = 400
_SHORTEST_WATCH_S = 0.1
_SLEEPER_WATCH_S = 1
_SMOOTHING_S = 0.5
_NOTICEABLE_CORES = 0.02
NOTES = {
    "disk_full": "Its output waits for room on the host's disk, and so does the job once it writes more.",
    "stopping": "It has been told to stop.",
    "budget_spent": "It has spent its budget, so it runs on leftover capacity.",
    "out_of_credits": "Its account is out of credits, so it runs on leftover capacity until income arrives.",
    "bank_unreachable": "The host cannot get funds from the bank, so it runs on leftover capacity.",
    "broker_unreachable": "The broker may have tried it again elsewhere, so it runs on leftover capacity.",
}


def report_every_s(hosts: int, jobs: Iterable[Terms]) -> float:
    """While no share moves. It is seldom in a large cluster, unless an allowance may need topping up."""
    every_s = min(hosts / _REPORTS_A_SECOND, _REPORT_AT_LEAST_EVERY_S)
    return every_s if every_s > 1 and all(terms.budget_micros is None for terms in jobs) else 1


class Floor:
    """Jobs are kept by their attempts' keys; charges go to the job's id, which all its tasks share."""

    def __init__(self, parts: Parts, roll: Roll) -> None:
        self._auction = Auctioneer(len(parts.cpus))
        self._driver, self._cashier, self._state = parts.driver, parts.cashier, parts.state
        self._host = parts.host
        self._holdings, self._process_cap = parts.holdings, parts.process_cap
        self._progress, self._cluster_now = parts.progress, parts.session.now
        self.prices = PriceHistory(parts.state.load(PriceHour))
        self._roll = roll
        self._jobs: dict[int, HostJob] = {}
        self._occupied = asyncio.Event()
        self._reported: dict[int, tuple[float, float, str | None]] = {}

    @property
    def price_micros(self) -> float:
        return self._auction.price_micros

    def enter(self, job: HostJob) -> None:
        key = job.key
        job.watched = (job.state.metered_at, job.state.cpu_ns)
        self._jobs[key], self._auction.bidders[key] = job, job.bidder
        self._occupied.set()

    def resume(self, job: HostJob) -> None:
        """Take back a job that ran on without an agent. That time counts towards its limit, but is free."""
        now, state = time.monotonic(), job.state
        job.bidder.demand, job.measured = state.status.wanted_cores, True
        self._read_meter(job, now)
        self._driver.demand(state.slot, 0, TICK_S)
        self.enter(job)

    def leave(self, job: HostJob) -> None:
        """Charge the job for the last time."""
        key = job.key
        if key in self._jobs:
            self._meter(time.monotonic(), sample=False)
            job.blame(self._holdings.meter_memory(job.state))
            job.refusal = job.refusal or self._process_cap.refusal(job.state.slot)
            del self._jobs[key], self._auction.bidders[key]
            self._reported.pop(key, None)
            self.clear()

    def restart_clock(self, job: HostJob) -> None:
        """Charge for the tasks of a batch that are done, whose time does not count against the next one's."""
        if job.key in self._jobs:
            self._meter(time.monotonic(), sample=False)
            self.clear()
        job.state.status.work_s = job.state.progress_s = 0

    def set_rent(self, job: HostJob, rent_micros: float) -> None:
        job.tally.advance(time.monotonic(), job.bid_micros, rent_micros)

    def holds(self, job: HostJob) -> bool:
        return job.key in self._jobs

    def clear(self) -> None:
        now = time.monotonic()
        rates = self._fund_bids(now)
        self._auction.clear(now)
        self._roll.price_micros = price_micros = self.price_micros
        self._driver.apply({job.state.slot: job.bidder for job in self._jobs.values()})
        for job in self._jobs.values():
            status, bidder = job.state.status, job.bidder
            status.funded_micros, status.wanted_cores = bidder.bid, bidder.wanted
            status.paid_cores = bidder.paid_cores
            status.paying_micros = min(price_micros * bidder.paid_cores, bidder.bid)
            if job.is_holder:
                job.tally.advance(now, job.bid_micros)
                self._holdings.gpus.set_bid(job.state.slot, bidder.bid, bidder.stopping)
                status.rent_micros = rent = job.tally.rent_micros
                for_use = status.paying_micros + job.card_paying_micros
                status.paying_micros = min(rent + for_use, max(rent, bidder.bid))
        self._cashier.provide(rates)

    def _fund_bids(self, now: float) -> dict[str, int]:
        """Cut each bid to what budget and purse can pay for the next tick. Returns each account's total."""
        rates, silent_s = defaultdict[str, int](int), now - self._host.heard_at
        for job in self._jobs.values():
            terms, bidder = job.state.terms, job.bidder
            bidder.bid = 0 if job.has_lapsed(silent_s) else job.bid_micros
            if terms.budget_micros is not None:
                bidder.bid = min(bidder.bid, _budget_left(job) * HOUR_S / TICK_S)
            rates[terms.owner] += math.ceil(max(bidder.bid, job.tally.rent_micros))
        covered = {
            owner: min(1, self._cashier.left_micros(owner) * HOUR_S / TICK_S / rate) if rate else 1
            for owner, rate in rates.items()
        }
        for job in self._jobs.values():
            state, status = job.state, job.state.status
            part = 1 if now < job.trusted_until else covered[state.terms.owner]
            job.bidder.bid *= part
            job.bidder.stopping = state.stop is not None
            if state.stop:
                status.reason = "stopping"
            elif job.stalled:
                status.reason = "disk_full"
            elif status.spent_micros == state.terms.budget_micros:
                status.reason = "budget_spent"
            elif job.has_lapsed(silent_s):
                status.reason = "broker_unreachable"
            elif part < 1 and state.terms.rate_micros:
                is_broke = self._cashier.is_broke(state.terms.owner)
                status.reason = "out_of_credits" if is_broke else "bank_unreachable"
            else:
                status.reason = None
            status.detail = job.explain(status.reason and NOTES[status.reason])
        return rates

    async def run(self) -> None:
        stored_at = reported_at = 0.0
        while True:
            if not self._jobs:
                self._occupied.clear()
                await self._occupied.wait()
            slept_at = time.monotonic()
            await asyncio.sleep(TICK_S)
            now = time.monotonic()
            self._holdings.memory.check({job.state.slot for job in self._jobs.values() if job.is_asleep})
            self._meter(now, sample=True)
            self.clear()
            self._record_price(now - slept_at)
            every_s = report_every_s(len(self._host.peers), (job.state.terms for job in self._jobs.values()))
            if now - reported_at >= every_s or any(map(self._has_moved, self._jobs.values())):
                stored_at = reported_at = now
                self._publish()
            elif now - stored_at >= _STORE_EVERY_S:
                stored_at = now
                self._state.commit()

    def _record_price(self, held_s: float) -> None:
        if self.price_micros:
            now = self._cluster_now()
            self._state.touch(self.prices.add(now, self.price_micros, held_s))
            for hour in self.prices.prune(now):
                self._state.delete(hour)

    def report_at_next_tick(self) -> None:
        self._reported.clear()

    def _has_moved(self, job: HostJob) -> bool:
        status = job.state.status
        wanted, paid, reason = self._reported.get(job.key, (-1, -1, None))
        moved = max(abs(status.wanted_cores - wanted), abs(status.paid_cores - paid))
        return moved > _NOTICEABLE_CORES or status.reason != reason

    def _publish(self) -> None:
        for key, job in self._jobs.items():
            status = job.state.status
            self._reported[key] = (status.wanted_cores, status.paid_cores, status.reason)
        self._state.commit()
        self._roll.report(self._jobs.values())

    def _meter(self, now: float, *, sample: bool) -> None:
        assumed = {key: job.bidder.demand for key, job in self._jobs.items()}
        used = {key: self._read_meter(job, now, sample=sample) for key, job in self._jobs.items()}
        for key, owed in self._auction.settle(now, used).items():
            job = self._jobs[key]
            terms = job.state.terms
            self._charge(job, *(self._meter_holds(job, now, owed) if job.is_holder else (0, owed)))
            if not job.measured:  # The guess was for the bill; until it is known, a job counts as busy.
                job.bidder.demand = assumed[key]
            if sample:
                job.blame(self._holdings.meter_memory(job.state))
                self._progress.update(job.state.slot, job.state.status, from_scratch=terms.attempt == 1)
            if terms.limit_s is not None and job.state.progress_s >= terms.limit_s:
                limit = format_duration(terms.limit_s)
                job.stop(Outcome("failed", "timeout", f"It reached its limit of {limit} at full speed."))

    def _meter_holds(self, job: HostJob, now: float, for_cores_micros: int) -> tuple[int, int]:
        """The rent, and the charge for cores and cards."""
        use, outcome = self._holdings.meter_cards(job.state)
        job.blame(outcome)
        job.card_paying_micros = use.paying_micros
        # A job that waits for its turn on a card looks asleep, but that is not time at full speed.
        job.state.status.work_s = job.state.progress_s = max(0, job.state.progress_s - use.paused_s)
        job.tally.advance(now, job.bid_micros)
        return job.tally.collect(for_cores_micros + use.owed_micros)

    def _charge(self, job: HostJob, rent_micros: int, for_use_micros: int) -> None:
        """A protected holder's rent is owed even if it cannot be paid. All else ends with the purse."""
        terms, status = job.state.terms, job.state.status
        if not terms.preemptible:
            owed, rent_micros = int(min(rent_micros, _budget_left(job))), 0
            self._cashier.owe(terms.owner, terms.id, owed)
            status.spent_micros += owed
        due = int(min(rent_micros + for_use_micros, _budget_left(job)))
        status.spent_micros += self._cashier.charge(terms.owner, terms.id, due)

    def _read_meter(self, job: HostJob, now: float, *, sample: bool = False) -> float:
        """Bring a job's use, demand and progress up to now. Returns the core-seconds that are new."""
        state, status = job.state, job.state.status
        ended = job.fate.exit if job.fate else None
        # Without a cgroup, a process takes its last moments with it; the keeper has them from wait().
        cpu_ns = max(state.cpu_ns, self._driver.cpu_ns(state.slot), ended.cpu_ns if ended else 0)
        watched_s, watched_ns = now - job.watched[0], cpu_ns - job.watched[1]
        asleep = job.is_asleep and not watched_ns
        if sample and not ended and watched_s >= (_SLEEPER_WATCH_S if asleep else _SHORTEST_WATCH_S):
            job.bidder.demand = self._driver.demand(state.slot, watched_ns, watched_s)
            job.watched, job.measured = (now, cpu_ns), True
            self._count_processes(job)
        elif not job.measured or (ended and not job.bidder.demand):
            job.bidder.demand = demand.guess(watched_ns, watched_s)
        used_core_s, elapsed_s = (cpu_ns - state.cpu_ns) / 1e9, now - state.metered_at
        if elapsed_s > 0:
            if used_core_s or not job.stalled:  # Waiting for the host's disk is not time at full speed.
                state.progress_s += elapsed_s * job.bidder.speed(used_core_s / elapsed_s)
            newness = 1 - math.exp(-elapsed_s / _SMOOTHING_S) if state.cpu_ns else 1
            status.measured_cores += (used_core_s / elapsed_s - status.measured_cores) * newness
        state.cpu_ns, state.metered_at, status.cpu_s = cpu_ns, now, cpu_ns / 1e9
        status.work_s = state.progress_s
        self._state.touch(state)
        return used_core_s

    def _count_processes(self, job: HostJob) -> None:
        slot = job.state.slot
        job.refusal = job.refusal or self._process_cap.refusal(slot)
        if outcome := self._process_cap.excess(slot):
            job.blame(outcome)
            self._driver.pause(slot, True)  # Or those that are killed last would replace the first.
            self._driver.signal(slot, SIGKILL)


def _budget_left(job: HostJob) -> float:
    budget_micros = job.state.terms.budget_micros
    return math.inf if budget_micros is None else budget_micros - job.state.status.spent_micros
