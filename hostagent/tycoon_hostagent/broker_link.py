"""The host's end of its WebSocket: finds the broker that leads, and keeps trying for as long as it takes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import aiohttp

from tycoon.async_transport import tls_options
from tycoon_core import heads, routes
from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.service.channel import HEARTBEAT_S, MAX_FRAME_BYTES, Channel
from tycoon_core.service.tasks import Changes
from tycoon_core.tokens import BROKER
from tycoon_hostagent.parts import Parts

log = logging.getLogger(__name__)
_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 1
_REFUSED_PAUSE_S = 15
_HANDSHAKE_S = 30
_PROMPT_HANDSHAKE_S = 2
_CLOSE_S = 0.2


class BrokerLink:
    """`on_revoked`: the broker has given this host's jobs up, and nobody else can stop them."""

    def __init__(
        self,
        parts: Parts,
        hello: Callable[[], link.Hello],
        receive: Callable[[link.FromBroker], None],
        on_lost: Callable[[], None],
        on_revoked: Callable[[], None],
    ) -> None:
        self._parts, self._session = parts, parts.session
        self._hello, self._receive, self._on_lost, self._on_revoked = hello, receive, on_lost, on_revoked
        self._channel: Channel | None = None
        self._url = self._session.urls[BROKER]
        self._trouble: str | None = None
        self._is_summoned = False
        self._changes = Changes()
        self._session.heads.urls = parts.host.heads
        self._session.heads.on_change = lambda: parts.state.touch(parts.host)

    def send(self, message: link.FromHost) -> None:
        """Without a broker the message is dropped: the next Hello says all that matters."""
        if self._channel:
            self._channel.send(message)

    def drop(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def move(self, told: str) -> None:
        """To the first of these heads, which has taken over."""
        self.learn_heads(told)
        known = self._session.candidates(BROKER)
        if leader := next((url for url in heads.urls_of(BROKER, told)[:1] if url in known), None):
            self._session.heads.prefer(BROKER, leader)
        if not (self._channel and self._url == leader):
            self.drop()
            self._is_summoned = True
            self._changes.notify()

    def learn_heads(self, told: str) -> None:
        self._session.heads.learn(told, self._session.urls[BROKER])

    def set_clock(self, cluster_now: float) -> None:
        parts = self._parts
        self._session.clock_skew_s = parts.host.clock_skew_s = cluster_now - time.time()
        parts.state.touch(parts.host)

    async def run(self) -> None:
        pause_s, handshake_s = _FIRST_PAUSE_S, _PROMPT_HANDSHAKE_S
        while True:
            longest_pause_s, troubles, self._is_summoned = _LONGEST_PAUSE_S, list[str](), False
            for url in (urls := self._session.candidates(BROKER)):
                try:
                    began = time.monotonic()
                    await self._attend(url, handshake_s if len(urls) > 1 else _HANDSHAKE_S)
                    handshake_s, troubles = _PROMPT_HANDSHAKE_S, []
                    if time.monotonic() - began > _LONGEST_PAUSE_S:  # The broker may hang up on each Hello.
                        pause_s = _FIRST_PAUSE_S
                    break
                except aiohttp.WSServerHandshakeError as refusal:
                    troubles.append(await self._heed(url, refusal))
                    if refusal.status == HTTPStatus.UNAUTHORIZED:
                        longest_pause_s = _REFUSED_PAUSE_S
                except TimeoutError:
                    troubles.append("timed out")
                    handshake_s = min(handshake_s + 1, _HANDSHAKE_S)
                except aiohttp.ClientError as error:
                    troubles.append(str(error))
                if self._is_summoned:
                    break
            if troubles:
                self._note("; ".join(troubles))
            await self._changes.until(lambda: self._is_summoned, pause_s)
            pause_s = min(pause_s * 2, longest_pause_s)

    async def _attend(self, url: str, handshake_s: float) -> None:
        async with asyncio.timeout(handshake_s):
            websocket = await self._parts.transport.http.ws_connect(
                url + routes.LINK_PATH,
                headers=self._session.authorization(BROKER),
                protocols=[link.PROTOCOL],
                heartbeat=HEARTBEAT_S,
                max_msg_size=MAX_FRAME_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_S),
                **tls_options(self._session.peer(BROKER, url)),
            )
        async with websocket:
            self._note(None)
            self._session.heads.prefer(BROKER, url)
            self._url, self._channel = url, Channel(websocket, link.FromBroker)
            self._parts.linked_at = time.monotonic()
            self.send(self._hello())
            try:
                await self._channel.run(self._receive)
            finally:
                self._channel, self._parts.linked_at = None, math.inf
                self._on_lost()

    async def _heed(self, url: str, refusal: aiohttp.WSServerHandshakeError) -> str:
        """aiohttp drops the body of a refused handshake, but a plain call is refused for the same reason."""
        if refusal.status == HTTPStatus.UNAUTHORIZED and (told := heads.told_time(refusal.headers or {})):
            self.set_clock(told)
        trouble = f"it refused with status {refusal.status}."
        # A broker that was only starting may answer by now, and could not list every host for every host.
        route: routes.Route[Any] = routes.HEALTH if refusal.status >= 500 else routes.HOSTS
        try:
            await self._parts.transport.run(self._session.call_at(url, BROKER, route, _PROMPT_HANDSHAKE_S))
        except TycoonError as error:
            if error.code == "revoked":
                self._on_revoked()
            return f"{trouble} {error}"
        return trouble

    def _note(self, trouble: str | None) -> None:
        """Only changes are logged, since an outage may last for days."""
        if trouble == self._trouble:
            return
        self._trouble = trouble
        if trouble:
            log.warning("No link to the broker: %s", trouble)
        else:
            log.info("The link to the broker is back.")
