"""A host that declines a job for now, as on a full disk, costs that job nothing."""

import pytest

from lab import Lab
from tycoon_core.messages import link

FULL = "short of disk space"


def decline_for_now(lab, host):
    key, _ = host.terms.popitem()
    lab.roster.on_declined(host.name, link.Declined(key, FULL, for_now=True))
    lab.store.sync()


def recover(lab, host):
    lab.roster.on_condition(host.name, link.Condition())
    lab.store.sync()


def test_job_waits_for_its_only_host_without_being_sent_again_and_again():
    lab = Lab()
    host, job = lab.connect("a"), lab.submit()
    decline_for_now(lab, host)
    lab.tick(3600)
    assert (lab.view(job).state, host.assigned) == ("pending", [job.id])
    assert f"a is {FULL}" in lab.view(job).detail
    recover(lab, host)
    assert [terms.attempt for terms in host.terms.values()] == [1]


def test_job_goes_to_another_host():
    lab = Lab()
    first, job, second = lab.connect("a"), lab.submit(), lab.connect("b")
    decline_for_now(lab, first)
    assert second.assigned == [job.id]


@pytest.mark.parametrize(("retries", "state"), [(0, "failed"), (1, "pending")])
def test_gang_whose_rank_is_declined_after_the_others_have_started_needs_a_retry(retries, state):
    lab = Lab()
    hosts, job = [lab.connect(name) for name in "ab"], lab.submit(nodes=2, retries=retries)
    lab.answer()
    decline_for_now(lab, hosts[0])
    lab.answer()
    assert (lab.view(job).state, [host.terms for host in hosts]) == (state, [{}, {}])
    recover(lab, hosts[0])
    lab.answer()
    assert [len(host.terms) for host in hosts] == [retries] * 2
