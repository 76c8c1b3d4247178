"""An array as one bidder with one budget, and how its tasks, retries and dependents are counted."""

import random
import tracemalloc
from collections import Counter

import pytest

from lab import Lab
from tycoon_broker.each_line import Lines
from tycoon_core.errors import Conflict, TooLarge
from tycoon_core.messages import link
from tycoon_core.messages.hosts import HostChange
from tycoon_core.messages.specs import BidRequest, JobSpec
from tycoon_core.messages.terms import make_bid
from tycoon_core.money import MICROS


@pytest.fixture
def lab():
    return Lab()


def bids_at_hosts(lab, job):
    terms = [terms for host in lab.hosts.values() for terms in host.terms.values() if terms.id == job.id]
    return sum(each.rate_micros * each.portion for each in terms)


def churn(lab, *jobs):
    """Replace the jobs' tasks a few times over, so that their numbers can follow the market."""
    for _ in range(40):
        for job in jobs:
            lab.run()
            lab.end(job)
    lab.run()


def test_lone_array_fills_the_hosts_and_no_more(lab):
    hosts = [lab.connect("a", cores=2), lab.connect("b", cores=4)]
    lab.submit(array="1-1000")
    lab.run()
    assert [(len(host.terms), host.run().price_micros) for host in hosts] == [(2, 0), (4, 0)]


def test_two_arrays_divide_a_host_by_their_bids_and_both_pay(lab):
    host = lab.connect("a", cores=16)
    first, second = lab.submit(array="1-1000", bid=10), lab.submit("bob", array="1-1000", bid=30)
    churn(lab, first, second)
    assert [lab.view(job).paid_cores for job in (first, second)] == pytest.approx([4, 12], abs=0.01)
    assert [len(job.attempts) for job in (first, second)] == [5, 13]
    assert host.run().price_micros == pytest.approx(40 * MICROS / 16)


def test_array_wins_what_one_job_with_the_same_bid_would(lab):
    lab.connect("a", cores=8)
    rival, array = lab.submit(cpus=8, bid=30), lab.submit(array="1-1000", bid=10)
    churn(lab, array)
    assert [lab.view(job).paid_cores for job in (rival, array)] == pytest.approx([6, 2])
    lab.broker.on_bid(array, BidRequest(bid=90))
    lab.store.sync()
    lab.run()
    assert (lab.view(array).paid_cores, len(array.attempts)) == (pytest.approx(6), 7)


def test_array_moves_its_bid_to_where_it_buys_most(lab):
    for name, bid in {"cheap": 10, "dear": 80}.items():
        lab.connect(name, cores=1)
        lab.submit(bid=bid, require=f"host={name}")
    array = lab.submit(array="1-100", bid=20)
    lab.run()
    even = lab.view(array).paid_cores
    lab.broker.on_standings()
    lab.store.sync()
    lab.run()
    assert array.hosts["cheap"].portion > array.hosts["dear"].portion
    assert lab.view(array).paid_cores > even
    assert bids_at_hosts(lab, array) == pytest.approx(20 * MICROS)


def test_tasks_that_sleep_make_room_for_more_but_not_without_end(lab):
    host = lab.connect("a", cores=2)
    lab.submit(array="1-1000")
    for _ in range(20):
        reports = host.run()
        for report in reports.reports:
            report.status.wanted_cores = 0
        lab.hear(host, reports)
    assert len(host.terms) == 8


@pytest.mark.parametrize("seed", range(15))
def test_tasks_never_outbid_or_outspend_their_array_and_each_ends_once(lab, seed):
    rng = random.Random(seed)
    for index in range(rng.randint(1, 6)):
        host = lab.connect(f"h{index}", cores=rng.choice([1, 4, 16]))
        lab.submit("bob", cpus=host.cores, bid=rng.uniform(1, 50), require=f"host=h{index}")
    budget, retries, throttle = rng.choice([0.01, 1, 5]), rng.randrange(3), rng.choice([None, 3])
    job = lab.submit(array="1-120", bid=200, budget=budget, retries=retries, throttle=throttle)
    spent, ends = 0, Counter()
    while not job.finished:
        lab.run(rng.uniform(0, 20))
        if rng.random() < 0.2:
            lab.broker.on_standings()
            lab.store.sync()
        assert bids_at_hosts(lab, job) <= 200 * MICROS * (1 + 1e-6)
        assert len(job.attempts) <= (throttle or 120)
        if not job.attempts:  # With its budget spent it needs leftovers.
            lab.end(next(iter(lab.life.placed.values())))
            continue
        attempt = rng.choice(list(job.attempts.values()))
        host, state = lab.hosts[attempt.host], rng.choice(["succeeded", "succeeded", "failed"])
        spent += host.spent[attempt.key]
        ends[host.terms[attempt.key].task, state] += 1
        lab.hear(host, host.end(attempt.key, state))
    assert 0 < spent == job.record.status.spent_micros <= budget * MICROS
    for task in range(1, 121):
        assert ends[task, "succeeded"] == (ends[task, "failed"] <= retries)
        assert ends[task, "failed"] <= retries + 1
    assert job.record.counts.succeeded == sum(ends[task, "succeeded"] for task in range(1, 121))


