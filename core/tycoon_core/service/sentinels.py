"""Asks Redis's Sentinels whether a primary is still beyond doubt.

One that was away for a moment can be back, with one replica, while Sentinel promotes the other. The two would
confirm writes that are about to be thrown away. So a write also waits for word that no failover has begun.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, cast

import redis.asyncio as redis
from redis.exceptions import RedisError

View = dict[str, Any]


class Sentinels:
    def __init__(self, clients: Sequence[redis.Redis], name: str) -> None:
        self._clients = clients
        self._name = name
        self._silent: dict[redis.Redis, asyncio.Task[View | None]] = {}

    async def vouch_for(self, address: tuple[str, int]) -> bool:
        """One that has failed to answer is not waited for until it has answered again."""
        for client, retry in list(self._silent.items()):
            if retry.done() and retry.result():
                del self._silent[client]
            elif retry.done():
                self._silent[client] = asyncio.create_task(self._ask(client))
        asked = [client for client in self._clients if client not in self._silent]
        answers = await asyncio.gather(*map(self._ask, asked))
        for client, view in zip(asked, answers, strict=True):
            if view is None:
                self._silent[client] = asyncio.create_task(self._ask(client))
        views = [view for view in answers if view]
        return 2 * len(views) > len(self._clients) and is_undisputed(views, address)

    async def _ask(self, client: redis.Redis) -> View | None:
        with contextlib.suppress(RedisError):
            return cast(View, await client.sentinel_master(self._name))
        return None

    async def close(self) -> None:
        for retry in self._silent.values():
            retry.cancel()
        await asyncio.gather(*self._silent.values(), return_exceptions=True)
        for client in self._clients:
            await client.aclose()


def is_undisputed(views: Sequence[View], address: tuple[str, int]) -> bool:
    """A Sentinel that has missed the latest failover has no say."""
    epoch = max(int(view["config-epoch"]) for view in views)
    current = [view for view in views if int(view["config-epoch"]) == epoch]
    return all(
        (view["ip"], view["port"]) == address
        and not (view["is_odown"] or "failover_in_progress" in view["flags"])
        and sum(each["is_sdown"] for each in current) < int(view["quorum"])
        for view in current
    )
