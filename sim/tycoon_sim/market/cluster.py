"""A whole cluster in simulated time, which steps from one event to the next.

Each step ends with a round, in which hosts charge and report and the broker reads balances. A live cluster
has one every two seconds. Here the next comes at a submission or an end, when a balance has moved by 2%,
or after half an hour, since paces also follow work done and recent use. While all is free it can wait longer.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable

from tycoon_core.errors import InvalidInput
from tycoon_core.market import Urgency
from tycoon_core.messages import link
from tycoon_core.messages.specs import BidRequest, JobSpec
from tycoon_core.money import HOUR_S, to_credits
from tycoon_sim.market.accounts import Account, Bank
from tycoon_sim.market.broker import Broker, Specs, plan_now
from tycoon_sim.market.hosts import Run, SimulatedHost
from tycoon_sim.model import Job, Outcome, Workload

_EPOCH_S = 86400
"""To the broker, a time of 0 means never."""
_SHORTEST_STEP_S = 2
_PRICED_STEP_S = HOUR_S / 2
_FREE_STEP_S = 2 * HOUR_S
_BALANCE_DRIFT = 0.02
_DONE_S = 1e-6
_STALLED_S = 365 * 86400


class Cluster:
    """`step` scales the time between rounds, to see how much the results owe to it. With a `grain_s`,
    whatever happens is noticed only at the next multiple of that.
    """

    def __init__(self, workload: Workload, step: float = 1.0, grain_s: float = 0.0) -> None:
        self.now = 0.0
        self.rounds = 0
        self.bank, self.specs = Bank(), Specs(workload.hosts)
        self.accounts = {
            user: self.bank.open(workload.weights.get(user, 1), self.clock())
            for user in dict.fromkeys(job.user for job in workload.jobs)
        }
        self._step, self._grain_s = step, grain_s
        self._broker = Broker(lambda name: self.bank.accounts[name].standing, self.clock)
        self._runs: dict[int, Run] = {}
        self._active: dict[Account, None] = {}
        self._arrears: dict[str, int] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._worked_at = 0.0
        self.hosts = [
            SimulatedHost(f"host{at}", host, self.specs.models[host.gpu_model], self._runs, self.clock)
            for at, host in enumerate(workload.hosts)
        ]
        for host in self.hosts:
            self._broker.roster.on_hello(host.name, link.Hello(host.offer, []), host)

    def at(self, time_s: float, act: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time_s, next(self._order), act))

    def plan(self, window: float) -> float:
        """One cycle of the planner, if any request waits. Returns the seconds spent in the solver."""
        self._settle()
        return plan_now(self._broker.planner, window) if self._broker.life.requests else 0.0

    def submit(self, job: Job, on_done: Callable[[Run], None], spec: JobSpec | None = None) -> Run:
        """By default as an honest user would. The job starts no sooner than the caller returns."""
        account = self.accounts[job.user]
        if account not in self._active:
            self._active[account] = None
            self.bank.read(account, self.clock())
        account.jobs += 1
        run = Run(account, job, job.run_s, on_done)
        run.id = self._broker.dispatcher.on_submit(account.name, spec or self.specs.of(job))
        self._runs[run.id] = run
        return run

    def outcome(self, run: Run) -> Outcome:
        """Of the work that it has just done."""
        return Outcome(run.start_s, self.now, to_credits(run.status.spent_micros))

    def balance_micros(self, user: str) -> int:
        return self.bank.ledger.standing(self.accounts[user].name, self.clock()).balance_micros

    def rebid(self, run: Run, urgency: Urgency) -> None:
        self._broker.dispatcher.on_bid(self._broker.records.live[run.id], BidRequest(urgency=urgency))

    def employ(self, run: Run, job: Job) -> None:
        """Give work to a job that lingers."""
        assert run.host
        run.work, run.left_s, run.start_s = job, job.run_s, self.now
        run.host.stale = True

    def end(self, run: Run) -> None:
        self._broker.store.sync()
        if run.host:
            run.host.charge(run, self.bank)
            run.host.remove(run)
        else:
            self._broker.dispatcher.on_cancel(self._broker.records.live[run.id])
        del self._runs[run.id]
        run.account.jobs -= 1

    def run(self) -> None:
        """Until there is no job and no timer left."""
        while self._runs or self._timers:
            until, grain_s = self._next_event(), self._grain_s
            self._advance(math.ceil(until / grain_s) * grain_s if grain_s else until)
            self._end_work()
            self._read_balances()
            self._report()
            while self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()
            self._settle()
            self._repace()

    def clock(self) -> float:
        return _EPOCH_S + self.now

    def _running(self) -> list[Run]:
        return [run for host in self.hosts for run in host.runs.values()]

    def _next_event(self) -> float:
        soonest = self._timers[0][0] if self._timers else math.inf
        if not self._runs:
            return soonest
        running = self._running()
        priced = any(run.status.paying_micros for run in running)
        steady_s = min(
            (_PRICED_STEP_S if priced else _FREE_STEP_S) * self._step,
            *(account.steady_s(_BALANCE_DRIFT * self._step) for account in self._active),
        )
        ends = [run.left_s / run.speed for run in running if run.speed]
        if ends or self._timers or self._arrears:
            self._worked_at = self.now
        elif self.now - self._worked_at > _STALLED_S:
            raise InvalidInput(
                f"{len(self._runs):,} jobs can never start in the market.",
                "Give every user a weight above 0.",
            )
        return min(soonest, self.now + min([max(_SHORTEST_STEP_S, steady_s), *ends]))

    def _advance(self, until: float) -> None:
        seconds, self.now = max(0.0, until - self.now), max(until, self.now)
        self.rounds += 1
        for host in self.hosts:
            host.advance(seconds)
        self._broker.pass_time(seconds)

    def _end_work(self) -> None:
        for run in [run for run in self._running() if run.left_s <= _DONE_S and run.work]:
            assert run.host
            if run.lingers:
                run.work, run.host.stale = None, True
                run.host.charge(run, self.bank)
            else:
                self.end(run)
            run.on_done(run)

    def _read_balances(self) -> None:
        now = self.clock()
        for host in self.hosts:
            for run in host.runs.values():
                host.charge(run, self.bank)
        for account in list(self._active):
            self.bank.read(account, now)
            if not (account.jobs or account.arrears_micros):
                del self._active[account]
        arrears = {account.name: account.arrears_micros for account in self._active if account.arrears_micros}
        if arrears != self._arrears:
            self._arrears = arrears
            self._broker.roster.on_condition(self.hosts[0].name, link.Condition(arrears_micros=arrears))

    def _repace(self) -> None:
        """The broker takes what it now hears to hold until the next round, so it must see every start."""
        while True:
            running = len(self._broker.life.placed)
            self._report(everything=True)
            self._broker.dispatcher.on_standings()
            self._settle()
            if len(self._broker.life.placed) == running:
                break
        for run in self._running():
            if math.isnan(run.start_s):
                run.start_s = self.now

    def _report(self, *, everything: bool = False) -> None:
        for host in self.hosts:
            if everything:
                host.unreported.update(dict.fromkeys(host.runs.values()))
            if host.unreported:
                self._broker.roster.on_reports(host.name, host.reports())

    def _settle(self) -> None:
        """Rents are set just once, since a rent can change the waiting bid from which it comes."""
        self._exchange()
        if self._broker.life.watched:
            self._broker.dispatcher.on_tick()
            self._exchange()

    def _exchange(self) -> None:
        """Let hosts and broker answer each other until neither has more to say."""
        while True:
            self._broker.store.sync()
            self._fund()
            if not (stale := [host for host in self.hosts if host.stale]):
                return
            for host in stale:
                host.clear()
            self._report()

    def _fund(self) -> None:
        bids, rents = defaultdict[Account, float](float), defaultdict[Account, float](float)
        for run in (running := self._running()):
            bids[run.account] += run.bid_micros
            rents[run.account] += run.status.rent_micros
        for account, rate in bids.items():
            if (part := account.cover(rate, rents[account])) != account.funded:
                account.funded = part
                for run in running:
                    if run.account is account and run.host:
                        run.host.stale, run.host.unreported[run] = True, None
