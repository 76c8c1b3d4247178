"""How gangs gather, start and fail together."""

import pytest

from holding import server, settle
from lab import Lab
from tycoon_core.errors import InvalidInput
from tycoon_core.messages import link
from tycoon_core.messages.terms import Rendezvous


@pytest.fixture
def lab():
    return Lab()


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
    lab.life.attempts.give_up(gang, gang.attempts[1], "It was removed.")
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
    assert sent[0].rendezvous == sent[1].rendezvous == Rendezvous("a", 20000, ["a", "c"])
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
