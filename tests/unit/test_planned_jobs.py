"""What the broker does with plans: who waits, who starts, and that bids and limits still decide."""

import contextlib
import itertools
import random
import time

import pytest
from test_holds import check_hosts

from lab import GIB, Lab
from tycoon import AllOf, Hosts, OneOf
from tycoon.requests import make_node
from tycoon_broker.solver.solving import solve
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.hosts import HostChange
from tycoon_core.messages.specs import BidRequest
from tycoon_core.messages.teams import Amount, Rights, Team
from tycoon_core.money import HOUR_S

EITHER = OneOf(Hosts(1, "kind=fast", time="1h"), Hosts(1, "kind=slow", time="3h"))


@pytest.fixture
def lab():
    lab = Lab()
    for kind in ("fast", "slow"):
        lab.connect(kind, cores=8, mem_gib=64, gpus=[80], labels={"kind": kind})
    return lab


def ask(lab, request=EITHER, owner="ada", hours=None, **options):
    deadline = hours and lab.now + hours * HOUR_S
    return lab.submit(owner, request=make_node(request), deadline=deadline, **{"gpus": 1} | options)


def block(lab, hours, **options):
    return lab.submit("bob", gpus=1, require="kind=fast", time_s=hours * HOUR_S, **options)


def racks(lab, count, hosts):
    for at in range(count * hosts):
        lab.connect(f"n{at}", cores=8, mem_gib=64, gpus=[80], labels={"rack": f"r{at % count}", "n": str(at)})


def rack_of(lab, job):
    return [lab.life.books.hosts[attempt.host].labels["rack"] for attempt in job.attempts.values()]


def test_job_waits_for_the_fast_host_if_that_meets_its_deadline_and_starts_as_it_comes_free(lab):
    holder, job = block(lab, 1), ask(lab, hours=2.5)
    lab.plan()
    info = lab.view(job)
    assert (info.reason, info.plan.hosts, info.plan.meets_deadline) == ("planned", ["fast"], True)
    assert (info.plan.start_at, info.plan.finish_at) == (lab.now + HOUR_S, lab.now + 2 * HOUR_S)
    assert "start on fast in 1h and to finish in 2h" in lab.why(job).lines[0]
    lab.end(holder)
    assert job.record.host == "fast"


def test_job_starts_on_the_slow_host_if_waiting_would_be_late_and_is_never_stopped_for_time(lab):
    _, job = block(lab, 3), ask(lab, hours=3.5)
    lab.plan()
    [terms] = lab.hosts["slow"].terms.values()
    assert (terms.id, terms.time_s, terms.limit_s) == (job.id, 3 * HOUR_S, None)


def test_holder_that_overruns_causes_a_new_plan(lab):
    holder = ask(lab, Hosts(1, "kind=fast", time="1h"), "bob")
    lab.plan()
    job = ask(lab, hours=20)
    lab.plan()
    assert job.course.hosts == ("fast",)
    holder.attempts[0].status.work_s = 4 * HOUR_S
    lab.plan()
    assert (job.record.host, lab.hosts["fast"].stopping) == ("slow", set())


def test_deadline_that_cannot_be_met_is_said_and_the_job_runs_at_its_normal_pace(lab):
    holder, job = block(lab, 1), ask(lab, hours=0.25)
    lab.plan()
    lines = " ".join(lab.why(job).lines)
    assert "cannot be met: that is 1h45m late" in lines
    assert "No bid would meet it" in lines
    assert lab.view(job).bid == 80
    lab.end(holder)
    assert job.attempts


def test_job_with_slack_leaves_the_fast_host_to_one_without(lab):
    lax, tight = ask(lab, hours=20), ask(lab, owner="bob", hours=1.5)
    lab.plan()
    assert (tight.record.host, lax.record.host) == ("fast", None)


def test_without_deadlines_the_higher_bid_goes_first_however_short_the_other_says_it_is(lab):
    holder = block(lab, 1)
    short, long = (
        ask(lab, Hosts(1, "kind=fast", time=run), bid=bid) for run, bid in [("1m", 50), ("2h", 70)]
    )
    lab.plan()
    assert long.course.start_at < short.course.start_at
    lab.broker.on_bid(short, BidRequest(bid=90))
    lab.plan()
    lab.end(holder)
    assert (short.record.host, long.record.host) == ("fast", None)


@pytest.mark.parametrize(("plain_bid", "winner"), [(10, "planned"), (1000, "plain")])
def test_plan_reserves_nothing_against_a_higher_plain_bid(lab, plain_bid, winner):
    holder, job = block(lab, 1), ask(lab, Hosts(1, "kind=fast", time="1h"), bid=100)
    lab.plan()
    plain = block(lab, 1, bid=plain_bid)
    lab.end(holder)
    assert {"planned": job, "plain": plain}[winner].record.host == "fast"


