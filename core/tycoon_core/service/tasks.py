"""Background work with an owner, and waiting on conditions."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

_CANCEL_AGAIN_S = 0.25


class Supervisor:
    """Owns a service's tasks. An error that escapes one is a broken invariant, and stops the service."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)

    async def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until it returns or any task fails, then end every task."""
        main = asyncio.create_task(work)
        outcomes: list[asyncio.Future[Any]] = [main, self._failure]
        try:
            done, _ = await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            main.cancel()
            await asyncio.gather(main, return_exceptions=True)
            await self.end_all()

    async def end_all(self) -> None:
        """A task may swallow a cancellation, or start another task as it ends."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_CANCEL_AGAIN_S)


class Changes:
    """Lets any number of callers sleep until something they care about is so."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        for waiter, condition in self._waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout_s: float | None) -> bool:
        """Whether the condition held before the time was up."""
        if condition():
            return True
        if timeout_s == 0:
            return False
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = condition
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await waiter
                return True
            return False
        finally:
            del self._waiters[waiter]
