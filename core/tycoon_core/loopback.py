"""Whose process listens on a port of 127.0.0.1.

Plain HTTP does not say who answers, and any user of the machine can take the port of a service that is down.
A false broker could have an agent run anything, so a head's own processes ask the kernel before they connect.
"""

import contextlib
import errno
import functools
import os
import socket
import struct
from collections.abc import Callable, Iterable
from itertools import islice, takewhile

_PREFIX = "http://127.0.0.1:"
_ADDRESS = socket.inet_aton("127.0.0.1")
_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_UID_AT = 80
"""In netlink's reply, as sock_diag(7) lays it out."""
_LISTENING = "0A"


class Ports:
    """Of plain URLs at which only root, this user and the owner of `home` may listen."""

    def __init__(self, urls: Callable[[], Iterable[str]] = tuple, home: str | os.PathLike[str] = ".") -> None:
        self._urls = urls
        self._home = home

    def check(self, address: object, port: int) -> None:
        """Raises OSError, as connecting would."""
        if address != "127.0.0.1" or f"{_PREFIX}{port}" not in self._urls():
            return
        if not (uids := _ask_netlink(port) or (set() if _netlink_tells() else _read_tables(port))):
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        if (others := uids - {0, os.geteuid()}) and (others := others - {os.stat(self._home).st_uid}):
            raise PermissionError(errno.EACCES, f"another Unix user, uid {min(others)}, has its port")


@functools.cache
def _netlink_tells() -> bool:
    """It says the same of a port that is free as when the kernel lacks the module."""
    with socket.create_server(("127.0.0.1", 0)) as own:
        return bool(_ask_netlink(own.getsockname()[1]))


def _ask_netlink(port: int) -> set[int]:
    """It finds the socket that a connection would reach."""
    ends = struct.pack("!HH16s16sI", port, 0, _ADDRESS, _ADDRESS, 0) + b"\xff" * 8
    query = struct.pack("=BBxxi", socket.AF_INET, socket.IPPROTO_TCP, -1) + ends
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel,
    ):
        kernel.send(struct.pack("=IHHII", 16 + len(query), _BY_FAMILY, _REQUEST, 0, 0) + query)
        reply = kernel.recv(4096)
        if struct.unpack_from("=4xH", reply) == (_BY_FAMILY,):
            return set(struct.unpack_from("=I", reply, _UID_AT))
    return set()


def _read_tables(port: int) -> set[int]:
    """All who listen on this port at any address. It takes a thousand times as long as netlink."""
    uids = set[int]()
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
            # Listeners come first.
            rows = takewhile(lambda row: row[3] == _LISTENING, map(str.split, islice(table, 1, None)))
            uids |= {int(row[7]) for row in rows if row[1].endswith(f":{port:04X}")}
    return uids