def test_job_gives_up_a_host_that_a_higher_plain_bid_waits_for(lab):
    _, job = block(lab, 1), ask(lab, bid=100)
    lab.plan()
    block(lab, 10, bid=1000)
    lab.plan()
    assert job.record.host == "slow"


def test_holder_pays_rent_to_keep_a_planned_job_waiting(lab):
    holder, _ = block(lab, 1, bid=500), ask(lab, bid=100)
    lab.plan()
    lab.tick(1)
    assert lab.hosts["fast"].rents == {holder.id: 100 * 10**6}


@pytest.mark.parametrize(("bid", "host"), [(5, "slow"), (100, "fast")])
def test_preemptible_holder_is_planned_away_only_by_a_bid_that_would_move_it(lab, bid, host):
    _, job = block(lab, 50, bid=10, preemptible=True), ask(lab, bid=bid)
    for _ in range(8):
        lab.plan()
        lab.run()
        lab.tick(2)
        lab.answer()
    assert job.record.host == host


def test_plain_job_starts_without_any_plan(lab):
    waiting, plain = ask(lab), lab.submit(gpus=1)
    assert (lab.view(waiting).reason, bool(plain.attempts)) == ("planning", True)


def test_teams_limits_bind_requests_and_drop_the_alternatives_that_pass_them(lab):
    team = Team(name="t", max=Amount(gpus=1), job_time_s=2 * HOUR_S)
    lab.life.quotas.teams.replace([team], {"ada": Rights("t", ["t"])})
    first, second = ask(lab), ask(lab, Hosts(1, time="1h"))
    lab.plan()
    lab.plan()
    assert "runs for at most 2h" in lab.view(first).unusable[0]
    [running], [waiting] = (
        [job for job in (first, second) if bool(job.attempts) is on] for on in (True, False)
    )
    assert lab.view(waiting).reason == "team_limit"
    lab.end(running)
    assert waiting.attempts


def test_request_within_a_guarantee_goes_before_a_higher_bid(lab):
    lab.life.quotas.teams.replace([Team(name="t", min=Amount(gpus=1))], {"ada": Rights("t", ["t"])})
    only_fast = Hosts(1, "kind=fast", time="1h")
    rich, owed = ask(lab, only_fast, "bob", bid=1000), ask(lab, only_fast, bid=1)
    lab.plan()
    assert (owed.record.host, rich.record.host) == ("fast", None)


def test_gangs_in_one_rack_and_across_racks():
    racks(lab := Lab(), 3, 6)
    together, apart = ask(lab, Hosts(4, same="rack", time="1h")), ask(lab, Hosts(3, spread="rack", time="1h"))
    lab.plan()
    lab.answer()
    assert (len(rack_of(lab, together)), len(set(rack_of(lab, together)))) == (4, 1)
    assert sorted(rack_of(lab, apart)) == ["r0", "r1", "r2"]


def test_ranks_follow_the_parts_and_the_alternative_sets_their_number():
    racks(lab := Lab(), 2, 3)
    request = OneOf(
        Hosts(1, "n=0", time="9h"), AllOf(Hosts(1, "n=5"), Hosts(2, "rack=r0"), time="1h", mem="2G")
    )
    job = ask(lab, request)
    lab.plan()
    lab.answer()
    info = lab.view(job)
    assert (info.nodes, info.hosts[0], info.mem_bytes, info.alternative) == (3, "n5", 2 * GIB, 1)


def test_retry_is_planned_afresh_and_a_host_that_declines_is_left_out(lab):
    job = ask(lab, retries=1)
    lab.plan()
    lab.end(job, "failed")
    assert not job.attempts
    lab.plan()
    lab.decline("fast")
    lab.plan()
    assert job.record.host == "slow"
    lab.decline("slow")
    assert job.state == "failed"


def test_request_that_no_hosts_could_serve_is_refused_and_a_useless_alternative_is_named(lab):
    with pytest.raises(InvalidInput, match="no 2 are arranged as it asks"):
        ask(lab, Hosts(2, same="kind", time="1h"))
    with pytest.raises(InvalidInput, match="None of the job's alternatives"):
        ask(lab, OneOf(Hosts(1, "kind=fats"), Hosts(1, gpus=2), time="1h"))
    job = ask(lab, OneOf(Hosts(1, "kind=fats"), Hosts(1, "kind=slow"), time="1h"))
    assert "kind=fats" in lab.view(job).unusable[0]


