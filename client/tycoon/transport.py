"""Carries out steps over blocking, kept-alive connections. Safe to share between threads.

http.client is not used: it takes a fifth of a command's time to import, and sends each request in two writes.
"""

import os
import socket
import time
from collections import defaultdict
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httptools

from tycoon.session import NoResponse, Pause, Request, Response, Steps
from tycoon_core import loopback, tls

T = TypeVar("T")
_CONNECT_S = 5
_READ_BYTES = 65536


class _Reply:
    """Takes httptools' callbacks for one response."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._complete = False
        self._headers: dict[str, str] = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").title()] = value.decode("latin-1")

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = True

    def read(self, connection: socket.socket) -> Response:
        parser = httptools.HttpResponseParser(self)
        while not self._complete:
            if not (data := connection.recv(_READ_BYTES)):
                raise ConnectionError("the connection was closed")
            try:
                parser.feed_data(data)
            except httptools.HttpParserUpgrade:
                raise ConnectionError("it switched to another protocol") from None
        return Response(parser.get_status_code(), b"".join(self._chunks), self._headers)


def _connect(request: Request, ports: loopback.Ports) -> socket.socket:
    address, peer = urlsplit(request.url), request.peer
    ports.check(address.hostname, address.port or 0)
    # A name that is passed as text has the IDNA codec imported, which takes a millisecond.
    host: Any = name.encode() if (name := address.hostname or "").isascii() else name
    connection = socket.create_connection(
        (host, address.port or (443 if peer else 80)), min(_CONNECT_S, request.timeout_s)
    )
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if peer is None:
        return connection
    with connection:  # Wrapping takes its descriptor over.
        connection.settimeout(request.timeout_s)
        return tls.client_context(peer).wrap_socket(connection, server_hostname=peer.name)


class Transport:
    def __init__(self, ports: loopback.Ports | None = None) -> None:
        self._ports = ports or loopback.Ports()
        # Keyed by process too: a forked child must not read its parent's replies.
        self._idle: defaultdict[tuple[int, str, tls.Peer | None], list[socket.socket]] = defaultdict(list)

    def run(self, steps: Steps[T]) -> T:
        answer: Response | NoResponse | None = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as done:
                result: T = done.value
                return result
            if isinstance(step, Pause):
                time.sleep(step.seconds)
                answer = None
            else:
                answer = self._exchange(step)

    def _exchange(self, request: Request) -> Response | NoResponse:
        idle, body = self._idle[os.getpid(), request.url, request.peer], request.body or b""
        head = f"{request.method} {request.path} HTTP/1.1\r\nHost: {request.url.split('/')[2]}\r\n"
        for name, value in request.headers.items():
            head += f"{name}: {value}\r\n"
        try:
            connection = idle.pop()
        except IndexError:
            try:
                connection = _connect(request, self._ports)
            except OSError as error:
                return NoResponse(error.strerror or str(error), sent=False)
        try:
            if connection.gettimeout() != request.timeout_s:  # Setting it is a system call.
                connection.settimeout(request.timeout_s)
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            response = _Reply().read(connection)
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError | httptools.HttpParserError):
                raise
            self.close()  # The other idle connections are most likely dead too.
            return NoResponse(getattr(error, "strerror", None) or str(error), sent=True)
        idle.append(connection)
        return response

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while True:
                try:
                    idle.pop().close()
                except IndexError:
                    break
