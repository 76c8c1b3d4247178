"""Who holds a service's connections, and what they keep in its memory.

Nobody is turned away for lack of room. Whoever holds the most loses a connection instead, so neither silent
callers nor stalled readers can keep others out. Callers who have shown no key count as one.
"""

import asyncio
import resource
from collections import Counter, OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import cast

from aiohttp import web

STRANGERS = ""
MAX_CONNECTIONS = 20_000
MAX_BUFFERED_BYTES = 128 << 20
_LIGHT_BYTES = 16 << 10
_STALE_S = 10


def capacity() -> int:
    """Half of the descriptors are left for the service's own files and calls."""
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)


class Connection(asyncio.Protocol):
    """Stands between a transport and its HTTP protocol. `drop` ends it at once."""

    def __init__(self, pool: "Pool", http: asyncio.Protocol, drop: Callable[[], object]) -> None:
        self.holder = STRANGERS
        self.drop = drop
        self.counts_input = True
        """Not while a call reads it under limits of its own."""
        self.buffered_bytes = 0
        self.on_lost: Callable[[], object] | None = None
        self._pool = pool
        self._http = http

    def belongs_to(self, holder: str) -> None:
        self._pool.move(self, holder)

    def buffers(self, size_bytes: int) -> None:
        """A reply counts until the next one, since TLS does not tell when it has been sent."""
        self.buffered_bytes, before = size_bytes, self.buffered_bytes
        if size_bytes > _LIGHT_BYTES or before > _LIGHT_BYTES:
            self._pool.weigh(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.drop = cast(asyncio.Transport, transport).abort
        self._http.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._pool.remove(self)
        self._http.connection_lost(error)
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)
        if self.counts_input:
            self.buffers(self.buffered_bytes + len(data))

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


class Request(web.BaseRequest):
    """With the connection that it came by, and the parameters in its path."""

    connection: Connection
    match_info: dict[str, str]


def connection_of(request: web.BaseRequest) -> Connection | None:
    """None once it has been lost."""
    transport = request.transport
    return cast("Connection | None", transport and transport.get_protocol())


class Pool:
    def __init__(self, most: int, most_bytes: int = MAX_BUFFERED_BYTES) -> None:
        self._most = most
        self._most_bytes = most_bytes
        self._count = self._bytes = 0
        self._held: dict[str, OrderedDict[Connection, None]] = {}
        """The least recently used come first, and below, those that have been heavy for longest."""
        self._heavy: OrderedDict[Connection, tuple[int, float]] = OrderedDict()
        self._bytes_of: Counter[str] = Counter()

    def add(self, connection: Connection) -> None:
        if self._count >= self._most:
            most_held = max(self._held.values(), key=len)
            self._drop(next(iter(most_held)))
        self._enter(connection)

    def move(self, connection: Connection, holder: str) -> None:
        if connection not in self._held.get(connection.holder, ()):
            return
        if holder == connection.holder:
            self._held[holder].move_to_end(connection)
        else:
            self.remove(connection)
            connection.holder = holder
            self._enter(connection)
            self.weigh(connection)

    def remove(self, connection: Connection) -> None:
        if connection in self._held.get(connection.holder, ()):
            del self._held[connection.holder][connection]
            if not self._held[connection.holder]:
                del self._held[connection.holder]
            self._count -= 1
            self._lighten(connection)

    def weigh(self, connection: Connection) -> None:
        self._lighten(connection)
        holder, size, now = connection.holder, connection.buffered_bytes, monotonic()
        if size <= _LIGHT_BYTES or connection not in self._held.get(holder, ()):
            return
        self._heavy[connection] = size, now
        self._bytes_of[holder] += size
        self._bytes += size
        while self._bytes > self._most_bytes and len(self._heavy) > 1:
            oldest, (_, since) = next(iter(self._heavy.items()))
            if now - since < _STALE_S:
                ((heaviest, _),) = self._bytes_of.most_common(1)
                oldest = next(each for each in self._heavy if each.holder == heaviest)
            if oldest is connection:  # One reply may be of any size.
                return
            self._drop(oldest)

    def _enter(self, connection: Connection) -> None:
        self._held.setdefault(connection.holder, OrderedDict())[connection] = None
        self._count += 1

    def _lighten(self, connection: Connection) -> None:
        if weight := self._heavy.pop(connection, None):
            self._bytes_of[connection.holder] -= weight[0]
            self._bytes -= weight[0]

    def _drop(self, connection: Connection) -> None:
        self.remove(connection)
        connection.drop()
