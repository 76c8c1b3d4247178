"""A service's sockets. Plain HTTP is spoken only from loopback to loopback; all else is TLS.

One port serves both, so a cluster can start to listen without changing an address that anyone has saved.
"""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Sequence

from aiohttp import web

from tycoon_core.service.tasks import Supervisor
from tycoon_core.tls import Credentials

_BACKLOG = 1024
_GREETING_S = 30
_MAX_GREETINGS = 512
_NO_DESCRIPTOR_S = 0.1
_TLS_HANDSHAKE = b"\x16"


class Listener:
    """Without credentials the sockets must be on loopback. `ca` is published for those who hold its hash."""

    def __init__(
        self, sockets: Sequence[socket.socket], credentials: Credentials | None = None, ca: str | None = None
    ) -> None:
        self.ca = ca
        self.headers: dict[str, str] = {}
        """Sent with every reply."""
        self._sockets = sockets
        self._context = _server_context(credentials) if credentials else None
        self._greetings: dict[socket.socket, None] = {}

    async def serve(self, runner: web.AppRunner) -> None:
        if self._context is None:
            for listener in self._sockets:
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            await asyncio.Event().wait()
        else:
            tasks = Supervisor()
            for listener in self._sockets[1:]:
                tasks.start(self._accept(listener, runner, tasks))
            await tasks.watch(self._accept(self._sockets[0], runner, tasks))

    async def _accept(self, listener: socket.socket, runner: web.AppRunner, tasks: Supervisor) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        while True:
            await _readable(listener)
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                continue
            except OSError:
                await asyncio.sleep(_NO_DESCRIPTOR_S)
                continue
            if len(self._greetings) >= _MAX_GREETINGS:  # Silent callers must not keep others out.
                oldest = next(iter(self._greetings))
                del self._greetings[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._greetings[connection] = None
            tasks.start(self._greet(connection, runner))

    async def _greet(self, connection: socket.socket, runner: web.AppRunner) -> None:
        assert runner.server
        with connection, contextlib.suppress(OSError):
            try:
                async with asyncio.timeout(_GREETING_S):
                    await _readable(connection)
                first = connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            finally:
                self._greetings.pop(connection, None)
            is_tls = first == _TLS_HANDSHAKE
            if first and (is_tls or _is_on_loopback(connection)):
                await asyncio.get_running_loop().connect_accepted_socket(
                    runner.server,
                    socket.socket(fileno=connection.detach()),
                    ssl=self._context if is_tls else None,
                    ssl_handshake_timeout=_GREETING_S if is_tls else None,
                )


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