@pytest.mark.parametrize("seed", range(6))
def test_every_job_runs_and_nothing_is_oversold_among_requests_and_plain_jobs(seed):
    rng, lab, jobs = random.Random(seed), Lab(), []
    for at in range(6):
        labels = {"rack": f"r{at % 2}", "kind": ["fast", "slow", "slow"][at % 3]}
        lab.connect(f"n{at}", cores=8, mem_gib=64, gpus=[40] * rng.choice([1, 2]), labels=labels)
    requests = [EITHER, Hosts(2, same="rack"), Hosts(2, spread="rack"), OneOf(Hosts(1, gpus=2), Hosts(3))]
    for step in range(400):
        options = {"gpus": rng.choice([0, 1]), "time_s": 600, "preemptible": rng.random() < 0.2}
        with contextlib.suppress(InvalidInput):
            if step < 20 and rng.random() < 0.3:
                jobs.append(lab.submit(bid=rng.uniform(1, 100), **options))
            elif step < 20:
                jobs.append(ask(lab, rng.choice(requests), hours=rng.choice([None, 2]), cpus=4, **options))
        if lab.life.requests and rng.random() < 0.7:
            lab.plan()
        lab.answer()
        lab.run()
        lab.tick(60)
        check_hosts(lab)
        for host in lab.hosts.values():
            for key in [key for key in host.terms if rng.random() < 0.2]:
                lab.hear(host, host.end(key))
        if step >= 20 and all(job.finished for job in jobs):
            break
    assert {job.state for job in jobs} == {"succeeded"}
    assert not lab.life.requests


def relabel(lab, host, **labels):
    lab.roster.on_change(host, HostChange(labels=labels))


@pytest.mark.parametrize(("before", "after"), [("r0", None), (None, "r0")])
@pytest.mark.parametrize("step", range(5))
def test_label_that_comes_or_goes_while_a_plan_is_made_does_no_harm(before, after, step):
    racks(lab := Lab(), 1, 3)
    relabel(lab, "n0", rack=before)
    job, snapshot = ask(lab, Hosts(2, same="rack", time="1h")), lab.planner.snapshot()
    for at, _ in enumerate(snapshot.steps([job])):
        if at == step:
            relabel(lab, "n0", rack=after)
    list(lab.planner.apply(snapshot, solve(snapshot.problem, time.monotonic)))
    lab.plan()
    assert rack_of(lab, job) == ["r0", "r0"]


def test_job_does_not_start_on_a_planned_host_that_has_stopped_suiting_it(lab):
    holder, job = block(lab, 1), ask(lab)
    lab.plan()
    relabel(lab, "fast", kind="broken")
    lab.end(holder)
    lab.plan()
    assert job.record.host == "slow"


def test_one_long_request_elsewhere_does_not_freeze_the_order_of_short_ones(lab):
    holder, _ = block(lab, 1), lab.submit("bob", gpus=1, require="kind=slow")
    ask(lab, Hosts(1, "kind=slow", time="60d"), bid=100)
    for bid in (10, 90):
        job = ask(lab, Hosts(1, "kind=fast", time="1m"), bid=bid)
        lab.plan()
    lab.end(holder)
    assert job.attempts


@pytest.mark.parametrize(("bid", "starts"), [(0, True), (1000, False)])
def test_running_request_keeps_its_cores_only_from_requests_that_do_not_outbid_it(lab, bid, starts):
    for rate, duration in [(bid, "30d"), (100, "5s")]:
        job = ask(lab, Hosts(1, "kind=fast", time=duration), gpus=0, cpus=8, bid=rate)
        lab.plan()
    assert bool(job.attempts) == starts


def test_absurd_progress_report_gives_a_long_wait_and_no_error(lab):
    holder, job = lab.submit(gpus=1, require="kind=fast"), ask(lab, Hosts(1, "kind=fast", time="1m"))
    holder.attempts[0].status.estimate_s = float("inf")
    lab.plan()
    assert job.course.start_at - lab.now == 10 * 365 * 86400


@pytest.mark.parametrize("order", list(itertools.permutations("xyz")))
def test_parts_that_compete_for_hosts_are_all_seated(order):
    lab = Lab()
    for pair in ("xy", "xz", "yz"):
        lab.connect(pair, labels=dict.fromkeys(pair, "1"))
    job = ask(lab, AllOf(*(Hosts(1, label) for label in order), time="1m"), gpus=0)
    lab.plan()
    assert all(label in job.attempts[rank].host for rank, label in enumerate(order))
