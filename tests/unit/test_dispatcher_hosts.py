"""The broker among several hosts that decline, disconnect and restart. No job may run twice."""

import pytest

from lab import Lab
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.hosts import HostChange
from tycoon_core.messages.specs import BidRequest, JobSpec
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import attempt_key, make_bid
from tycoon_core.money import MICROS


@pytest.fixture
def lab():
    """Two one-core hosts, `a` and `b`, that report only what a test has them report."""
    lab = Lab()
    lab.a, lab.b = lab.connect("a"), lab.connect("b")
    return lab


def report(job, state="running", bid=None, serial=0):
    terms = job.record.terms
    status = Status(state=state, funded_micros=terms.rate_micros, wanted_cores=1, started_at=1)
    return link.Report(attempt_key(job.id, serial), bid or terms.bid, status)


def outcome(job):
    return job.state, job.record.status.reason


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
    lab.roster.on_disconnect("a", lab.a)
    lab.broker.on_standings()
    assert (lab.connect("a").assigned, lab.b.assigned) == ([1], [])


def test_job_that_the_host_knows_is_not_sent_again(lab):
    job = lab.submit()
    assert (lab.connect("a", report(job)).assigned, outcome(job)) == ([], ("running", None))


@pytest.mark.parametrize(("state", "epoch"), [("pending", "new"), ("running", "new"), ("running", "first")])
def test_job_that_may_have_run_on_a_forgetful_host_is_lost_rather_than_repeated(lab, state, epoch):
    job = lab.submit()
    lab.roster.on_reports("a", link.Reports(0, [report(job, state)]))
    assert (lab.connect("a", epoch=epoch).assigned, lab.b.assigned) == ([], [])
    assert outcome(job) == ("failed", "host_lost")


def test_job_waits_while_every_host_is_down(lab):
    lab.roster.on_disconnect("a", lab.a)
    lab.roster.on_disconnect("b", lab.b)
    lab.broker.on_cancel(lab.submit())
    lab.submit()
    assert lab.connect("b").assigned == [2]


def test_end_of_a_replaced_connection_leaves_the_host_up(lab):
    newer = lab.connect("a")
    lab.roster.on_disconnect("a", lab.a)
    lab.submit()
    assert (lab.a.closed, newer.assigned) == (True, [1])


@pytest.mark.parametrize(("at_host", "winner"), [(150, 7), (250, 3)])
def test_later_bid_wins_whether_made_at_the_broker_or_the_host(lab, at_host, winner):
    job = lab.submit(bid=1)
    lab.roster.on_disconnect("a", lab.a)
    lab.now = 200
    lab.broker.on_bid(job, BidRequest(bid=7))
    channel = lab.connect("a", report(job, bid=make_bid(BidRequest(bid=3), at_host)))
    assert job.record.terms.rate_micros == channel.of(link.Amend)[-1].bid.rate_micros == winner * MICROS


def test_cancel_reaches_a_host_that_was_away(lab):
    job = lab.submit()
    lab.roster.on_disconnect("a", lab.a)
    lab.broker.on_cancel(job)
    assert lab.connect("a", report(job)).of(link.Stop) == [link.Stop(job.id)]


def test_host_cannot_finish_another_hosts_job(lab):
    job = lab.submit()
    lab.roster.on_reports("b", link.Reports(0, [report(job, "succeeded")]))
    assert outcome(job) == ("pending", None)


def test_end_of_a_job_is_saved_before_it_is_forgotten_and_makes_room(lab):
    first, _, _ = (lab.submit(bid=bid) for bid in (1000, 1000, 1))
    lab.roster.on_reports("a", link.Reports(0, [report(first, "succeeded")]))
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


def test_silent_host_is_forgotten_after_the_timeout_and_comes_back_with_its_rules(lab):
    lab.roster.on_change("a", HostChange(draining=True))
    lab.roster.on_disconnect("a", lab.a)
    lab.tick(599)
    assert "a" in lab.life.books.hosts
    lab.tick(2)
    assert "a" not in lab.life.books.hosts
    lab.connect("a")
    assert not lab.life.books.hosts["a"].open


def test_job_with_retries_leaves_a_silent_host_and_its_old_attempt_is_stopped_and_ignored(lab):
    job = lab.submit(retries=1)
    lab.roster.on_reports("a", link.Reports(0, [report(job)]))
    lab.roster.on_disconnect("a", lab.a)
    lab.tick(601)
    assert [assign.terms.attempt for assign in lab.b.of(link.Assign)] == [2]
    back = lab.connect("a", report(job))
    assert back.of(link.Stop) == [link.Stop(job.id)]
    lab.roster.on_reports("a", link.Reports(0, [report(job, "succeeded")]))
    assert not job.finished


def test_job_without_retries_outlasts_days_of_silence_but_not_a_week(lab):
    job = lab.submit()
    lab.roster.on_reports("a", link.Reports(0, [report(job)]))
    lab.roster.on_disconnect("a", lab.a)
    lab.tick(6 * 86400)
    channel = lab.connect("a", report(job))
    assert (outcome(job), channel.of(link.Stop)) == (("running", None), [])
    lab.roster.on_disconnect("a", channel)
    lab.tick(7 * 86400)
    assert (outcome(job), lab.b.assigned) == (("failed", "host_lost"), [])


def test_cancel_does_not_wait_for_a_host_that_is_long_gone(lab):
    job = lab.submit()
    lab.roster.on_disconnect("a", lab.a)
    lab.tick(601)
    lab.broker.on_cancel(job)
    assert outcome(job) == ("cancelled", "cancelled")


def test_revoked_host_loses_its_link_its_jobs_and_its_entry(lab):
    job = lab.submit()
    lab.roster.on_revoked("a")
    assert (lab.a.closed, outcome(job), list(lab.life.books.hosts)) == (True, ("failed", "host_lost"), ["b"])


def test_array_that_every_host_declines_fails_with_the_cause(lab):
    job = lab.submit(array="1-100")
    for host, channel in {"a": lab.a, "b": lab.b}.items():
        for assign in channel.of(link.Assign):
            lab.roster.on_declined(host, link.Declined(assign.terms.key, "No such Unix user."))
    assert (outcome(job), job.record.status.detail) == (("failed", "launch_failed"), "No such Unix user.")
