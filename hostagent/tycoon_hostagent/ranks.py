"""What a host does for one rank of a gang: says if it could run it, and tells it where to meet the others."""

import contextlib
import fcntl
import random
import socket
import struct
from urllib.parse import urlsplit

from tycoon_core.messages import link
from tycoon_core.messages.terms import Terms
from tycoon_hostagent.keeper.spawning import refusal_of

_PORTS = range(20000, 30000)
"""Below those that Linux hands to outgoing connections, which could take a port before rank 0 does."""
_PORT_TRIES = 200
_SIOCGIFADDR = 0x8915


def answer(probe: link.Probe, unix_user: str, taken: set[int]) -> link.Ready | link.Declined:
    """It may block, on the name service."""
    if refusal := refusal_of(probe.owner, unix_user):
        return link.Declined(probe.key, refusal)
    for port in set(random.sample(_PORTS, _PORT_TRIES)) - taken:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return link.Ready(probe.key, port)
    return link.Declined(probe.key, f"The host has no free port from {_PORTS[0]} to {_PORTS[-1]}.")


def variables(terms: Terms) -> dict[bytes, bytes]:
    """Those of Tycoon, and those that torchrun and Lightning read."""
    if (meeting := terms.rendezvous) is None:
        return {}
    nodes, rank = len(meeting.hosts), terms.task
    named = {
        "TYCOON_RANK": rank,
        "TYCOON_NODES": nodes,
        "TYCOON_HOSTS": ",".join(meeting.hosts),
        "MASTER_ADDR": meeting.address,
        "MASTER_PORT": meeting.port,
        "NODE_RANK": rank,
        "PET_NNODES": nodes,
        "PET_NODE_RANK": rank,
        "PET_MASTER_ADDR": meeting.address,
        "PET_MASTER_PORT": meeting.port,
    }
    return {name.encode(): str(value).encode() for name, value in named.items()}


def defaults(terms: Terms, interface: str | None) -> dict[bytes, bytes]:
    """Left to itself, gloo listens where the machine's name points, and on Debian that is loopback."""
    if terms.rendezvous is None:
        return {}
    named = {b"PET_NPROC_PER_NODE": b"%d" % max(1, terms.gpus)}
    return named | ({b"GLOO_SOCKET_IFNAME": interface.encode()} if interface else {})


def interface_of(url: str) -> str | None:
    """The network interface that has the IPv4 address in a host's URL. It may block, on the name service."""
    with contextlib.suppress(OSError), socket.socket() as asking:
        wanted = socket.inet_aton(socket.gethostbyname(urlsplit(url).hostname or ""))
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(asking, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == wanted:
                    return name
    return None
