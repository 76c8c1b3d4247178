"""The simulated keeper knows nothing of input or output files, like one from the first release."""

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

    assert play(World(0, cores=(1,), host_timeout_s=5), story).findings == []
