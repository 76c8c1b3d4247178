"""This machine's addresses: where its services listen, and by which one others reach it."""

import contextlib
import fcntl
import ipaddress
import os
import re
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

from tycoon_core.errors import Conflict, InvalidInput

EVERYWHERE = "*"
_LOOPBACK = "127.0.0.1"
_WILDCARDS = (EVERYWHERE, "0.0.0.0", "::")
_DNS_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*(?!\d+$)[a-z0-9_-]{1,63}")
_SIOCGIFADDR = 0x8915
_IPV6_GLOBAL_SCOPE = "00"


def parse_address(text: str, option: str) -> str:
    """An IP address or a DNS name, in its usual spelling."""
    address = text.strip().lower().removeprefix("[").removesuffix("]").removesuffix(".")
    with contextlib.suppress(ValueError):
        if "%" not in address:  # A zone means nothing to another machine.
            return str(ipaddress.ip_address(address))
    if not _DNS_NAME.fullmatch(address):
        raise InvalidInput(
            f"{option} takes an IP address or a DNS name, not {text[:80]!r}.",
            "Write it like 10.0.0.5, fd00::5 or head.lab.example. The port goes in --port.",
        )
    return address


def is_wildcard(address: str) -> bool:
    return address in _WILDCARDS


def is_loopback(listen: str) -> bool:
    return ipaddress.ip_address(_resolve(listen)).is_loopback


def _resolve(listen: str) -> str:
    if listen == EVERYWHERE:
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    try:
        return str(socket.getaddrinfo(listen, None, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror as error:
        raise InvalidInput(
            f"The name {listen} has no address here: {error.strerror}.",
            f"Give --listen one of this machine's addresses, with --advertise {listen}.",
        ) from None


def _bind_one(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")


def bind(listen: str, port: int) -> list[socket.socket]:
    """Sockets that take one port on `listen` and on loopback. Port 0 picks a free one."""
    address = _resolve(listen or _LOOPBACK)
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(_bind_one(address, port))]
        if address != _LOOPBACK and not is_wildcard(address):
            sockets.append(stack.enter_context(_bind_one(_LOOPBACK, sockets[0].getsockname()[1])))
        stack.pop_all()
    return sockets


def check_listenable(listen: str) -> None:
    try:
        _bind_one(_resolve(listen), 0).close()
    except OSError as error:
        raise Conflict(
            f"This machine cannot listen on {listen}: {os.strerror(error.errno or 0)}.",
            f"Its addresses are {', '.join(own_addresses()) or 'only loopback'}. "
            "Give --listen one of those, or none; --advertise takes the name that others use.",
            code="bad_address",
        ) from None


def own_addresses() -> list[str]:
    """Those that other machines might reach: IPv4 before IPv6, and the default route's interface first."""
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    defaults = sorted((int(fields[6]), fields[0]) for fields in routes if not int(fields[7], 16))
    names = [name for _, name in (*defaults, *socket.if_nameindex())]
    found = []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for name in names:
            with contextlib.suppress(OSError):  # The interface has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                found.append(socket.inet_ntoa(reply[20:24]))
    with contextlib.suppress(FileNotFoundError):
        for fields in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if fields[3] == _IPV6_GLOBAL_SCOPE:
                found.append(str(ipaddress.IPv6Address(int(fields[0], 16))))
    return [address for address in dict.fromkeys(found) if not ipaddress.ip_address(address).is_loopback]


def address_towards(url: str) -> str | None:
    """This machine's end of a connection to `url`, if the service there answers."""
    target = urlsplit(url)
    with (
        contextlib.suppress(OSError),
        socket.create_connection((target.hostname, target.port or 443), 5) as connection,
    ):
        return str(connection.getsockname()[0])
    return None


def default_address(listen: str, head_url: str | None) -> str:
    """What to advertise when nobody has said."""
    if not is_wildcard(listen):
        return listen
    candidates = [head_url and address_towards(head_url), *own_addresses()]
    for address in candidates:
        if address and not (listen == "0.0.0.0" and ":" in address):
            return address
    raise Conflict(
        "This machine has no address that others could reach.",
        "Name one with --advertise.",
        code="bad_address",
    )


def aliases(listen: str, address: str) -> list[str]:
    """Every name by which curl might reach a head that listens there."""
    hostname = socket.gethostname().lower()
    names = [hostname, hostname.partition(".")[0]] if _DNS_NAME.fullmatch(hostname) else []
    return [
        address,
        *(own_addresses() if is_wildcard(listen) else [listen]),
        *names,
        "localhost",
        _LOOPBACK,
        "::1",
    ]
