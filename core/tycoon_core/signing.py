"""Ed25519 over exact bytes. The signed bytes name their own type and version.

A valid signature says who wrote a message, never that they may ask for it.
"""

import base64
import os
from typing import Self, TypeVar

import msgspec
from nacl.bindings import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import BadSignatureError

from tycoon_core.errors import Forbidden

KEY_BYTES = 32
SIGNATURE_BYTES = 64


class Signable(msgspec.Struct, frozen=True, tag_field="type"):
    """Subclasses set a tag such as `tycoon.voucher.v1`, so one can never pass for another."""


class Signed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A msgpack payload and the Ed25519 signature of exactly those bytes."""

    payload: bytes
    signature: bytes


class _Typed(msgspec.Struct):
    """msgspec checks a tag that is there, but does not miss one that is not."""

    type: str


S = TypeVar("S", bound=Signable)


class Key:
    """A private key."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.public, self._pair = crypto_sign_seed_keypair(secret)

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(KEY_BYTES))

    def sign(self, message: Signable) -> Signed:
        payload = msgspec.msgpack.encode(message)
        return Signed(payload, crypto_sign(payload, self._pair)[:SIGNATURE_BYTES])


def peek(signed: Signed, kind: type[S]) -> S:
    """Read a message without checking who signed it: to learn whose key to check it with."""
    try:
        msgspec.msgpack.decode(signed.payload, type=_Typed)
        return msgspec.msgpack.decode(signed.payload, type=kind)
    except (ValueError, RecursionError) as error:
        raise Forbidden(f"This is not a {kind.__name__.lower()}: {error}.", code="malformed") from None


def verify(signed: Signed, kind: type[S], public_key: bytes) -> S:
    try:
        # libsodium takes both lengths on trust, and the signature and the payload in one piece.
        if (len(signed.signature), len(public_key)) != (SIGNATURE_BYTES, KEY_BYTES):
            raise BadSignatureError
        crypto_sign_open(signed.signature + signed.payload, public_key)
    except BadSignatureError:
        raise Forbidden(
            f"The {kind.__name__.lower()}'s signature is wrong: it was forged or altered.",
            code="bad_signature",
        ) from None
    return peek(signed, kind)


def to_text(signed: Signed) -> str:
    return base64.urlsafe_b64encode(signed.signature + signed.payload).decode()


def from_text(text: str) -> Signed:
    try:
        data = base64.b64decode(text, altchars=b"-_", validate=True)
    except ValueError:
        raise Forbidden("The token is not URL-safe base64.", code="malformed") from None
    return Signed(data[SIGNATURE_BYTES:], data[:SIGNATURE_BYTES])
