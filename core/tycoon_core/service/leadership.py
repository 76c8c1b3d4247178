"""Decides which of a service's processes leads. Safety is the fence's: this only picks when to try for it.

Each process subscribes to a channel of its own, and a standby keeps calling on the leader's. Nothing is
written and no wall clock is read, so a lone process costs nothing and a clock that jumps deposes nobody.
"""

import asyncio
import contextlib
import time

import msgspec
from redis.exceptions import RedisError

from tycoon_core import heads
from tycoon_core.errors import Unavailable
from tycoon_core.service import logs
from tycoon_core.service.redis_urls import REPLY_S
from tycoon_core.service.tasks import Changes
from tycoon_core.service.vault import RETRY_S, SEE_STATUS, Deposed, Leader, Vault

_CALL_S = 0.25
_MISSED_CALLS = 10
"""After so many, a leader that Redis still takes to be connected counts as gone."""
_SUSPECT_CALLS = 3
_CHECK_S = 1
_LONE_CHECK_S = 5
_CUT_OFF_S = 1.5
_FORGET_S = 60


class _Call(msgspec.Struct, tag="tycoon.call.v1"):
    process: str
    urls: dict[str, str]


class _Answer(msgspec.Struct, tag="tycoon.answer.v1"):
    heads: str


class Seat:
    """`urls` are this head's. `heads` spells all that are known, the leader first."""

    def __init__(self, vault: Vault, service: str, urls: dict[str, str], *, is_first_head: bool) -> None:
        self._vault = vault
        self._service = service
        self._urls = urls
        self._is_first_head = is_first_head
        self._headers: dict[str, str] = {}
        self.heads = ""
        self._standbys: dict[str, tuple[float, dict[str, str]]] = {}
        self._changes = Changes()
        self._leads = self._is_subscribed = self._has_lost_redis = False
        self._missed = 0
        self._trouble: Unavailable | None = None
        self.has_stood_by = False

    def excuse(self) -> Unavailable:
        """Why this process does not serve."""
        this, known = f"This {self._service}", heads.urls_of(self._service, self.heads)
        if not self._is_subscribed:
            return Unavailable(f"{this} cannot reach Redis.", SEE_STATUS)
        if self._trouble:
            return self._trouble
        if known and self._missed < _SUSPECT_CALLS:
            return Unavailable(f"{this} is a standby.", f"The one at {known[0]} leads.", code=heads.STANDBY)
        return Unavailable(f"{this} is trying to take over.", "Try again shortly.", code=heads.TAKING_OVER)

    def tell(self, headers: dict[str, str]) -> None:
        """Keep these headers up to date, now that this process leads."""
        self._headers = headers
        self._announce()

    async def take(self) -> None:
        """Return once this process leads."""
        seen = None
        while True:
            await self._changes.until(lambda: self._is_subscribed, None)
            try:
                fence = await self._vault.ask("GET", self._vault.key("fence")) or b""
                leader = Leader.of(fence)
                if fence != seen:
                    seen, self._missed = fence, 0
                self._missed += 1
                listens = await self._send(leader.process, _Call(self._vault.me.process, self._urls))
                # After a fault of Redis's, the leader may just be slower to come back than this process.
                is_gone = self._missed > _MISSED_CALLS or not (listens or self._has_lost_redis)
                if (is_gone or leader.process == self._vault.me.process) and await self._vault.take_over(
                    fence
                ):
                    break
                if listens and not self.has_stood_by:
                    self.has_stood_by = True
                    logs.event("standing_by", "Standing by.")
                self._trouble = None
            except Unavailable as trouble:
                self._trouble = trouble
            await asyncio.sleep(_CALL_S)
        if self.has_stood_by:
            logs.event("takeover", "Taking over.", term=self._vault.me.term)
        self._leads = True

    async def listen(self) -> None:
        """For as long as the process stands by or leads. Raises Deposed when it must cease to lead."""
        away_since = None
        while True:
            with contextlib.suppress(RedisError, Unavailable, TimeoutError):
                await self._attend()
            now = time.monotonic()
            if self._is_subscribed or away_since is None:
                away_since = now
            self._is_subscribed, self._has_lost_redis, self._missed = False, True, 0
            self._vault.away.set()
            if self._leads and self._standbys and now - away_since > _CUT_OFF_S:
                raise Deposed("Redis is out of reach, and a standby may have taken over.")
            await asyncio.sleep(RETRY_S)

    async def _attend(self) -> None:
        """Returns if the subscription is not at the server that now answers."""
        channel, checked_at = self._channel(self._vault.me.process), 0.0
        async with self._vault.client.pubsub() as inbox:
            async with asyncio.timeout(self._patience_s()):
                await inbox.subscribe(channel)
                await inbox.get_message(timeout=None)
            while True:
                every_s = _CHECK_S if self._standbys or not self._leads else _LONE_CHECK_S
                if time.monotonic() - checked_at >= every_s:
                    async with asyncio.timeout(self._patience_s()):
                        if not await self._check(channel):
                            return
                    checked_at = time.monotonic()
                    self._is_subscribed = True
                    self._vault.away.clear()
                    self._changes.notify()
                message = await inbox.get_message(ignore_subscribe_messages=True, timeout=every_s)
                if message:
                    async with asyncio.timeout(self._patience_s()):
                        await self._receive(message["data"])

    def _patience_s(self) -> float:
        """With nobody to take over, there is no reason to give up on a slow Redis early."""
        return 2 * _CHECK_S if self._leads and self._standbys else REPLY_S

    async def _check(self, channel: str) -> bool:
        if self._leads:
            await self._vault.check_leads()
            self._forget_silent()
        [(_, subscribers)] = await self._vault.client.pubsub_numsub(channel)
        return bool(subscribers)

    async def _receive(self, data: bytes) -> None:
        try:
            message = msgspec.msgpack.decode(data, type=_Call | _Answer)
        except ValueError:
            return
        if isinstance(message, _Answer):
            if not self._leads:
                self._missed, self._has_lost_redis, self.heads = 0, False, message.heads
        elif self._leads:
            self._standbys[heads.spell([message.urls])] = time.monotonic(), message.urls
            self._announce()
            await self._send(message.process, _Answer(self.heads))

    def _forget_silent(self) -> None:
        if silent := [name for name, (at, _) in self._standbys.items() if time.monotonic() - at > _FORGET_S]:
            for name in silent:
                del self._standbys[name]
            self._announce()

    def spell_all(self) -> str:
        return heads.spell([self._urls, *(urls for _, urls in self._standbys.values())])

    def _announce(self) -> None:
        """Everyone knows the first head, and by saying nothing it lets them keep a standby that is away."""
        self.heads = self.spell_all() if self._standbys or not self._is_first_head else ""
        self._headers.pop(heads.HEADER, None)
        if self.heads:
            self._headers[heads.HEADER] = self.heads

    async def _send(self, process: str, message: _Call | _Answer) -> bool:
        """Whether that process is connected, as far as Redis knows."""
        return bool(await self._vault.ask("PUBLISH", self._channel(process), msgspec.msgpack.encode(message)))

    def _channel(self, process: str) -> str:
        return self._vault.key(f"calls:{process}")
