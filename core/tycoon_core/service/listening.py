"""A service's sockets. Plain HTTP is spoken only from loopback to loopback; all else is TLS.

One port serves both, so a cluster can start to listen without changing an address that anyone has saved.
"""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tycoon_core.service.connections import Connection, Pool, Request, capacity
from tycoon_core.service.tasks import Supervisor
from tycoon_core.tls import Credentials

_BACKLOG = 4096
_GREETING_S = 30
_ACCEPTS_AT_ONCE = 16
_NO_DESCRIPTOR_S = 0.1
_CLOSE_S = 2
_UNSENT_BYTES = 256 << 10
_TLS_HANDSHAKE = b"\x16"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Anyone can send what is not HTTP, and must not be able to fill the log that way."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


_log = logging.getLogger(__name__)
_log.addFilter(_is_our_fault)
_HTTP_OPTIONS: dict[str, Any] = {
    "access_log": None,
    "logger": _log,
    "auto_decompress": False,
    "max_headers": 48,
    "read_bufsize": 1 << 16,
}


class Listener:
    """Without credentials the sockets must be on loopback. `ca` is published for those who hold its hash."""

    def __init__(
        self, sockets: Sequence[socket.socket], credentials: Credentials | None = None, ca: str | None = None
    ) -> None:
        self.ca = ca
        self.headers: dict[str, str] = {}
        """Sent with every reply but a WebSocket's."""
        self._sockets = sockets
        self._context = _server_context(credentials) if credentials else None

    @functools.cached_property
    def _pool(self) -> Pool:
        """By the first connection, the service has raised its limit on descriptors."""
        return Pool(capacity())

    async def serve(
        self,
        answer: Callable[[Any], Awaitable[web.StreamResponse]],
        end_calls: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`answer` gets each `Request`. In the end, `end_calls` is awaited once no more can begin."""
        make_request = functools.partial(Request, loop=asyncio.get_running_loop())
        server, tasks = web.Server(answer, request_factory=make_request, **_HTTP_OPTIONS), Supervisor()
        for listener in self._sockets[1:]:
            tasks.start(self._accept(listener, server, tasks))
        try:
            await tasks.watch(self._accept(self._sockets[0], server, tasks))
        finally:
            await asyncio.sleep(0)  # Requests that have just been read begin.
            server.pre_shutdown()
            if end_calls:
                await end_calls()
            await server.shutdown(_CLOSE_S)

    async def _accept(self, listener: socket.socket, server: web.Server, tasks: Supervisor) -> None:
        listener.setblocking(False)
        # Or the kernel would keep megabytes for each reader that has stalled.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        listener.listen(_BACKLOG)
        while True:
            await _readable(listener)
            try:
                for _ in range(_ACCEPTS_AT_ONCE):
                    tasks.start(self._greet(listener.accept()[0], server))
            except (BlockingIOError, ConnectionError):
                continue
            except OSError:
                await asyncio.sleep(_NO_DESCRIPTOR_S)

    async def _greet(self, accepted: socket.socket, server: web.Server) -> None:
        task = asyncio.current_task()
        assert task
        connection, is_open = Connection(self._pool, server(), task.cancel), False
        self._pool.add(connection)
        try:
            with accepted, contextlib.suppress(OSError):
                first = await _first_byte(accepted)
                context = self._context if first == _TLS_HANDSHAKE else None
                if first and (context or _is_on_loopback(accepted)):
                    await asyncio.get_running_loop().connect_accepted_socket(
                        lambda: connection,
                        socket.socket(fileno=accepted.detach()),
                        ssl=context,
                        ssl_handshake_timeout=_GREETING_S if context else None,
                    )
                    is_open = True
        finally:
            if not is_open:
                self._pool.remove(connection)


async def _first_byte(accepted: socket.socket) -> bytes:
    flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
    with contextlib.suppress(BlockingIOError):
        return accepted.recv(1, flags)
    async with asyncio.timeout(_GREETING_S):
        await _readable(accepted)
    return accepted.recv(1, flags)


async def _readable(watched: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(watched.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(watched.fileno())


def _is_on_loopback(connection: socket.socket) -> bool:
    ends = connection.getsockname()[0], connection.getpeername()[0]
    # A dual-stack socket shows IPv4 addresses in their mapped form.
    return all(end == "::1" or end.removeprefix("::ffff:").startswith("127.") for end in ends)


def _server_context(credentials: Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The ssl module loads keys only from a path, and this one is not on any disk.
    with open(os.memfd_create("credentials"), "w") as file:
        print(credentials.certificate, credentials.private_key, file=file, sep="", flush=True)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
