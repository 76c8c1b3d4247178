"""Unix groups as the bank's machine knows them. A directory server may be slow, so a thread asks."""

import asyncio
import contextlib
import grp
import os
import pwd
import threading
from collections.abc import Collection
from concurrent.futures import Future
from typing import NamedTuple

from tycoon_bank.rights import Groups
from tycoon_core.errors import Unavailable

_TIMEOUT_S = 15


class Found(NamedTuple):
    groups: Groups
    asked: set[str]
    unknown: set[str]


class UnixGroups:
    """One question at a time, in a thread that cannot keep the bank from stopping."""

    def __init__(self) -> None:
        self._turn = asyncio.Semaphore()

    async def look_up(self, users: Collection[str], entries: Collection[str]) -> Found:
        """Which of these `@group` entries each user is in, and which name no group."""
        answer: Future[Found] = Future()

        def ask() -> None:
            try:
                answer.set_result(_look_up(users, entries))
            except OSError as error:
                answer.set_exception(error)

        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await self._turn.acquire()
                waiting = asyncio.wrap_future(answer)
                waiting.add_done_callback(lambda _: self._turn.release())
                threading.Thread(target=ask, daemon=True).start()
                return await asyncio.shield(waiting)
        except OSError as error:
            raise Unavailable(
                f"The bank's machine cannot list Unix groups ({str(error) or 'no answer'}).",
                "Try `id USER` there.",
            ) from None


def _look_up(users: Collection[str], entries: Collection[str]) -> Found:
    gids = {}
    for entry in sorted(entries):
        with contextlib.suppress(KeyError):
            gids[entry] = grp.getgrnam(entry.removeprefix("@")).gr_gid
    groups: Groups = {user: [] for user in users}
    for user in users:
        with contextlib.suppress(KeyError):
            own = set(os.getgrouplist(user, pwd.getpwnam(user).pw_gid))
            groups[user] = [entry for entry, gid in gids.items() if gid in own]
    return Found(groups, set(entries), set(entries) - gids.keys())
