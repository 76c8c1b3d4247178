"""The broker among several hosts that decline, disconnect and restart. No job may run twice."""

import pytest

from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.records import Records
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.jobs import BidRequest, JobSpec
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import MICROS


class SlowStore:
    """Keeps nothing, and holds follow-ups back until `sync`, as a disk would."""

    def __init__(self):
        self.follow_ups = []
        self.then = self.follow_ups.append

    def write(self, *words):
        pass

    def sync(self):
        while self.follow_ups:
            self.follow_ups.pop(0)()


class Channel:
    def __init__(self):
        self.sent, self.closed = [], False
        self.send = self.sent.append

    def close(self):
        self.closed = True

    def of(self, kind):
        return [message for message in self.sent if isinstance(message, kind)]

    @property
    def assigned(self):
        return [message.terms.id for message in self.of(link.Assign)]


class Lab:
    """Two one-core hosts, `a` and `b`. The first job goes to `a`."""

    def __init__(self):
        self.now, self.store = 100.0, SlowStore()
        self.standing = Standing(2400 * MICROS, 2400 * MICROS, 100 * MICROS)
        self.records = Records(self.store)
        self.broker = Dispatcher(self.records, {}, lambda owner: self.standing, lambda: self.now)
        self.a, self.b = self.connect("a"), self.connect("b")

    def connect(self, host, *reports, epoch="first"):
        channel = Channel()
        self.broker.on_hello(
            host, link.Hello(link.Offer(epoch, "", "", 1, 1 << 30, {}), list(reports)), channel
        )
        self.store.sync()
        return channel

    def submit(self, **options):
        job = self.records.live[self.broker.on_submit("ada", JobSpec(command=["true"], **options))]
        self.store.sync()
        return job

    def decline(self, host):
        self.broker.on_declined(host, link.Declined(1, f"No such Unix user on {host}."))
        self.store.sync()


@pytest.fixture
def lab():
    return Lab()


def report(job, state="running", bid=None):
    terms = job.record.terms
    status = link.Status(state=state, funded_micros=terms.rate_micros, wanted_cores=1)
    return link.Report(terms.id, bid or terms.bid, status)


def outcome(job):
    return job.record.status.state, job.record.status.reason


def test_jobs_spread_over_hosts(lab):
    for _ in range(4):
        lab.submit()
    assert (lab.a.assigned, lab.b.assigned) == ([1, 3], [2, 4])


def test_job_is_sent_only_once_the_choice_is_on_disk(lab):
    lab.broker.on_submit("ada", JobSpec(command=["true"]))
    assert lab.a.assigned == []
    lab.store.sync()
    assert lab.a.assigned == [1]


def test_job_that_fits_no_host_is_refused_and_leaves_no_record(lab):
    with pytest.raises(InvalidInput, match="has 1 core"):
        lab.submit(cpus=2)
    assert (lab.records.live, lab.records.last_id) == ({}, 0)


def test_declined_job_moves_on_and_fails_when_every_host_has_declined(lab):
    job = lab.submit()
    lab.decline("a")
    lab.decline("a")
    assert (lab.a.assigned, lab.b.assigned, outcome(job)) == ([1], [1], ("pending", None))
    lab.decline("b")
    assert outcome(job) == ("failed", "launch_failed")
    assert "Unix user" in job.record.status.detail


def test_job_cancelled_and_then_declined_goes_nowhere_else(lab):
    lab.broker.on_cancel(job := lab.submit())
    lab.decline("a")
    assert (outcome(job), lab.b.assigned) == (("cancelled", "cancelled"), [])


def test_unconfirmed_job_is_sent_again_only_to_the_same_host_in_the_same_epoch(lab):
    lab.submit()
    lab.broker.on_disconnect("a", lab.a)
    lab.broker.on_standings()
    assert (lab.connect("a").assigned, lab.b.assigned) == ([1], [])


def test_job_that_the_host_knows_is_not_sent_again(lab):
    job = lab.submit()
    assert (lab.connect("a", report(job)).assigned, outcome(job)) == ([], ("running", None))


@pytest.mark.parametrize(("state", "epoch"), [("pending", "new"), ("running", "new"), ("running", "first")])
def test_job_that_may_have_run_on_a_forgetful_host_is_lost_rather_than_repeated(lab, state, epoch):
    job = lab.submit()
    lab.broker.on_reports("a", link.Reports(0, [report(job, state)]))
    assert (lab.connect("a", epoch=epoch).assigned, lab.b.assigned) == ([], [])
    assert outcome(job) == ("failed", "host_lost")


def test_job_waits_while_every_host_is_down(lab):
    lab.broker.on_disconnect("a", lab.a)
    lab.broker.on_disconnect("b", lab.b)
    lab.broker.on_cancel(lab.submit())
    lab.submit()
    assert lab.connect("b").assigned == [2]


def test_end_of_a_replaced_connection_leaves_the_host_up(lab):
    newer = lab.connect("a")
    lab.broker.on_disconnect("a", lab.a)
    lab.submit()
    assert (lab.a.closed, newer.assigned) == (True, [1])


@pytest.mark.parametrize(("at_host", "winner"), [(150, 7), (250, 3)])
def test_later_bid_wins_whether_made_at_the_broker_or_the_host(lab, at_host, winner):
    job = lab.submit(bid=1)
    lab.broker.on_disconnect("a", lab.a)
    lab.now = 200
    lab.broker.on_bid(job, BidRequest(bid=7))
    channel = lab.connect("a", report(job, bid=link.make_bid(BidRequest(bid=3), at_host)))
    assert job.record.terms.rate_micros == channel.of(link.Amend)[-1].bid.rate_micros == winner * MICROS


def test_cancel_reaches_a_host_that_was_away(lab):
    job = lab.submit()
    lab.broker.on_disconnect("a", lab.a)
    lab.broker.on_cancel(job)
    assert lab.connect("a", report(job)).of(link.Amend)[-1].cancel


def test_host_cannot_finish_another_hosts_job(lab):
    job = lab.submit()
    lab.broker.on_reports("b", link.Reports(0, [report(job, "succeeded")]))
    assert outcome(job) == ("pending", None)


def test_end_of_a_job_is_saved_before_it_is_forgotten_and_makes_room(lab):
    first, _, _ = (lab.submit(bid=bid) for bid in (1000, 1000, 1))
    lab.broker.on_reports("a", link.Reports(0, [report(first, "succeeded")]))
    assert (lab.a.of(link.Forget), lab.a.assigned) == ([], [1])
    lab.store.sync()
    assert (lab.a.of(link.Forget), lab.a.assigned) == ([link.Forget(1)], [1, 3])


def test_falling_balance_lowers_the_pace_at_the_host(lab):
    before = lab.submit().record.terms.pace_micros
    lab.broker.on_standings()
    assert lab.a.of(link.Amend) == []
    lab.standing.balance_micros //= 2
    lab.broker.on_standings()
    assert lab.a.of(link.Amend)[-1].pace_micros < before
