"""What the broker makes of teams: who may submit, limits, guarantees and order."""

import contextlib
import random
from collections import Counter

import pytest

from lab import GIB, Lab
from tycoon_broker import quotes
from tycoon_core import market
from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.specs import Needs
from tycoon_core.messages.teams import Amount, Rights, Team
from tycoon_core.money import MICROS


@pytest.fixture
def lab():
    lab = Lab()
    lab.connect("a", cores=8, mem_gib=64, gpus=[80] * 4)
    return lab


def set_teams(lab, *teams, default=None):
    rights = Rights(default, [team.name for team in teams if team.name != "private"])
    lab.life.quotas.teams.replace(teams, dict.fromkeys(["ada", "bob", "carol"], rights))
    lab.broker.on_standings()
    lab.store.sync()


def settle(lab, seconds=4):
    for _ in range(seconds // 2):
        lab.run()
        lab.tick(2)
        lab.answer()
    lab.run()


def running(*jobs):
    return [bool(job.attempts) for job in jobs]


def test_job_goes_to_its_default_team_or_to_one_named_by_its_last_part(lab):
    set_teams(lab, Team(name="lab"), Team(name="lab.vision"), default="lab")
    assert [lab.view(lab.submit(team=team)).team for team in (None, "Vision")] == ["lab", "lab.vision"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"team": "nope"}, "no team 'nope'"),
        ({"team": "private"}, "may not submit"),
        ({"team": "x"}, "could be shut.x or small.x"),
        ({"team": "shut.x"}, "shut is stopped"),
        ({"team": "small.x"}, "at most 4 GiB of memory, and this one states none"),
        ({"team": "small.x", "mem_bytes": 5 * GIB}, "this one asks for 5 GiB"),
        ({"team": "small.x", "mem_bytes": GIB, "time_s": 601}, "runs for at most 10m"),
        ({"team": "small.x", "mem_bytes": GIB, "cpus": 3}, r"may use 2 cores at once \(max\)"),
    ],
)
def test_job_that_its_team_could_never_run_is_refused_with_the_limit(lab, options, cause):
    small = Team(name="small", job_mem_bytes=4 * GIB, job_time_s=600, max=Amount(percent=25))
    others = [Team(name=name) for name in ("private", "shut.x", "small.x")]
    set_teams(lab, small, Team(name="shut", stopped=True), *others)
    with pytest.raises(TycoonError, match=cause):
        lab.submit(**options)
    assert not lab.records.live


def test_team_limits_bind_a_job_that_states_no_memory_and_no_time_or_only_an_estimate(lab):
    set_teams(lab, Team(name="t", default_mem_bytes=GIB, job_time_s=600), default="t")
    lab.submit()
    lab.submit(time_s=60, deadline=10**6)
    lab.submit(time_s=60)
    sent = lab.hosts["a"].terms.values()
    assert [(terms.mem_bytes, terms.limit_s) for terms in sent] == [(GIB, 600), (GIB, 600), (GIB, 60)]


def test_running_and_waiting_limits_count_the_teams_beneath_and_each_user(lab):
    top = Team(name="t", max_running=3, user_max_running=2, max_waiting=2)
    set_teams(lab, top, Team(name="t.a"), Team(name="t.b"))
    ada = [lab.submit(team=team) for team in ("a", "b", "a")]
    bob = [lab.submit("bob", team="b") for _ in range(2)]
    assert running(*ada, *bob) == [True, True, False, True, False]
    assert (
        "ada, in the team t, has 2 jobs running, and may have 2 (user_max_running)"
        in lab.why(ada[2]).lines[0]
    )
    assert (lab.view(bob[1]).reason, "(max_running)" in lab.view(bob[1]).detail) == ("team_limit", True)
    with pytest.raises(TycoonError, match="max_waiting"):
        lab.submit("carol", team="a")
    lab.end(bob[0])
    assert running(ada[2], bob[1]) == [False, True]


def test_maximum_and_a_users_part_of_it_bound_an_arrays_tasks_until_the_limit_is_lifted(lab):
    set_teams(lab, Team(name="t", max=Amount(cpus=6), user_max=Amount(percent=50)), default="t")
    arrays = [lab.submit(owner, array="1-100") for owner in ("ada", "bob", "carol")]
    assert [len(job.attempts) for job in arrays] == [3, 3, 0]
    assert "(user_max)" in " ".join(lab.why(arrays[0]).lines)
    assert not any(line.starts_now for line in quotes.quote(lab.life, lab.broker, "carol", Needs()))
    set_teams(lab)
    assert len(arrays[2].attempts) >= 2


def test_small_jobs_cannot_starve_a_large_one_under_a_maximum(lab):
    set_teams(lab, Team(name="t", max=Amount(gpus=2)), default="t")
    small = [lab.submit(gpus=1, bid=10) for _ in range(3)]
    large = lab.submit("bob", gpus=2, bid=100)
    lab.end(small[0])
    assert f"set aside for job {large.id}" in lab.view(small[2]).detail
    lab.end(small[1])
    assert running(small[2], large) == [False, True]


