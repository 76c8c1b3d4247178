"""Who gets memory and cards, what holding them costs, who makes way, and how gangs gather."""

import contextlib
import random
from collections import Counter

import pytest

from lab import GIB, Lab
from tycoon_broker.preemption import GRACE_S
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.cards import CardState, Stranger
from tycoon_core.messages.specs import BidRequest, Needs
from tycoon_core.money import HOUR_S, MICROS
from tycoon_hostagent.holdings import Tally


@pytest.fixture
def lab():
    return Lab()


def server(lab, name="a", cards=4):
    return lab.connect(name, cores=64, mem_gib=100, gpus=[80] * cards)


def cards_of(job):
    return [card for attempt in job.attempts.values() for card in attempt.hold.cards]


def rent_of(lab, job):
    lab.tick(0.5)
    return sum(attempt.rent_micros for attempt in job.attempts.values()) / MICROS


def settle(lab, seconds):
    """Let time pass, with hosts that report and obey."""
    for _ in range(round(seconds / 2)):
        lab.run()
        lab.tick(2)
        lab.broker.on_standings()
        lab.answer()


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


def test_rent_of_an_urgency_falls_with_the_pace_even_if_the_bid_was_lowered(lab):
    server(lab, cards=1)
    holder = lab.submit(gpus=1)
    lab.broker.on_bid(holder, BidRequest(urgency="low"))
    lab.submit("bob", gpus=1, bid=100)
    assert rent_of(lab, holder) == 80
    lab.standing.balance_micros -= 400 * MICROS
    lab.broker.on_standings()
    assert rent_of(lab, holder) == 20


def test_low_urgency_queues_as_low_but_holds_at_the_going_price_up_to_normal(lab):
    server(lab, cards=1)
    holder, low, normal = (lab.submit(gpus=1, urgency=urgency) for urgency in ("normal", "low", "normal"))
    for going, bid in [(40, 40), (800, 80)]:
        lab.records.going_prices.cards_micros = going / 8 * MICROS
        if not holder.finished:
            lab.end(holder)
            lab.end(normal)
        lab.broker.on_standings()
        assert lab.view(low).bid == bid


def test_rent_pauses_once_two_days_income_is_owed(lab):
    server(lab, cards=1)
    holder, _ = lab.submit(gpus=1, bid=100), lab.submit("bob", gpus=1, bid=50)
    for owed, rent in [(4799, 50), (4800, 0)]:
        lab.roster.on_condition("a", link.Condition(arrears_micros={"ada": owed * MICROS}))
        assert rent_of(lab, holder) == rent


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


def test_holder_pays_the_best_bid_that_it_keeps_waiting_up_to_its_own(lab):
    server(lab, cards=2)
    rich, poor, other = lab.submit(gpus=1, bid=100), lab.submit(gpus=1, bid=20), lab.submit(mem_bytes=GIB)
    assert rent_of(lab, rich) == 0
    waiting = [lab.submit("bob", gpus=1, bid=bid) for bid in (30, 50)]
    assert [rent_of(lab, job) for job in (rich, poor, other)] == [50, 20, 0]
    for job in waiting:
        lab.broker.on_cancel(job)
    assert rent_of(lab, rich) == 0


def test_array_pays_no_rent_for_keeping_its_own_tasks_waiting(lab):
    server(lab)
    array = lab.submit(gpus=1, array="1-100")
    assert (len(array.attempts), rent_of(lab, array), lab.view(array).bid) == (4, 0, 320)


@pytest.mark.parametrize(("preemptible", "rent"), [(False, 50), (True, 0)])
def test_protected_holder_cannot_take_back_the_bid_that_won_its_hold(lab, preemptible, rent):
    server(lab, cards=1)
    holder = lab.submit(gpus=1, bid=100, preemptible=preemptible)
    lab.broker.on_bid(holder, BidRequest(bid=0))
    lab.submit("bob", gpus=1, bid=50)
    assert rent_of(lab, holder) == rent


