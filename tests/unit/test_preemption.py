"""Who makes way for a higher bid."""

import pytest

from holding import server, settle
from lab import Lab
from tycoon_broker.preemption import GRACE_S
from tycoon_core.messages import link
from tycoon_core.messages.specs import BidRequest
from tycoon_core.money import MICROS


@pytest.fixture
def lab():
    return Lab()


def test_cheapest_preemptible_job_makes_way_after_a_warning_and_starts_again_without_a_retry(lab):
    host = server(lab, cards=3)
    protected = lab.submit(gpus=1, bid=1)
    cheap, dear = (lab.submit(gpus=1, bid=bid, preemptible=True) for bid in (10, 20))
    near = lab.submit("bob", gpus=1, bid=10.9)
    settle(lab, 20)
    assert host.of(link.Stop) == []
    lab.broker.on_bid(near, BidRequest(bid=100))
    settle(lab, 20)
    assert host.of(link.Stop)[0] == link.Stop(cheap.id, GRACE_S)
    assert ([job.state for job in (protected, dear, near)], lab.view(cheap).reason) == (
        ["running"] * 3,
        "preempted",
    )
    lab.end(near)
    assert lab.view(cheap).attempt == 2


def test_nobody_is_preempted_in_vain_or_too_young_or_many_at_once(lab):
    host = server(lab, cards=21)
    lab.submit(gpus=1)
    for _ in range(20):
        lab.submit(gpus=1, bid=1, preemptible=True)
    too_large = lab.submit("bob", gpus=21, bid=1000)
    settle(lab, 20)
    assert host.of(link.Stop) == []
    lab.broker.on_cancel(too_large)
    for _ in range(10):
        lab.submit("bob", gpus=1, bid=100)
    lab.tick(2)
    assert len(host.stopping) == 2


@pytest.mark.parametrize("bids", [(100, 100), (100, 120), (10_000, 10_000)])
def test_holders_own_rent_does_not_make_its_bid_count_for_less(lab, bids):
    host = server(lab, cards=1)
    lab.standing.balance_micros = 10 * MICROS
    for owner, bid in zip(["ada", "bob"], bids, strict=True):
        lab.submit(owner, gpus=1, bid=bid, preemptible=True)
    settle(lab, 300)
    assert len(host.assigned) <= 2


def test_nobody_makes_way_where_a_spread_limit_or_a_higher_claim_would_keep_the_job_out(lab):
    for name, rack in {"a": "r1", "b": "r1", "c": "r2"}.items():
        lab.connect(name, cores=64, gpus=[80], labels={"rack": rack})
        lab.submit(gpus=1, bid=1, preemptible=name != "c", require=f"host={name}")
    server(lab, "d")
    for index in range(4):
        lab.submit(gpus=1, bid=1, preemptible=index > 0, require="host=d")
    lab.submit("bob", gpus=1, nodes=2, bid=100, spread="rack=1")
    lab.submit("bob", gpus=4, bid=400)
    lab.submit("bob", gpus=1, bid=10, require="host=d")
    settle(lab, 60)
    assert [host.of(link.Stop) for host in lab.hosts.values()] == [[]] * 4


def test_job_that_has_spent_its_budget_becomes_preemptible(lab):
    host = server(lab, cards=1)
    holder, waiting = lab.submit(gpus=1, bid=100, budget=1), lab.submit("bob", gpus=1, bid=1)
    settle(lab, 20)
    assert not waiting.attempts
    host.spent[holder.id] = MICROS
    settle(lab, 4)
    assert (waiting.record.host, holder.state) == ("a", "pending")