def test_guaranteed_cores_are_lent_while_unused_and_come_back_whatever_the_bids(lab):
    set_teams(lab, Team(name="t", min=Amount(cpus=6)))
    rich = lab.submit("bob", cpus=8, bid=10**4)
    settle(lab)
    assert lab.view(rich).paid_cores == 8
    owed = [lab.submit(team="t", cpus=4, bid=0.01)]
    settle(lab)
    assert [lab.view(job).paid_cores for job in (rich, *owed)] == pytest.approx([4, 4])
    owed.append(lab.submit(team="t", cpus=4, bid=0.01))
    settle(lab)
    assert [lab.view(job).paid_cores for job in (rich, *owed)] == pytest.approx([2, 3, 3])
    assert "guarantee gives it 3 cores" in " ".join(lab.why(owed[0]).lines)
    assert lab.view(lab.submit(team="t", bid=0.01)).reason == "outbid"
    set_teams(lab)
    settle(lab)
    assert lab.view(rich).paid_cores > 7.9


def test_parents_guarantee_covers_its_childrens_and_leaves_the_rest_to_their_bids(lab):
    set_teams(
        lab, Team(name="t", min=Amount(percent=50)), Team(name="t.a", min=Amount(cpus=3)), Team(name="t.b")
    )
    jobs = [lab.submit(team=team, cpus=8, bid=bid) for team, bid in [("a", 0), ("b", 1), (None, 10**4)]]
    settle(lab)
    assert [lab.view(job).paid_cores for job in jobs] == pytest.approx([3, 1, 4], abs=0.01)


def test_guaranteed_cards_are_lent_only_to_jobs_that_give_them_back(lab):
    set_teams(lab, Team(name="t", min=Amount(gpus=2)))
    kept = [lab.submit("bob", gpus=1, bid=500) for _ in range(3)]
    assert (running(*kept), lab.view(kept[2]).reason) == ([True, True, False], "guaranteed_to_others")
    brief, lent = (
        lab.submit("bob", gpus=1, bid=500, time_s=600),
        lab.submit("bob", gpus=1, bid=500, preemptible=True),
    )
    lab.standing.balance_micros = 10**4 * MICROS
    owed = [lab.submit(team="t", gpus=1, bid=1, preemptible=True) for _ in range(3)]
    settle(lab, 30)
    assert running(brief, lent, *owed) == [True, False, True, False, False]
    lab.end(brief)
    settle(lab, 60)
    assert running(kept[2], lent, *owed) == [False, False, True, True, False]
    assert len(lab.hosts["a"].of(link.Stop)) == 1


def test_guarantee_is_taken_back_from_a_sibling_though_the_parent_is_at_its_maximum(lab):
    two = Amount(gpus=2)
    set_teams(lab, Team(name="t", min=two, max=two), Team(name="t.a", min=Amount(gpus=1)), Team(name="t.b"))
    lab.submit("carol", gpus=2)
    borrowers = [lab.submit("bob", team="b", gpus=1, bid=500, preemptible=True) for _ in range(2)]
    owed = lab.submit(team="a", gpus=1, bid=1)
    settle(lab, 30)
    assert sorted(running(*borrowers)) + running(owed) == [False, True, True]


@pytest.mark.parametrize(
    ("order", "expected"), [("bid", [5, 4, 2, 3]), ("fifo", [4, 2, 3, 5]), ("fair", [4, 3, 2, 5])]
)
def test_order_inside_a_team(lab, order, expected):
    set_teams(lab, Team(name="t", order=order), default="t")
    blocker = lab.submit("carol", gpus=4)
    lab.submit(gpus=1, bid=20)
    lab.submit("bob", gpus=1, bid=10)
    lab.submit(gpus=1, urgency="high")
    lab.submit(gpus=1, bid=1290)
    lab.end(blocker)
    assert lab.hosts["a"].assigned[1:] == expected


def test_nobody_is_preempted_for_a_job_that_would_then_stand_behind_another(lab):
    set_teams(lab, Team(name="t", order="fifo"))
    lab.submit("carol", gpus=4, bid=100, preemptible=True)
    for bid in (10, 1000):
        lab.submit(team="t", gpus=4, bid=bid)
    settle(lab, 60)
    assert lab.hosts["a"].assigned == [1]


@pytest.mark.parametrize("seed", range(20))
def test_floors_are_met_and_the_rest_is_cleared_at_one_price(seed):
    rng = random.Random(seed)
    caps = [rng.choice([0, 0.5, 1, 4]) for _ in range(6)]
    bids, floors = [rng.choice([0, 1, 50]) for _ in caps], [rng.choice([0, 0, 0.6]) for _ in caps]
    price, cores = market.clear_above(floors, 4, bids, caps)
    assert sum(cores) == pytest.approx(min(4, sum(caps)))
    for bid, cap, floor, share in zip(bids, caps, floors, cores, strict=True):
        assert min(floor, cap) - 1e-9 <= share <= cap + 1e-9
        assert not price or share == pytest.approx(min(cap, max(floor, bid / price)))


