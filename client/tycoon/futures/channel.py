"""The connection between an executor and one worker. Nothing is unpickled until TLS has proved the peer.

The worker sends a `Hello`, is sent a `Setup`, and answers with the initializer's outcome. From then on it is
sent a list of calls and answers with one or two `Report`s, until it is sent the code to exit with.
"""

import contextlib
import os
import pickle
import select
import socket
import ssl
import sys
from typing import Any, NamedTuple

import cloudpickle
import msgspec

from tycoon.futures.pickling import Outcome, Parts
from tycoon_core import __version__
from tycoon_core.tls import Credentials

VERSIONS = (
    f"Python {sys.version_info.major}.{sys.version_info.minor}, Tycoon {__version__} "
    f"and cloudpickle {cloudpickle.__version__.partition('.')[0]}"
)
"""Both ends must agree on these, since functions travel as bytecode."""
BROKEN = (OSError, EOFError, pickle.UnpicklingError)
"""What a connection that ends raises, depending on where in a message that happens."""
_HANDSHAKE_S = 60
_PROBE_S = 10


class Briefing(msgspec.Struct):
    versions: str
    address: str
    port: int
    credentials: Credentials


class Hello(NamedTuple):
    task: int
    attempt: int
    host: str


class Setup(NamedTuple):
    path: list[str]
    initializer: Parts | None


class Report(NamedTuple):
    """The outcomes of a batch's next calls, and how many at its end are handed back unstarted."""

    outcomes: list[Outcome]
    returned: int
    elapsed_s: float


def tls_context(credentials: Credentials, *, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=credentials.certificate)
    with open(os.memfd_create("credentials"), "w", buffering=1) as file:
        file.write(credentials.certificate + credentials.private_key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class Channel:
    """For one thread, though any may `cut` it. It breaks once the other machine is silent for `silence_s`."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, silence_s: int) -> None:
        with connection:  # Wrapping takes its descriptor over.
            # The kernel answers probes, so a process that is busy or outbid is not taken for dead.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_NODELAY, 1),
                (socket.TCP_KEEPIDLE, _PROBE_S),
                (socket.TCP_KEEPINTVL, _PROBE_S),
                (socket.TCP_USER_TIMEOUT, silence_s * 1000),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            connection.settimeout(_HANDSHAKE_S)
            self._socket = context.wrap_socket(connection, context.protocol == ssl.PROTOCOL_TLS_SERVER)
        self._socket.settimeout(None)
        self._reader, self._writer = self._socket.makefile("rb"), self._socket.makefile("wb")

    def send(self, message: object) -> None:
        pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
        self._writer.flush()

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def has_ended(self, wait_s: float | None = 0, *, unless: int | None = None) -> bool:
        """Waits for the end, or until the descriptor `unless` can be read."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        if unless is not None:
            poller.register(unless, select.POLLIN)
        return any(ready != unless for ready, _ in poller.poll(None if wait_s is None else wait_s * 1000))

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            # SSLSocket's own method would drop TLS, and leave the other thread reading plain bytes.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()  # A forked child may hold the descriptor too.
        for part in (self._writer, self._reader, self._socket):
            with contextlib.suppress(OSError):
                part.close()
