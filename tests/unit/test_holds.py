"""Who gets memory and cards, and who may slip in beside a claim."""

import contextlib
import random
from collections import Counter

import pytest

from holding import cards_of, rent_of, server
from lab import GIB, Lab
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.cards import CardState, Stranger
from tycoon_core.messages.specs import Needs
from tycoon_core.money import HOUR_S, MICROS


@pytest.fixture
def lab():
    return Lab()


def test_cards_go_to_the_highest_bid_for_each_card_and_equal_urgencies_to_the_oldest(lab):
    jobs = [lab.submit(gpus=gpus, bid=bid) for gpus, bid in [(1, 10), (2, 30), (1, 20)]]
    assert server(lab, cards=3).assigned == [jobs[2].id, jobs[1].id]
    large, small = lab.submit(gpus=2, cpus=3), lab.submit(gpus=1)
    assert server(lab, "b", cards=2).assigned == [large.id]
    assert (lab.view(small).reason, lab.view(small).bid) == ("held", 80)


def test_stream_of_small_jobs_cannot_starve_a_large_one_that_outbids_them(lab):
    server(lab)
    small = [lab.submit(gpus=1, bid=10) for _ in range(12)]
    large = lab.submit(gpus=4, bid=44)
    for job in small[:3]:
        lab.end(job)
    assert [each.code for each in lab.why(small[4]).obstacles] == ["claimed"]
    assert lab.why(small[4]).bid == pytest.approx(11, rel=0.04)
    lab.end(small[3])
    assert len(cards_of(large)) == 4


def test_large_job_claims_the_host_whose_time_limits_end_soonest_and_leaves_the_rest_in_use(lab):
    for name, time_s in {"slow": 7 * 86400, "soon": 60}.items():
        server(lab, name, cards=2)
        lab.submit(gpus=1, time_s=time_s, require=f"host={name}")
    lab.submit(gpus=2, bid=500)
    assert lab.submit(gpus=1, bid=1).record.host == "slow"


def test_claimed_room_is_lent_to_a_job_that_must_end_before_the_claim_could_be_met(lab):
    server(lab)
    lab.submit(gpus=1, time_s=HOUR_S)
    lab.submit(gpus=4, bid=1000)
    late, untimed, quick = (lab.submit(gpus=1, bid=10, time_s=time_s) for time_s in (4000, None, 3000))
    assert [bool(job.attempts) for job in (late, untimed, quick)] == [False, False, True]


def test_nobody_slips_in_where_a_preemptible_holder_could_make_way_at_once(lab):
    server(lab)
    lab.submit(gpus=1, bid=1, time_s=HOUR_S, preemptible=True)
    lab.submit(gpus=4, bid=1000)
    assert not lab.submit(gpus=1, bid=10, time_s=60).attempts


def test_cards_do_not_idle_behind_a_holder_that_has_run_for_weeks(lab):
    server(lab)
    lab.submit(gpus=1)
    lab.now += 20 * 86400
    lab.submit(gpus=4, bid=1000)
    assert lab.submit(gpus=1, bid=10).attempts


@pytest.mark.parametrize("seed", range(8))
def test_jobs_that_slip_in_cannot_starve_the_claim(lab, seed):
    rng, ends, longest_h = random.Random(seed), {}, 30
    server(lab, cards=8)
    for hour in range(longest_h * 5):
        if hour == longest_h:
            large = lab.submit("bob", gpus=8, bid=1000)
        for job in [job for job, end in ends.items() if end <= hour]:
            lab.end(job)
            del ends[job]
        for _ in range(2):
            lab.submit(gpus=1, bid=10, time_s=rng.choice([None, None, longest_h * HOUR_S]))
        for job in lab.life.placed.values():
            ends.setdefault(job, hour + rng.choice([1, 1, rng.randint(1, longest_h)]))
        lab.now += HOUR_S
    assert large.record.launches


def test_shared_jobs_are_packed_so_that_whole_cards_and_hosts_stay_free(lab):
    server(lab, "a", cards=2)
    server(lab, "b", cards=2)
    shared = [lab.submit(gpu_mem_bytes=30 * GIB) for _ in range(3)]
    assert [cards_of(job) for job in shared] == [["a-0"], ["a-0"], ["a-1"]]
    assert cards_of(lab.submit(gpus=2)) == ["b-0", "b-1"]


def test_job_that_would_win_next_to_nothing_of_a_shared_card_gets_a_free_one(lab):
    server(lab, cards=2)
    lab.submit(gpu_mem_bytes=GIB, bid=1000)
    assert cards_of(lab.submit(gpu_mem_bytes=GIB, bid=1)) == ["a-1"]


