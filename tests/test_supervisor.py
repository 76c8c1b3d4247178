"""A service that stops leaves no task behind."""

import asyncio
import contextlib

from tycoon_core.service.tasks import Supervisor


def test_task_that_swallows_a_cancellation_and_one_that_it_starts_are_ended():
    async def stubborn(tasks):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        tasks.start(asyncio.sleep(60))
        await asyncio.sleep(60)

    async def stop():
        tasks = Supervisor()
        tasks.start(stubborn(tasks))
        await asyncio.sleep(0)
        async with asyncio.timeout(5):
            await tasks.end_all()
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert not asyncio.run(stop())
