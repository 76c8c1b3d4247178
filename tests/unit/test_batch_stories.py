"""Faults in the middle of a batch, in the simulated cluster. Its audit finds any task that ran twice."""

import asyncio

import pytest

from faults.simulation import play
from faults.world import World
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Bid, Terms
from tycoon_hostagent.host_job import HostJob
from tycoon_hostagent.state import JobState

TASKS = 100


def interrupted(victim, **options):
    """The array's counts at the end, and how many processes it had."""
    found = []

    async def story(world, users, mishaps):
        await users.open_accounts([2400] * 3)
        await asyncio.sleep(1)
        job = await users.submit("ada", [(0.01, 0)], array=f"1-{TASKS}", throttle=1, **options)
        while len(world.evidence.runs) < 12:
            await asyncio.sleep(0.001)
        (host,) = world.hosts.values()
        assert any(child and child.go_on for child in host.slots.values())
        (host.keeper.process if victim == "keeper" else world.processes[victim]).kill()
        found.extend([(await users.wait(job)).tasks, len(world.evidence.runs)])

    assert play(World(0, cores=(1,), host_timeout_s=600), story).findings == []
    return found


@pytest.mark.parametrize("victim", ["broker", "node1"])
def test_batch_outlives_a_service(victim):
    counts, runs = interrupted(victim)
    assert (counts.succeeded, runs) == (TASKS, TASKS)


def test_batch_that_is_lost_with_its_keeper_fails_whole_and_no_other_task_does():
    counts, _ = interrupted("keeper")
    assert (counts.failed, counts.succeeded) == (17, TASKS - 17)


def test_retries_cover_a_lost_batch():
    assert interrupted("keeper", retries=1)[0].succeeded == TASKS


def test_report_that_waits_to_be_sent_does_not_show_the_end_of_a_batch_without_its_tasks():
    terms = Terms(
        **dict.fromkeys(("cwd", "mem_bytes", "time_s", "budget_micros")),
        id=1,
        name="j",
        owner="ada",
        command=["true"],
        cpus=1,
        submitted_at=0,
        bid=Bid(0, "normal"),
        pace_micros=1,
    )
    job = HostJob.of(JobState(terms, Status(), "slot", "", 0, followers=[(2, 1)]))
    waiting = job.report()
    job.state.status.finish("succeeded", None, None, 1)
    assert (waiting.status.state, waiting.done) == ("pending", None)