def test_protected_hold_needs_the_going_price_and_an_account_that_can_pay(lab):
    server(lab, cards=1)
    holder, waiting = lab.submit(gpus=1, bid=400), lab.submit(gpus=1, bid=400)
    for _ in range(3 * HOUR_S // 10):
        lab.tick(10)
    lab.broker.on_cancel(waiting)
    lab.end(holder)
    cheap = lab.submit(gpus=1, bid=100)
    assert (lab.view(cheap).reason, "157." in lab.view(cheap).detail) == ("below_going_price", True)
    lab.standing.balance_micros = lab.standing.income_micros = MICROS
    assert lab.view(lab.submit(gpus=1, bid=400)).reason == "unaffordable"
    assert lab.submit(gpus=1, bid=1, preemptible=True).record.host == "a"


def test_bid_counts_only_as_far_as_the_account_could_keep_it_up(lab):
    long, short = lab.submit(gpus=1, bid=10**6), lab.submit(gpus=1, bid=2000, time_s=600)
    assert server(lab, cards=1).assigned == [short.id]
    assert "counts as 1,300.00" in lab.why(long).lines[-1]


def test_account_in_arrears_gets_no_new_hold_until_it_has_paid(lab):
    server(lab)
    lab.roster.on_condition("a", link.Condition(arrears_micros={"ada": MICROS}))
    holder, plain = lab.submit(gpus=1), lab.submit()
    assert (lab.view(holder).reason, plain.record.host) == ("arrears", "a")
    lab.roster.on_condition("a", link.Condition())
    assert holder.record.host == "a"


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


def test_rent_that_overtook_a_rank_is_sent_again(lab):
    hosts = [server(lab, name, cards=1) for name in "ab"]
    lab.submit(nodes=2, gpus=1, bid=100)
    lab.submit("bob", gpus=1, bid=30)
    lab.tick(0.5)
    lab.answer()
    lab.tick(0.5)
    assert [type(message) for message in hosts[0].sent[-2:]] == [link.Assign, link.Rent]


def test_gang_moves_on_from_a_host_that_never_answers_or_is_given_up_while_it_gathers(lab):
    hosts = [server(lab, name) for name in "abcd"]
    gang = lab.submit(nodes=2, gpus=1)
    lab.roster.on_ready("a", link.Ready(hosts[0].probes.pop(), 20001))
    lab.tick(61)
    assert sorted(gang.hosts) == ["a", "c"]
    lab.life.give_up(gang, gang.attempts[1], "It was removed.")
    lab.life.schedule()
    lab.answer()
    assert (gang.tasks.count("failed"), gang.record.rounds) == (0, 1)


def test_rank_that_never_reached_its_host_is_given_up_after_the_short_timeout(lab):
    hosts = [server(lab, name) for name in "ab"]
    gang = lab.submit(nodes=2, gpus=1)
    lab.answer()
    lab.roster.on_disconnect("b", hosts[1])
    lab.tick(601)
    lab.answer()
    assert (gang.state, gang.record.status.reason) == ("failed", "host_lost")


def test_job_that_has_spent_its_budget_becomes_preemptible(lab):
    host = server(lab, cards=1)
    holder, waiting = lab.submit(gpus=1, bid=100, budget=1), lab.submit("bob", gpus=1, bid=1)
    settle(lab, 20)
    assert not waiting.attempts
    host.spent[holder.id] = MICROS
    settle(lab, 4)
    assert (waiting.record.host, holder.state) == ("a", "pending")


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


def test_gang_is_sent_only_when_every_host_has_answered_and_moves_on_if_one_declines(lab):
    hosts = [server(lab, name) for name in "abc"]
    gang = lab.submit(nodes=2, gpus=1)
    lab.roster.on_ready("a", link.Ready(hosts[0].probes.pop(), 20001))
    lab.roster.on_declined("b", link.Declined(hosts[1].probes.pop(), "No such user."))
    lab.store.sync()
    assert [host.assigned for host in hosts] == [[], [], []]
    lab.answer()
    sent = [assign.terms for host in hosts for assign in host.of(link.Assign)]
    assert [(terms.task, terms.attempt) for terms in sent] == [(0, 1), (1, 1)]
    assert sent[0].rendezvous == sent[1].rendezvous == link.Rendezvous("a", 20000, ["a", "c"])
    assert lab.view(gang).hosts == ["a", "c"]


def test_gang_that_needs_more_hosts_than_there_are_is_refused(lab):
    for name in "abc":
        lab.connect(name, labels={"rack": "r1"})
    with pytest.raises(InvalidInput, match="needs 4 hosts, and only 3"):
        lab.submit(nodes=4)
    with pytest.raises(InvalidInput, match="only 2 could run it within its spread"):
        lab.submit(nodes=3, spread="rack=2")


def test_two_waiting_gangs_run_one_after_the_other_and_hold_nothing_meanwhile(lab):
    for name in "abc":
        server(lab, name, cards=1)
    singles = [lab.submit(gpus=1) for _ in range(3)]
    first, second = lab.submit(nodes=2, gpus=1), lab.submit("bob", nodes=3, gpus=1)
    for job in singles:
        assert not second.attempts
        lab.end(job)
        lab.answer()
    for gang, nodes in [(first, 2), (second, 3)]:
        assert len(gang.attempts) == nodes
        for _ in range(nodes):
            lab.end(gang)
        lab.answer()
    assert (first.state, second.state) == ("succeeded", "succeeded")


def test_gang_names_the_earliest_failure_and_a_retry_starts_every_rank_again(lab):
    hosts = [server(lab, name) for name in "abc"]
    gang = lab.submit(nodes=3, retries=1)
    for _ in range(2):
        lab.answer()
        ends = [host.end(*host.terms, "failed") for host in hosts[:2]]
        for at, (host, end) in enumerate(zip(hosts, ends, strict=False)):
            end.reports[0].status.ended_at = 50 - at
            lab.hear(host, end)
    lab.answer()
    assert [[each.terms.attempt for each in host.of(link.Assign)] for host in hosts] == [[1, 2]] * 3
    assert (gang.state, gang.record.status.detail[:19]) == ("failed", "Rank 1 failed first")


def test_gangs_bid_is_moved_between_its_hosts_so_that_its_ranks_get_even_shares(lab):
    for name, bid in {"a": 10, "b": 90}.items():
        lab.connect(name)
        lab.submit(bid=bid, require=f"host={name}")
    gang = lab.submit(nodes=2, bid=100)
    lab.answer()
    settle(lab, 4)
    assert [each.status.paid_cores for each in gang.attempts.values()] == pytest.approx([0.5, 0.5], abs=0.005)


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


@pytest.mark.parametrize("seed", range(10))
def test_rent_and_use_together_never_cost_more_than_the_bid(seed):
    rng, tally, now, paid, offered, rent_due = random.Random(seed), Tally(), 1.0, 0, 0, 0
    for _ in range(500):
        bid = rng.choice([0, 10, 3600]) * MICROS
        rent, elapsed_s = rng.uniform(0, bid), rng.uniform(0.01, 0.3)
        tally.advance(now, bid, rent)
        tally.advance(now := now + elapsed_s, bid)
        due = tally.collect(int(rng.uniform(0, 2) * bid * elapsed_s / HOUR_S))
        paid, offered = paid + sum(due), offered + bid * elapsed_s / HOUR_S
        rent_due += rent * elapsed_s / HOUR_S - due[0]
        assert paid <= offered + 1
        assert -1e-3 <= rent_due < 1.001
