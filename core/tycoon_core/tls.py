"""Whom a connection must reach. A service is verified by its role in the cluster, never by its address.

A host's certificate names only that host's role, so it cannot pass for any other service, here or to a
client that checks addresses.
"""

import functools
import re
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from tycoon_core.tokens import BANK, BROKER, host_principal

if TYPE_CHECKING:
    import ssl

ROLE_DOMAIN = "tycoon.invalid"
"""`.invalid` is reserved, so no machine's real name can be a role's."""
_PLAIN_LABEL = r"[a-z0-9][a-z0-9-]{0,62}"


class Peer(NamedTuple):
    """The cluster's CA in PEM, and the name that it must have certified."""

    ca: str
    name: str


class Credentials(msgspec.Struct, frozen=True):
    """A certificate and its private key, in PEM."""

    certificate: str
    private_key: str


def is_secure(url: str) -> bool:
    return url.startswith("https://")


def role_name(audience: str) -> str:
    if audience in (BANK, BROKER):
        return f"{audience}.{ROLE_DOMAIN}"
    host = audience.removeprefix(host_principal(""))
    if re.fullmatch(_PLAIN_LABEL, host):
        return f"{host}.host.{ROLE_DOMAIN}"
    # DNS names ignore case and take fewer characters than hosts' names do.
    return f"{fingerprint(host.encode()).hex()[:32]}.hashed.{ROLE_DOMAIN}"


def fingerprint(data: bytes) -> bytes:
    import hashlib  # Like ssl below, it loads OpenSSL, which commands on a loopback cluster do without.

    return hashlib.sha256(data).digest()


@functools.lru_cache(maxsize=4096)
def client_context(peer: Peer) -> "ssl.SSLContext":
    """One for each role: older aiohttp pools connections by context, but not by the name it verified."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.hostname_checks_common_name = False
    context.load_verify_locations(cadata=peer.ca)
    return context
