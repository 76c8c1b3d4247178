"""An invitation as the text that people pass on: where the cluster is, how to know it, and a secret.

Only its letters and digits count, in either case, so it survives mail, chat and quoting.
"""

import base64
import contextlib
import re
import zlib

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.invitations import Kind

_VERSION = "1"
_TEXT = re.compile(r"tycoon(\d)(.*)")
_CHECK_BYTES = 4


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """`ca_pin` is the SHA-256 of the CA's file; a cluster on loopback has none. `name` is the invitee's."""

    kind: Kind
    name: str | None
    cluster: str
    broker_url: str
    bank_url: str
    ca_pin: bytes | None
    secret: bytes


def to_text(ticket: Ticket) -> str:
    data = msgspec.msgpack.encode(ticket)
    return f"tycoon{_VERSION}_{base64.b32encode(data + _checksum(data)).decode().rstrip('=').lower()}"


def from_text(text: str) -> Ticket:
    match = _TEXT.search(re.sub(r"[^a-z0-9]", "", text.lower()))
    if not match:
        raise InvalidInput(
            f"That is not an invitation: those start with tycoon{_VERSION}_.",
            "An administrator makes one with `tycoon invite`.",
            code="bad_invitation",
        )
    version, body = match.groups()
    if version != _VERSION:
        raise InvalidInput(
            "The invitation is mistyped, or was made by a newer Tycoon.",
            "Copy it again, or upgrade Tycoon.",
            code="bad_invitation",
        )
    with contextlib.suppress(ValueError):
        data = base64.b32decode(body + "=" * (-len(body) % 8), casefold=True)
        data, check = data[:-_CHECK_BYTES], data[-_CHECK_BYTES:]
        if check == _checksum(data):
            return msgspec.msgpack.decode(data, type=Ticket)
    raise InvalidInput(
        "The invitation is cut short or mistyped.", "Copy all of it again.", code="bad_invitation"
    )


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECK_BYTES)
