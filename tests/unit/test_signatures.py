"""Signatures are plain Ed25519, over exactly the payload."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tycoon_core.errors import Forbidden
from tycoon_core.messages.settlement import Claim
from tycoon_core.signing import Key, Signed, verify

KEY = Key.generate()
SIGNED = KEY.sign(Claim("v", {1: 2}, True))


def test_another_implementation_makes_the_same_key_and_signature():
    other = Ed25519PrivateKey.from_private_bytes(KEY.secret)
    assert (other.public_key().public_bytes_raw(), other.sign(SIGNED.payload)) == (
        KEY.public,
        SIGNED.signature,
    )


@pytest.mark.parametrize(
    ("signed", "public_key"),
    [
        (Signed(SIGNED.payload[1:], SIGNED.signature + SIGNED.payload[:1]), KEY.public),
        (Signed(SIGNED.signature[-1:] + SIGNED.payload, SIGNED.signature[:-1]), KEY.public),
        (SIGNED, KEY.public + b"x"),
        (SIGNED, b""),
    ],
    ids=["long signature", "short signature", "long key", "no key"],
)
def test_signature_or_key_of_another_length_is_refused(signed, public_key):
    with pytest.raises(Forbidden, match="signature is wrong"):
        verify(signed, Claim, public_key)
