"""Hosts by the thousand, for benchmarks of a real broker and bank.

Each has its own key, and the real agent's link and cashier: it reconnects, asks for vouchers and signs claims
as an agent does. It clears its auction by the real rule, and reports as often as an agent whose jobs are
steady. But it stores nothing, has no routes, and only pretends to run jobs, each of which wants all its
cores: `true` and `false` end at once, `sleep N` after N seconds, and anything else when it is stopped.
"""

import asyncio
import contextlib
import gc
import logging
import math
import multiprocessing
import random
import resource
import signal
import socket
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import uvloop

from tycoon import AsyncClient
from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_cli import redemption
from tycoon_core import market, routes, tickets, tokens
from tycoon_core.messages import link
from tycoon_core.messages.accounts import MAX_PAGE
from tycoon_core.messages.cards import CardOffer, CardState
from tycoon_core.messages.invitations import Redemption
from tycoon_core.messages.status import Status
from tycoon_core.money import HOUR_S
from tycoon_core.service.tasks import Supervisor
from tycoon_core.signing import Key
from tycoon_hostagent.broker_link import BrokerLink
from tycoon_hostagent.cashier import Cashier
from tycoon_hostagent.floor import report_every_s
from tycoon_hostagent.state import HostState
from tycoon_sim.deadlines.workload import kinds_of

CLAIM_WAIT_S = 2
PORT = 20_000


class NoDisk:
    """In place of the agent's state file."""

    def load(self, kind):
        return []

    def save(self, *items):
        return True

    touch = delete = commit = save

    async def sync(self):
        return True


class SharedTransport(AsyncTransport):
    """One process cannot keep thousands of calls within their time limits, so they take turns."""

    def __init__(self):
        super().__init__()
        self.turns = asyncio.Semaphore(64)

    async def run(self, steps):
        async with self.turns:
            return await super().run(steps)


class LightCashier(Cashier):
    """An agent names the accounts that need funds at each of its ticks, which stand-ins do without."""

    owners = frozenset()

    def provide(self, rates_micros):
        super().provide(dict.fromkeys(self.owners, 0) | rates_micros)
        self.owners = set(rates_micros)

    def _is_idle(self, purse):
        return purse.account not in self.owners and super()._is_idle(purse)


class Attempt:
    def __init__(self, terms):
        self.terms, self.floor_cores, self.metered_at = terms, 0, time.monotonic()
        self.status = Status(state="running", started_at=time.time(), pid=1, wanted_cores=terms.cpus)

    @property
    def budget_left_micros(self):
        budget = self.terms.budget_micros
        return math.inf if budget is None else budget - self.status.spent_micros

    @property
    def bid_micros(self):
        return self.terms.rate_micros * self.terms.portion if self.budget_left_micros else 0