@pytest.mark.parametrize("seed", range(10))
def test_no_limit_is_passed_no_protected_job_dies_and_every_job_runs_in_the_end(lab, seed):
    rng = random.Random(seed)
    lab.connect("b", cores=8, mem_gib=64, gpus=[80] * 4)
    orders = ["bid", "fifo", "fair"]
    set_teams(
        lab,
        Team(name="x", max=Amount(gpus=5, cpus=9), user_max_running=3, order=rng.choice(orders)),
        Team(name="x.a", max_running=2, order=rng.choice(orders)),
        Team(name="y", min=Amount(percent=25), user_max=Amount(gpus=3), order=rng.choice(orders)),
    )
    for step in range(2000):
        with contextlib.suppress(TycoonError):
            if step < 80:
                lab.submit(
                    rng.choice(["ada", "bob"]),
                    team=rng.choice(["x", "x.a", "y", None]),
                    bid=rng.uniform(20, 200),
                    gpus=rng.choice([0, 1, 2]),
                    cpus=rng.choice([1, 2]),
                    preemptible=rng.random() < 0.5,
                    **rng.choice([{}, {}, {"nodes": 2}, {"array": "1-3"}]),
                )
        lab.run()
        lab.tick(4)
        sent = [terms for host in lab.hosts.values() for terms in host.terms.values()]
        assert all(host.terms[key].preemptible for host in lab.hosts.values() for key in host.stopping)
        in_x = [terms for terms in sent if terms.team in ("x", "x.a")]
        assert sum(terms.gpus for terms in in_x) <= 5
        assert sum(terms.cpus for terms in in_x) <= 9
        assert len({terms.id for terms in in_x if terms.team == "x.a"}) <= 2
        assert max(Counter({terms.id: terms.owner for terms in in_x}.values()).values(), default=0) <= 3
        assert sum(terms.gpus for terms in sent if terms.team != "y" and not terms.preemptible) <= 6
        lab.answer()
        for host in lab.hosts.values():
            for key in [key for key in host.terms if rng.random() < 0.2]:
                lab.hear(host, host.end(key))
                lab.answer()
        if step > 80 and not lab.records.live:
            break
    assert {job.state for job in lab.jobs.values()} == {"succeeded"}
    assert [lab.life.quotas.tallies.of(name).waiting for name in ("x", "y")] == [0, 0]


def test_guarantee_of_one_resource_lifts_no_maximum_of_another(lab):
    set_teams(lab, Team(name="t", max=Amount(cpus=1)), Team(name="t.a", min=Amount(mem_bytes=8 * GIB)))
    assert running(*(lab.submit(team="a", mem_bytes=GIB) for _ in range(2))) == [True, False]


@pytest.mark.parametrize("key", ["max", "user_max"])
def test_limit_on_memory_cannot_be_avoided_by_stating_none(lab, key):
    set_teams(lab, Team(name="t", **{key: Amount(mem_bytes=GIB)}), default="t")
    with pytest.raises(TycoonError, match="states none"):
        lab.submit()
    assert running(lab.submit(mem_bytes=GIB)) == [True]


def test_job_that_a_lowered_limit_leaves_too_large_says_so(lab):
    set_teams(lab, Team(name="t", max_running=0), default="t")
    job = lab.submit(cpus=2)
    set_teams(lab, Team(name="t", max=Amount(cpus=1)), default="t")
    assert "asks for 2 cores. It cannot start unless" in lab.view(job).detail


def test_quote_counts_a_guarantee_and_names_a_limit_even_when_no_more_may_wait(lab):
    set_teams(lab, Team(name="t", min=Amount(cpus=2)), Team(name="full", max_running=0, max_waiting=1))
    lab.submit("bob", cpus=8, bid=10**4)
    low, *_ = quotes.quote(lab.life, lab.broker, "ada", Needs(cpus=4, team="t"))
    assert (low.cores, low.paying <= low.bid) == (2, True)
    lab.submit(team="full")
    assert "(max_running)" in quotes.quote(lab.life, lab.broker, "ada", Needs(team="full"))[0].limit


def test_closing_an_account_cancels_only_its_waiting_jobs(lab):
    set_teams(lab, Team(name="t", max_running=1), default="t")
    jobs = [lab.submit(owner) for owner in ("ada", "ada", "bob")]
    lab.run()
    lab.broker.on_closed({"ada"})
    lab.broker.on_standings()
    assert [job.state for job in jobs] == ["running", "cancelled", "pending"]


def test_array_of_a_removed_team_runs_again_in_the_team_above(lab):
    set_teams(lab, Team(name="t"), Team(name="t.a"))
    array = lab.submit(team="a", array="1-2")
    payload = array.payload
    lab.broker.on_cancel(array)
    settle(lab)
    set_teams(lab, Team(name="t"))
    lab.broker.on_rerun(array, (payload, None))
    assert lab.view(array).team == "t"
