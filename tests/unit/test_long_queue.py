"""What the broker spares itself among many hosts and many bids, and that no job is the worse for it."""

import contextlib
import random

import pytest

from holding import server, settle
from lab import GIB, Lab, scanning
from tycoon_broker import placement
from tycoon_broker.funding import Funding
from tycoon_broker.upkeep import count_usage
from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.specs import BidRequest
from tycoon_core.messages.terms import job_of
from tycoon_core.money import HOUR_S, MICROS


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.setattr(placement, "_ALL_TRIED_GROUPS", 16)
    lab = Lab()
    lab.standing.balance_micros = lab.standing.income_micros = 10**6 * MICROS
    return lab


def test_job_with_a_bid_of_its_own_has_only_the_changed_hosts_examined(lab):
    for at in range(100):
        lab.connect(f"h{at}", cores=4)
    for bid in range(1, 51):
        lab.submit(bid=bid)
    assert lab.life.queue.counts.examined == 100 + 49


def test_pass_tries_few_of_many_bids_yet_they_start_by_bid_and_then_by_age(lab, monkeypatch):
    host, rng = server(lab, cards=1), random.Random(0)
    lab.submit(gpus=1, bid=1000)
    jobs = [lab.submit(f"user{rng.randrange(20)}", gpus=1, bid=rng.randint(10, 20)) for _ in range(120)]
    asked, next_ask = [], lab.life.bids.next_ask
    monkeypatch.setattr(lab.life.bids, "next_ask", lambda job: asked.append(job) or next_ask(job))
    lab.life.schedule()
    assert len(asked) <= 3
    assert {lab.view(job).reason for job in jobs} == {"held"}
    while lab.life.placed:
        lab.end(*lab.life.placed.values())
    assert host.assigned[1:] == [
        job.id for job in sorted(jobs, key=lambda job: -job.record.terms.rate_micros)
    ]


def test_in_a_queue_of_a_hundred_bids_brief_jobs_backfill_one_after_the_other_at_once():
    lab = Lab()
    lab.connect("a", cores=8)
    lab.submit(mem_bytes=700 << 20, time_s=200)
    lab.submit(mem_bytes=1000 << 20, bid=900)
    for bid in range(100):
        lab.submit(mem_bytes=200 << 20, bid=10 + bid / 10)
    brief = [lab.submit(mem_bytes=200 << 20, time_s=10, bid=bid / 10) for bid in range(1, 7)]
    for job in [brief[0], *brief[:0:-1]]:
        lab.end(job)
    assert {job.state for job in brief} == {"succeeded"}


def test_job_far_back_in_the_line_backfills_after_the_next_round(lab):
    server(lab)
    lab.submit(gpus=1, time_s=HOUR_S)
    others = [lab.submit(gpus=1, time_s=HOUR_S) for _ in range(3)]
    lab.submit(gpus=4, bid=1000)
    for bid in range(20, 60):
        lab.submit(gpus=1, bid=bid)
    quick = lab.submit(gpus=1, bid=10, time_s=60)
    lab.end(others[0])
    lab.broker.on_standings()
    assert [job.id for job in lab.life.placed.values() if job.id > others[-1].id] == [quick.id]


def test_jobs_far_back_in_the_line_have_holders_preempted_too(lab):
    host = server(lab, cards=60)
    for _ in range(60):
        lab.submit(gpus=1, bid=1, preemptible=True, cpus=0.5)
    settle(lab, 12)
    for bid in range(20, 60):
        lab.submit("bob", gpus=1, bid=bid)
    lab.tick(2)
    assert len(host.stopping) == 6


def _cores_bought(seed):
    """By each of many jobs on arrival, among more hosts than a shortlist has. None for one that must wait."""
    rng, lab, bought = random.Random(seed), Lab(), []
    for at in range(40):
        host = lab.connect(f"h{at}", cores=rng.choice([2, 4]))
        for _ in range(5):
            lab.submit(bid=rng.uniform(5, 50), require=f"host={host.name}")
    for _ in range(40):
        job = lab.submit(bid=10 ** rng.uniform(-1, 2), cpus=rng.choice([1, 2]))
        bought.append(job.attempts and lab.hosts[job.record.host].run().reports[-1].status.paid_cores)
        lab.broker.on_cancel(job)
        lab.answer()
    return bought


@pytest.mark.parametrize("seed", range(3))
def test_shortlist_starts_the_same_jobs_as_a_full_scan_with_nearly_the_same_cores(seed):
    shortlisted = _cores_bought(seed)
    with scanning():
        scanned = _cores_bought(seed)
    assert [cores or 0 for cores in shortlisted] == pytest.approx([cores or 0 for cores in scanned], rel=0.02)
    assert 0 < sum(map(bool, scanned)) < len(scanned)


def test_vouchers_of_an_account_with_many_jobs_add_up_to_about_a_quarter_of_its_balance(lab):
    hosts, funding = [lab.connect(f"h{at}").name for at in range(200)], Funding(lab.life)
    for _ in hosts:
        lab.submit(bid=10_000)
    held = sum(funding.voucher_micros("ada", lab.standing, host) for host in hosts)
    assert held == pytest.approx(lab.standing.balance_micros / 4)
    assert funding.voucher_micros("bob", lab.standing, hosts[0]) == 0


@pytest.mark.parametrize("seed", range(6))
def test_anything_may_happen_between_two_steps_of_a_round(lab, seed):
    rng, upkeep = random.Random(seed), lab.broker.upkeep
    hosts = [lab.connect(f"h{at}", cores=8, mem_gib=16, gpus=[40, 40]) for at in range(4)]

    def submit():
        size = rng.choice([{"gpus": 1}, {"mem_bytes": 6 * GIB}, {"gpus": 1, "nodes": 2}, {"array": "1-3"}])
        aim = rng.choice([{"bid": rng.uniform(1, 99)}, {}, {"deadline": lab.now + 50, "time_s": 20}])
        lab.submit(f"user{rng.randrange(9)}", preemptible=rng.random() < 0.6, **size, **aim)

    def to_any(act, jobs):
        return lambda: jobs and act(rng.choice(list(jobs.values())))

    def rounds():
        while True:
            for steps in (upkeep.tick(), upkeep.follow_standings(), count_usage(lab.life)):
                yield from steps
                yield

    live, steps = lab.records.live, rounds()
    rebid = to_any(lambda job: lab.broker.on_bid(job, BidRequest(bid=rng.uniform(1, 99))), live)
    events = [
        *[submit] * 6,
        rebid,
        to_any(lab.broker.on_cancel, live),
        to_any(lab.end, lab.life.placed),
    ]
    for _ in range(250):
        with contextlib.suppress(TycoonError):
            rng.choice([*events, lab.run])()
        lab.now += 1
        for _ in range(rng.randrange(12)):
            next(steps)
        lab.store.sync()
        lab.answer()
    stopped = [stop.key for host in hosts for stop in host.of(link.Stop) if stop.grace_s]
    assert stopped
    assert all(lab.jobs[job_of(key)].record.terms.preemptible for key in stopped)
    assert lab.life.queue.is_long