class StandIn:
    def __init__(self, session, key, bank_key, offer, transport, tasks):
        self.offer, self.tasks, self.hosts = offer, tasks, 1
        self.running, self.ended, self.price_micros, self.condition = {}, {}, 0.0, link.Condition()
        parts = SimpleNamespace(session=session, transport=transport, state=NoDisk(), host=HostState())
        self.link = BrokerLink(parts, self.hello, self.receive, self.on_link_lost, lambda: None)
        self.cashier = LightCashier(parts.state, session, transport, key, bank_key, self.link.send)

    def hello(self):
        return link.Hello(self.offer, reports([*self.running.values(), *self.ended.values()]), self.condition)

    def on_link_lost(self):
        for attempt in self.running.values():
            attempt.floor_cores = attempt.status.rent_micros = 0

    def receive(self, message):
        attempt = self.running.get(getattr(message, "key", None))
        match message:
            case link.Assign() if message.terms.key not in self.running.keys() | self.ended.keys():
                self.start(Attempt(message.terms))
            case link.Amend() if amended := [a for a in self.running.values() if a.terms.id == message.id]:
                for terms in (each.terms for each in amended):
                    terms.adopt(message.bid)
                    terms.pace_micros, terms.steered_micros = message.pace_micros, message.steered_micros
                    terms.portion = message.portion
                self.enforce(amended)
            case link.Allow() if attempt:
                attempt.terms.budget_micros = max(attempt.terms.budget_micros or 0, message.budget_micros)
                self.enforce([attempt])
            case link.Rent() if attempt:
                attempt.status.rent_micros = message.rate_micros
                self.enforce([attempt])
            case link.Guarantee() if attempt:
                attempt.floor_cores = message.cores
                self.enforce([attempt])
            case link.Stop() if attempt:
                self.end(attempt, "cancelled")
            case link.Probe():
                self.link.send(link.Ready(message.key, PORT))
            case link.Forget():
                self.ended.pop(message.key, None)
            case link.HostAddresses():
                self.link.learn_heads(message.heads)
                self.hosts = len(message.urls)
                # Agents start at all moments, and so do not claim in step.
                self.cashier.note_hosts(self.hosts * random.uniform(0.5, 1.5))
            case link.Funds():
                self.cashier.on_funds(message)

    def start(self, attempt):
        self.running[attempt.terms.key] = attempt
        match attempt.terms.command:
            case _ if attempt.terms.cancel:
                return self.end(attempt, "cancelled")
            case ["true" | "false" as program]:
                return self.end(attempt, "succeeded" if program == "true" else "failed")
            case ["sleep", seconds]:
                asyncio.get_running_loop().call_later(float(seconds), self.end, attempt, "succeeded")
        return self.enforce([attempt])

    def end(self, attempt, state):
        if self.running.pop(attempt.terms.key, None):
            self.meter(attempt)
            self.ended[attempt.terms.key] = attempt
            self.clear()
            self.tasks.start(self.conclude(attempt, state))

    async def conclude(self, attempt, state):
        if attempt.status.spent_micros:
            await self.cashier.settle_now(attempt.terms.owner, CLAIM_WAIT_S)
        reason = {"cancelled": "cancelled", "failed": "exit_code"}.get(state)
        attempt.status.finish(state, reason, None, time.time())
        attempt.status.exit_code, attempt.status.output_bytes = {"succeeded": 0, "failed": 1}.get(state), 0
        self.report([attempt])

    def enforce(self, changed):
        self.clear()
        self.report(changed)

    def report(self, attempts):
        self.link.send(link.Reports(self.price_micros, reports(attempts)))

    def clear(self):
        attempts = self.running.values()
        bids, caps = [each.bid_micros for each in attempts], [each.terms.cpus for each in attempts]
        floors = [each.floor_cores for each in attempts]
        self.price_micros, shares = market.clear_above(floors, self.offer.cores, bids, caps)
        for attempt, bid, cores in zip(attempts, bids, shares, strict=True):
            self.meter(attempt)
            status, rent = attempt.status, attempt.status.rent_micros
            status.funded_micros, status.paid_cores, status.measured_cores = bid, cores, cores
            status.paying_micros = min(rent + self.price_micros * cores, max(rent, bid))
        if self.offer.cards:
            self.share_cards()
        self.ask_for_funds()

    def share_cards(self):
        states = []
        for card in sorted({card for attempt in self.running.values() for card in attempt.terms.cards}):
            holders = [each.status for each in self.running.values() if card in each.terms.cards]
            price, shares = market.clear(1, [each.funded_micros for each in holders], [1] * len(holders))
            for status, share in zip(holders, shares, strict=True):
                status.paid_gpus = status.measured_gpus = share
            states.append(CardState(card, busy=1, price_micros=price))
        if states != self.condition.cards:
            self.condition = link.Condition(states)
            self.link.send(self.condition)

    def ask_for_funds(self):
        rates = Counter()
        for attempt in self.running.values():
            rates[attempt.terms.owner] += math.ceil(max(attempt.bid_micros, attempt.status.rent_micros))
        self.cashier.provide(rates)

    def meter(self, attempt):
        now, status, terms = time.monotonic(), attempt.status, attempt.terms
        seconds, attempt.metered_at = now - attempt.metered_at, now
        status.cpu_s += status.paid_cores * seconds
        status.work_s = status.cpu_s / terms.cpus
        due = int(min(status.paying_micros * seconds / HOUR_S, attempt.budget_left_micros))
        status.spent_micros += self.cashier.charge(terms.owner, terms.id, due)

    async def keep_reporting(self, every_s):
        await asyncio.sleep(random.uniform(0, 5))
        while True:
            jobs = (attempt.terms for attempt in self.running.values())
            await asyncio.sleep(every_s.value or report_every_s(self.hosts, jobs))
            if self.running:
                for attempt in self.running.values():
                    self.meter(attempt)
                self.ask_for_funds()
                self.report(self.running.values())