def test_array_stops_after_its_failures_lets_the_running_finish_and_reruns_the_rest(lab):
    host = lab.connect("a", cores=2)
    job = lab.submit(array="1-6", max_failures=2)
    payload = job.payload
    for state in ("failed", "succeeded", "failed"):
        lab.end(job, state)
    assert (job.state, len(job.attempts)) == ("running", 1)
    lab.end(job)
    assert (job.state, job.record.status.reason) == ("failed", "too_many_failures")
    assert "2 not run, since 2 of 6 tasks failed: 1,3." in job.record.status.detail
    host.sent.clear()
    lab.broker.on_rerun(job, (payload, None))
    lab.store.sync()
    while not job.finished:
        lab.end(job)
    again = [(assign.terms.task, assign.terms.attempt) for assign in host.of(link.Assign)]
    assert (job.state, again) == ("succeeded", [(1, 2), (3, 2), (5, 1), (6, 1)])
    with pytest.raises(Conflict, match="No task"):
        lab.broker.on_rerun(job, None)


def test_million_task_array_costs_no_memory_until_its_tasks_are_reached(lab):
    lab.connect("a", cores=4)
    tracemalloc.start()
    job = lab.submit(array="1-1000000")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (lab.view(job).tasks.pending, len(job.tasks.rows)) == (999_996, 16)
    assert peak < 1 << 20


@pytest.mark.parametrize("end", ["succeeded", "failed"])
@pytest.mark.parametrize("already_ended", [False, True])
def test_dependents_start_or_are_cancelled_by_how_their_job_ended(lab, end, already_ended):
    lab.connect("a", cores=8)
    first = lab.submit()
    if already_ended:
        lab.end(first, end)
    ok, either, failed = (lab.submit(after=[f"{word}:1"]) for word in ("ok", "any", "failed"))
    if not already_ended:
        assert lab.view(ok).reason == "dependency"
        lab.end(first, end)
    started, dropped = (ok, failed) if end == "succeeded" else (failed, ok)
    assert (started.record.host, either.record.host) == ("a", "a")
    assert (dropped.state, dropped.record.status.reason) == ("cancelled", "dependency_failed")


def test_failure_runs_down_a_chain_longer_than_the_stack(lab):
    lab.connect("a")
    chain = [lab.submit()]
    for _ in range(3000):
        chain.append(lab.submit(after=[chain[-1].id]))
    lab.end(chain[0], "failed")
    assert (chain[-1].record.status.reason, lab.records.live) == ("dependency_failed", {})


def test_command_that_its_lines_would_blow_up_is_refused(lab):
    lab.connect("a")
    spec = JobSpec(command=["echo", "{}" * 1000], lines="x")
    with pytest.raises(TooLarge, match="longest line"):
        lab.broker.on_submit("ada", spec, Lines(b"short\n" + b"x" * 100_000))


def test_array_ends_if_its_only_host_declines_a_task_while_another_runs(lab):
    lab.connect("a", cores=2)
    job = lab.submit(array="1-5")
    lab.decline("a")
    lab.end(job)
    assert (job.state, job.record.status.reason) == ("failed", "launch_failed")


def test_array_run_again_still_waits_for_what_it_needed(lab):
    lab.connect("a", cores=4)
    first = lab.submit(array="1")
    second = lab.submit(array="1-2", after=[first.id])
    kept = (first.payload, None)
    lab.end(first, "failed")
    with pytest.raises(Conflict, match="waits for job 1"):
        lab.broker.on_rerun(second, kept, [first])
    lab.broker.on_rerun(first, kept)
    lab.broker.on_rerun(second, kept, [first])
    lab.store.sync()
    assert lab.view(second).reason == "dependency"
    lab.end(first)
    assert len(second.attempts) == 2


def test_bid_at_a_silent_host_is_kept_for_it_at_first_and_then_goes_to_the_other_tasks(lab):
    away = lab.connect("away")
    job = lab.submit(array="1-100", bid=100)
    lab.roster.on_disconnect("away", away)
    lab.roster.on_change("away", HostChange(draining=True))
    lab.submit("bob", bid=1)
    lab.connect("here")
    assert list(job.hosts) == ["away"]
    lab.tick(601)
    assert job.hosts["here"].portion == 1


def test_goal_that_only_the_host_remembers_is_steered_again(lab):
    host = lab.connect("a")
    job, _ = lab.submit(bid=1), lab.submit(bid=10)
    host.terms[job.id].bid = make_bid(BidRequest(share=0.5), lab.now + 1)
    lab.run()
    assert host.terms[job.id].rate_micros == pytest.approx(10 * MICROS)
