"""Typed messages over a WebSocket. Sending never waits, so a decision and its message cannot be parted."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from tycoon_core.errors import InvalidInput

HEARTBEAT_S = 10
"""A peer that has been quiet this long is pinged, and dropped if half as long again brings no answer."""
MAX_FRAME_BYTES = 64 << 20
_BATCH = 4
_MAX_BACKLOG = 100_000


class Channel:
    """Each frame is a list of messages. A peer that falls too far behind is dropped, and reconciles."""

    def __init__(
        self, socket: web.WebSocketResponse | aiohttp.ClientWebSocketResponse, incoming: Any
    ) -> None:
        self._socket = socket
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self._outbox: list[msgspec.Struct] = []
        self._wake = asyncio.Event()
        self._closing = False

    def send(self, message: msgspec.Struct) -> None:
        if len(self._outbox) < _MAX_BACKLOG:
            self._outbox.append(message)
            self._wake.set()
        else:
            self.close()

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    async def run(self, receive: Callable[[Any], None]) -> None:
        """Hand each message to `receive` until either side closes."""
        sender = asyncio.create_task(self._drain())
        try:
            async for frame in self._socket:
                if frame.type is not aiohttp.WSMsgType.BINARY or self._closing:
                    break
                try:
                    messages = self._decoder.decode(frame.data)
                except (ValueError, RecursionError) as error:
                    raise InvalidInput(f"It sent a malformed frame: {str(error)[:300]}.") from None
                for message in messages:
                    receive(message)
        finally:
            sender.cancel()

    async def _drain(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while not self._closing:
                    await self._wake.wait()
                    self._wake.clear()
                    outbox, self._outbox = self._outbox, []
                    # Small batches keep a frame within bounds even if each message is the largest job.
                    for start in range(0, len(outbox), _BATCH):
                        await self._socket.send_bytes(msgspec.msgpack.encode(outbox[start : start + _BATCH]))
        finally:
            await self._socket.close()
