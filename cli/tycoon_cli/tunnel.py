"""Carries a browser's connections from this machine's loopback to the broker.

A browser does not know the cluster's CA. This only wraps bytes in TLS, so it lends nobody the key.
"""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from tycoon.async_transport import AsyncTransport, tls_options
from tycoon.operations import Operations
from tycoon.session import Session
from tycoon_core import routes
from tycoon_core.errors import TycoonError
from tycoon_core.tokens import BROKER

_CHUNK_BYTES = 1 << 16
_CONNECT_S = 5


def serve(operations: Operations, port: int, on_listening: Callable[[str], None]) -> None:
    """Until it is interrupted. `on_listening` is given its URL."""

    async def run() -> None:
        transport = AsyncTransport(operations.own_ports())
        try:
            carry = partial(_carry, operations.session, transport)
            server = await asyncio.start_server(carry, "127.0.0.1", port)
            on_listening(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            await asyncio.Event().wait()
        finally:
            await transport.close()

    asyncio.run(run())


async def _carry(
    session: Session, transport: AsyncTransport, asked: asyncio.StreamReader, to_browser: asyncio.StreamWriter
) -> None:
    with contextlib.closing(to_browser), contextlib.suppress(OSError, TycoonError, asyncio.CancelledError):
        await transport.run(session.call(BROKER, routes.HEALTH))  # Another head may lead by now.
        address = urlsplit(url := session.candidates(BROKER)[0])
        async with asyncio.timeout(_CONNECT_S):
            answered, to_broker = await asyncio.open_connection(
                address.hostname, address.port or 443, **tls_options(session.peer(BROKER, url))
            )
        await asyncio.gather(_copy(asked, to_broker), _copy(answered, to_browser))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
