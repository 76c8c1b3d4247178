"""The cluster's certificate authority. Keys and certificates travel as PEM text.

Certificates are valid at all times, so neither a wrong clock nor an old cluster breaks a connection. What a
holder may do is decided by its Ed25519 key, which can be revoked.
"""

import contextlib
import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tycoon_core.errors import InvalidInput
from tycoon_core.tls import Credentials, role_name

_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
"""The end is RFC 5280's way to say that there is none."""
_PEM = serialization.Encoding.PEM


def new_key() -> str:
    """P-256, since browsers and some builds of curl take no Ed25519 certificates."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def public_half(private_key: str) -> str:
    key = _load(private_key).public_key()
    return key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def new_authority(cluster: str) -> Credentials:
    private_key, name = new_key(), _subject(f"Tycoon cluster {cluster}")
    draft = _draft(name, name, _load(private_key).public_key(), is_authority=True)
    return Credentials(_sign(draft, private_key), private_key)


def certify(authority: Credentials, audience: str, public_key: str, addresses: Iterable[str] = ()) -> str:
    """`addresses` are for clients such as curl. Only the head's own services may be given any."""
    issuer = x509.load_pem_x509_certificate(authority.certificate.encode()).subject
    names = [_general_name(name) for name in dict.fromkeys([role_name(audience), *addresses])]
    draft = (
        _draft(_subject("Tycoon service"), issuer, _load_public(public_key), is_authority=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return _sign(draft, authority.private_key)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(_ALWAYS[0])
        .not_valid_after(_ALWAYS[1])
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _sign(draft: x509.CertificateBuilder, private_key: str) -> str:
    key = _load(private_key)
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    return draft.add_extension(signer, critical=False).sign(key, hashes.SHA256()).public_bytes(_PEM).decode()


def _subject(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _load(private_key: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(private_key.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _load_public(text: str) -> ec.EllipticCurvePublicKey:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(text.encode())
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1):
            return key
    raise InvalidInput("A host's TLS key must be a P-256 public key in PEM.")
