"""A keeper from the first release knows nothing of input or output files."""

import asyncio

import pytest

from faults.simulation import play
from faults.world import World


@pytest.mark.parametrize("option", [{"feed": "pipe"}, {"stdin": b"x"}, {"output": "out"}])
def test_a_keeper_is_given_no_job_that_it_would_run_wrongly(option):
    async def story(world, users, mishaps):
        await users.open_accounts([2400] * 3)
        await asyncio.sleep(1)
        info = await users.wait(await users.submit("ada", [(1, 0)], **option))
        assert (info.reason, world.evidence.runs) == ("launch_failed", [])
        assert "before its upgrade" in info.detail

    world = World(0, cores=(1,), host_timeout_s=5)
    for host in world.hosts.values():
        host.keeper_edition = 0
    assert play(world, story).findings == []
