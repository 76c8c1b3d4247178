"""The broker's real decision code, with no socket, disk or clock: for seeded tests and for benchmarks."""

from unittest import mock

from tycoon_broker import views
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.explain import explain
from tycoon_broker.groups import Verdicts
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.matching import misfits
from tycoon_broker.planner import Planner
from tycoon_broker.prospects import least_bid, prospect
from tycoon_broker.ranking import Ranking
from tycoon_broker.records import Records
from tycoon_broker.rooms import Room, distance
from tycoon_broker.roster import Roster
from tycoon_core import market
from tycoon_core.dependencies import parse_dependencies
from tycoon_core.messages import link
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.cards import CardOffer
from tycoon_core.messages.settlement import Standing
from tycoon_core.messages.specs import JobSpec
from tycoon_core.messages.status import Status
from tycoon_core.money import HOUR_S, MICROS
from tycoon_sim.market.broker import NoStore, plan_now

GIB = 1 << 30


class Host:
    """The far end of a host's link. It keeps the terms of what it was sent, as an agent does."""

    def __init__(self, name, cores):
        self.name, self.cores, self.sent, self.closed = name, cores, [], False
        self.terms, self.spent, self.rents, self.probes, self.stopping = {}, {}, {}, [], set()
        self.now = lambda: 1
        self.started, self.floors = {}, {}

    def send(self, message):
        self.sent.append(message)
        match message:
            case link.Assign():
                self.terms[message.terms.key] = message.terms
                self.spent[message.terms.key], self.started[message.terms.key] = 0, self.now()
            case link.Rent():
                self.rents[message.key] = message.rate_micros
            case link.Guarantee():
                self.floors[message.key] = message.cores
            case link.Probe():
                self.probes.append(message.key)
            case link.Stop() if message.key in self.terms:
                self.stopping.add(message.key)
            case link.Allow() if message.key in self.terms:
                self.terms[message.key].budget_micros = message.budget_micros
            case link.Amend():
                for terms in (terms for terms in self.terms.values() if terms.id == message.id):
                    terms.bid, terms.pace_micros = message.bid, message.pace_micros
                    terms.steered_micros, terms.portion = message.steered_micros, message.portion

    def close(self):
        self.closed = True

    def of(self, kind):
        return [message for message in self.sent if isinstance(message, kind)]

    @property
    def assigned(self):
        return [message.terms.id for message in self.of(link.Assign)]

    def run(self, seconds=0):
        """Clear the auction among busy jobs, charge them for this long, and report."""
        bids = [
            terms.rate_micros * terms.portion * (self.spent[key] != terms.budget_micros)
            for key, terms in self.terms.items()
        ]
        floors, caps = [self.floors.get(key, 0) for key in self.terms], [t.cpus for t in self.terms.values()]
        price, shares = market.clear_above(floors, self.cores, bids, caps)
        reports = []
        for (key, terms), bid, cores in zip(self.terms.items(), bids, shares, strict=True):
            self.spent[key] += int(min(bid, price * cores) * seconds / HOUR_S)
            if terms.budget_micros is not None:
                self.spent[key] = min(self.spent[key], terms.budget_micros)
            status = Status(
                state="running", started_at=self.started[key], spent_micros=self.spent[key], funded_micros=bid
            )
            status.wanted_cores, status.paid_cores, status.measured_cores = terms.cpus, cores, cores
            status.paying_micros = min(bid, price * cores)
            reports.append(link.Report(key, terms.bid, status))
        return link.Reports(price, reports)

    def end(self, key, state="succeeded"):
        self.stopping.discard(key)
        code = 0 if state == "succeeded" else 1
        status = Status(
            state=state, started_at=self.started[key], exit_code=code, spent_micros=self.spent.pop(key)
        )
        return link.Reports(0, [link.Report(key, self.terms.pop(key).bid, status)])