def reports(attempts):
    return [link.Report(each.terms.key, each.terms.bid, each.status) for each in attempts]


async def serve(ticket, offers, report_s):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # They must outlast the cancelling of their jobs.
    logging.disable(logging.WARNING)  # Each would say that its link is lost.
    mock.patch("tycoon_hostagent.cashier._ROUND_S", 4).start()  # Its look for idle vouchers to give back.
    gc.set_threshold(10_000, 5, 1000)
    tasks, transport, urls = Supervisor(), SharedTransport(), redemption.urls(ticket)
    guest = Session(ticket.cluster, "", Key.generate(), urls)
    guest.authorization = lambda audience: {"Authorization": f"Bearer {ticket.secret.hex()}"}

    async def join(name):
        key = Key.generate()
        request = Redemption(public_key=key.public, name=name)
        welcome = await transport.run(guest.call(tokens.BANK, routes.REDEEM, request))
        session = Session(ticket.cluster, tokens.host_principal(name), key, urls)
        host = StandIn(session, key, welcome.bank_key, offers[name], transport, tasks)
        for work in (host.link.run(), host.cashier.run(), host.keep_reporting(report_s)):
            tasks.start(work)

    tasks.start(in_parallel(join, offers))
    await tasks.watch(asyncio.Event().wait())


def offers_of(count, url, cores, mem_gib, with_cards):
    kinds = kinds_of(count + 2)  # It rounds the count.
    for at in range(count):
        cards = [CardOffer(f"node{at}-{n}", n, "H100", 80 << 30) for n in range(2 * (at < with_cards))]
        labels = {"kind": kinds[at], "rack": f"r{at // 16}"}
        yield f"node{at}", link.Offer("once", url, "none", cores, mem_gib << 30, labels, cards=cards)


@contextlib.contextmanager
def stand_ins(cluster, count, *, cores=32, mem_gib=256, with_cards=0, report_s=0):
    """Hosts `node0` and on, labelled with a `kind` and a `rack` of 16. The first `with_cards` have two each.

    Yields their process's `pid`, and `report_s`, whose `value` can be changed; at 0 it is an agent's.
    Their jobs end with them.
    """
    ticket = tickets.from_text(cluster.client().invite_host(uses=max(count, 1)).token)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with socket.socket() as deaf:  # Their address is a port that refuses.
        deaf.bind(("127.0.0.1", 0))
        url, every_s = f"http://127.0.0.1:{deaf.getsockname()[1]}", multiprocessing.RawValue("d", report_s)
        offers = dict(offers_of(count, url, cores, mem_gib, with_cards))
        process = multiprocessing.get_context("fork").Process(
            target=lambda: uvloop.run(serve(ticket, offers, every_s))
        )
        process.start()
        try:
            while not offers.keys() <= {host.name for host in cluster.client().hosts() if host.state == "up"}:
                assert process.is_alive(), "the stand-ins have failed"
                time.sleep(0.5)
            yield SimpleNamespace(pid=process.pid, report_s=every_s)
        finally:
            try:
                if process.is_alive():
                    asyncio.run(cancel_all(cluster))
            finally:
                process.kill()
                process.join()


async def cancel_all(cluster):
    """The newest first, which are those that wait, so that none of them starts meanwhile."""
    async with AsyncClient(home=cluster.home) as admin:
        while jobs := await admin.jobs(everyone=True, finished=0, limit=MAX_PAGE):
            await in_parallel(lambda job: admin.cancel(job.id, wait=False), reversed(jobs))


async def in_parallel(call, items, callers=32):
    items = iter(items)

    async def caller():
        for item in items:
            await call(item)

    await asyncio.gather(*(caller() for _ in range(callers)))