def test_card_in_use_outside_is_not_sold_until_it_is_free_and_costs_no_holder_rent(lab):
    server(lab, cards=2)
    lab.roster.on_condition("a", link.Condition([CardState("a-0", strangers=(Stranger(7),))]))
    holder, both = lab.submit(gpus=1), lab.submit(gpus=2)
    assert (cards_of(holder), rent_of(lab, holder), lab.view(both).reason) == (["a-1"], 0, "held")
    lab.end(holder)
    assert not both.attempts
    lab.roster.on_condition("a", link.Condition([CardState("a-0")]))
    assert len(cards_of(both)) == 2


def test_attempt_that_was_given_up_keeps_its_cards_off_sale_until_it_has_stopped(lab):
    old = server(lab, cards=1)
    lab.submit(gpus=1, retries=1)
    reports = old.run().reports
    lab.roster.on_disconnect("a", old)
    lab.tick(601)
    back = lab.connect("a", *reports, cores=64, gpus=[80])
    assert back.assigned == []
    lab.hear(back, old.end(reports[0].key, "cancelled"))
    assert back.assigned == [1]


@pytest.mark.parametrize(
    ("needs", "cause"),
    [
        ({"gpus": 0.5}, "--gpu-mem"),
        ({"gpus": 2, "gpu_mem_bytes": GIB}, "one card"),
        ({"nodes": 2, "array": "1-2"}, "not both"),
    ],
)
def test_request_that_makes_no_sense_is_refused_with_the_way_to_say_it(needs, cause):
    with pytest.raises(InvalidInput, match=cause):
        Needs(**needs)


def random_job(lab, rng):
    with contextlib.suppress(InvalidInput):
        return lab.submit(
            rng.choice(["ada", "bob"]),
            bid=rng.uniform(1, 100),
            preemptible=rng.random() < 0.4,
            mem_bytes=rng.choice([None, 5 * GIB, 30 * GIB]),
            time_s=rng.choice([None, 100]),
            **rng.choice(
                [{}, {"gpus": 1}, {"gpus": 2}, {"gpu_mem_bytes": 10 * GIB}, {"gpu_mem_bytes": 30 * GIB}]
            ),
            **rng.choice([{}, {}, {}, {"nodes": 2}, {"array": "1-4"}]),
        )


def check_hosts(lab):
    """By what the hosts were sent, not by the broker's own books."""
    for host in lab.hosts.values():
        offer, used, running = lab.life.books.hosts[host.name].offer, Counter(), host.terms.values()
        assert sum(terms.mem_bytes or 0 for terms in running) <= offer.mem_bytes
        sizes = {card.uuid: card.mem_bytes for card in offer.cards}
        for terms in running:
            assert len(set(terms.cards)) == terms.gpus
            used.update({card: terms.gpu_mem_bytes or sizes[card] for card in terms.cards})
        assert all(used[card] <= sizes[card] for card in used)
        assert all(host.terms[key].preemptible for key in host.stopping)


@pytest.mark.parametrize("seed", range(12))
def test_nothing_is_oversold_nobody_overpays_or_dies_protected_and_the_best_bidder_starts(lab, seed):
    rng = random.Random(seed)
    lab.standing.balance_micros = 10**6 * MICROS
    for index in range(rng.randint(2, 4)):
        lab.connect(f"h{index}", cores=64, mem_gib=64, gpus=[40] * rng.choice([2, 4]))
    best, steps_waited = None, 0
    for step in range(160):
        if lab.life.queue.counts.waiting_jobs < 30:
            random_job(lab, rng)
        if step == 60:
            best = lab.submit(gpus=2, mem_bytes=60 * GIB, nodes=rng.choice([1, 2]), bid=10**4)
        lab.run()
        lab.tick(2)
        check_hosts(lab)
        for job in lab.life.watched.values():
            rents = [lab.hosts[each.host].rents.get(each.key, 0) for each in job.attempts.values()]
            assert sum(rents) <= job.record.terms.rate_micros * (1 + 1e-6)
        lab.answer()
        # Every job ends within a minute.
        for host in lab.hosts.values():
            for key in [key for key in host.terms if lab.now - host.started[key] > 60 or rng.random() < 0.05]:
                lab.hear(host, host.end(key))
                lab.answer()
        check_hosts(lab)
        steps_waited += bool(best and not best.record.launches)
    assert best.record.launches
    assert steps_waited <= 62
    assert lab.life.queue.counts.waiting_jobs > 10