class Lab:
    def __init__(self):
        self.now, self.store, self.hosts, self.jobs = 100.0, NoStore(), {}, {}
        self.standing = Standing(2400 * MICROS, 2400 * MICROS, 100 * MICROS)
        self.records = Records(self.store)
        self.life = Lifecycle(self.records, lambda owner: self.standing, lambda: self.now)
        self.roster = Roster(self.life, lambda: self.now)
        self.broker = Dispatcher(self.life, self.roster)
        self.planner = Planner(self.life)

    def connect(self, name, *reports, epoch="first", cores=1, mem_gib=1, labels=None, gpus=(), **offered):
        """`gpus` holds each card's GiB."""
        host = self.hosts[name] = Host(name, cores)
        host.now = lambda: self.now
        offered["cards"] = [CardOffer(f"{name}-{at}", at, "card", gib * GIB) for at, gib in enumerate(gpus)]
        offer = link.Offer(epoch, f"https://{name}:1", "", cores, mem_gib * GIB, labels or {}, **offered)
        self.roster.on_hello(name, link.Hello(offer, list(reports)), host)
        self.store.sync()
        return host

    def submit(self, owner="ada", **options):
        spec = JobSpec(command=["true"], **options)
        awaited = [self.jobs[job_id] for job_id in parse_dependencies(spec.after)]
        job_id = self.broker.on_submit(owner, spec, None, awaited)
        job = self.jobs[job_id] = self.records.live[job_id]
        self.store.sync()
        return job

    def decline(self, host):
        key = self.hosts[host].of(link.Assign)[-1].terms.key
        self.roster.on_declined(host, link.Declined(key, f"No such Unix user on {host}."))
        self.store.sync()

    def hear(self, host, reports):
        self.roster.on_reports(host.name, reports)
        self.store.sync()

    def run(self, seconds=0):
        for host in self.hosts.values():
            if self.life.links.get(host.name) is host:
                self.hear(host, host.run(seconds))

    def answer(self):
        """Have the hosts answer probes and finish stopping, until there is nothing left to answer."""
        while busy := [h for h in self.life.links.values() if h.probes or h.stopping]:
            for host in busy:
                if host.probes:
                    self.roster.on_ready(host.name, link.Ready(host.probes.pop(), 20000))
                    self.store.sync()
                else:
                    self.hear(host, host.end(min(host.stopping), "cancelled"))

    def end(self, job, state="succeeded"):
        """End the job's oldest attempt."""
        attempt = next(iter(job.attempts.values()))
        self.hear(host := self.hosts[attempt.host], host.end(attempt.key, state))

    def tick(self, seconds):
        self.now += seconds
        self.broker.on_tick()
        self.store.sync()

    def plan(self):
        """With time enough that a busy machine changes nothing."""
        plan_now(self.planner, limit_s=60)
        self.store.sync()

    def view(self, job):
        return views.job_view(self.life, job, Member("root", "admin", b""))

    def why(self, job):
        return explain(self.life, self.roster, job, self.view(job))


def scan_every_host(verdicts, bid_micros):
    """Stands in for `Verdicts.ranked`, and remembers nothing."""
    kind, books, shape, fits = verdicts.kind, verdicts.books, verdicts.kind.shape, []
    verdicts.without_room = Ranking()
    for book in books.hosts.values():
        if not book.open or any(misfits(book, shape)) or kind.crowds(books, book):
            continue
        if shape.holds and not Room(book).has_room(shape):
            if away := distance(book, shape):
                verdicts.without_room.put(book.name, (away, book.name))
        elif market.reaches(bid_micros, least_bid(book, shape, kind.array)):
            fits.append(prospect(book, bid_micros, shape, kind.prefer, kind.array))
    yield from (books.hosts[fit.host] for fit in sorted(fits))


def scanning():
    """While this is entered, the broker scans every host for every group after every change."""
    return mock.patch.multiple(Verdicts, ranked=scan_every_host, outbids=lambda verdicts, bid_micros: True)
