"""Carries out steps on the running event loop."""

import asyncio
import socket
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from tycoon.session import NoResponse, Pause, Request, Response, Steps
from tycoon_core import loopback, tls

T = TypeVar("T")


def tls_options(peer: tls.Peer | None) -> dict[str, Any]:
    """For aiohttp's `request` and `ws_connect`."""
    return {"ssl": tls.client_context(peer), "server_hostname": peer.name} if peer else {}


class AsyncTransport:
    def __init__(self, ports: loopback.Ports | None = None) -> None:
        self._ports = ports or loopback.Ports()
        self._http: aiohttp.ClientSession | None = None

    @property
    def http(self) -> aiohttp.ClientSession:
        if self._http is None:
            # With a limit, calls that wait for jobs would hold every connection and delay a bid.
            connector = aiohttp.TCPConnector(limit=0, socket_factory=self._socket_for)
            self._http = aiohttp.ClientSession(connector=connector)
        return self._http

    def _socket_for(self, place: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = place
        self._ports.check(*address[:2])
        return socket.socket(family, kind, protocol)

    async def run(self, steps: Steps[T]) -> T:
        answer: Response | NoResponse | None = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as done:
                result: T = done.value
                return result
            answer = await (asyncio.sleep(step.seconds) if isinstance(step, Pause) else self._exchange(step))

    async def _exchange(self, request: Request) -> Response | NoResponse:
        try:
            async with self.http.request(
                request.method,
                URL(request.url + request.path, encoded=True),
                headers=request.headers,
                data=request.body,
                timeout=aiohttp.ClientTimeout(total=request.timeout_s),
                allow_redirects=False,
                **tls_options(request.peer),
            ) as reply:
                return Response(reply.status, await reply.read(), reply.headers)
        except aiohttp.ClientConnectorError as error:
            return NoResponse(error.os_error.strerror or str(error.os_error), sent=False)
        except (aiohttp.ClientError, TimeoutError) as error:
            return NoResponse(str(error) or "timed out", sent=True)

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()
            self._http = None
