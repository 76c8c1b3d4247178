"""Trades an invitation for a place in its cluster.

The secret is sent only to a bank that the invitation's own CA vouches for. The new keys are made here and
saved first, so that after a lost reply the same command asks the same again.
"""

import contextlib
import http.client
import ssl
from urllib.parse import urlsplit

from tycoon.home import Home
from tycoon.session import Session
from tycoon.transport import Transport
from tycoon_core import certificates, routes, tickets, tls
from tycoon_core.errors import Conflict, InvalidInput, Unavailable
from tycoon_core.files import Document, read_document, write_document
from tycoon_core.messages.invitations import Kind, Redemption, Succession, Welcome
from tycoon_core.signing import Key
from tycoon_core.tickets import Ticket
from tycoon_core.tokens import BANK, BROKER

_CONNECT_S = 10
_MAX_CA_BYTES = 16384
_PATIENCE_S = 5
_COMMANDS = {"person": "login", "host": "join"}


class NewKeys(Document, tag="tycoon.redemption.v1"):
    secret_key: bytes
    tls_key: str | None


class _GuestSession(Session):
    def __init__(self, ticket: Ticket, key: Key, ca: str | None) -> None:
        super().__init__(ticket.cluster, "", key, urls(ticket), ca)
        self._bearer = ""

    def authorization(self, audience: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._bearer}"} if self._bearer else {}

    def present(self, secret: bytes) -> None:
        self._bearer = secret.hex()


def read_ticket(text: str, kind: Kind, home: Home) -> Ticket:
    ticket = tickets.from_text(text)
    if ticket.kind != kind:
        raise InvalidInput(
            f"This invitation is for a {ticket.kind}, not a {kind}.",
            f"Use it with `tycoon {_COMMANDS[ticket.kind]}`.",
            code="wrong_invitation",
        )
    if home.addresses_path.exists() and home.addresses().cluster != ticket.cluster:
        raise Conflict(f"{home.path} belongs to another cluster.", "Set TYCOON_HOME to another folder.")
    return ticket


def urls(ticket: Ticket) -> dict[str, str]:
    return {BROKER: ticket.broker_url, BANK: ticket.bank_url}


def fetch_ca(ticket: Ticket) -> str | None:
    """Nothing is sent on this connection, and nothing believed but what matches the invitation's hash."""
    if ticket.ca_pin is None:
        return None
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    address = urlsplit(ticket.bank_url).netloc
    try:
        with contextlib.closing(
            http.client.HTTPSConnection(address, timeout=_CONNECT_S, context=unverified)
        ) as bank:
            bank.request("GET", routes.CA_PATH)
            ca = bank.getresponse().read(_MAX_CA_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(
            f"The bank at {ticket.bank_url} does not answer ({getattr(error, 'strerror', None) or error}).",
            "Check that the head is up with --listen, and that no firewall blocks that port.",
            code="unreachable",
        ) from None
    if tls.fingerprint(ca) != ticket.ca_pin:
        raise Conflict(
            f"What answers at {ticket.bank_url} is not the cluster that made this invitation.",
            "The invitation's secret was not sent. Ask the administrator whether the address has changed.",
            code="wrong_cluster",
        )
    return ca.decode()


def redeem(
    home: Home, ticket: Ticket, ca: str | None, name: str | None = None, earlier_key: Key | None = None
) -> tuple[Welcome, NewKeys]:
    """`name` and `earlier_key` are a host's. Call with the home held `exclusively`."""
    keys = _new_keys(home, ticket)
    key = Key(keys.secret_key)
    request = Redemption(
        public_key=key.public,
        name=name,
        tls_key=keys.tls_key and certificates.public_half(keys.tls_key),
        succession=earlier_key.sign(Succession(key.public)) if earlier_key else None,
    )
    session = _GuestSession(ticket, key, ca)
    with contextlib.closing(Transport()) as transport:
        if ca is None:
            _check_is_here(ticket, session, transport)
        session.present(ticket.secret)
        return transport.run(session.call(BANK, routes.REDEEM, request, patience_s=_PATIENCE_S)), keys


def _check_is_here(ticket: Ticket, session: Session, transport: Transport) -> None:
    with contextlib.suppress(Unavailable):
        if transport.run(session.call(BANK, routes.HEALTH)).cluster == ticket.cluster:
            return
    raise Unavailable(
        f"The invitation is for a cluster on loopback, which is not running here at {ticket.bank_url}.",
        "For other machines, its administrator runs `tycoon up --listen` and invites again.",
        code="unreachable",
    )


def _new_keys(home: Home, ticket: Ticket) -> NewKeys:
    folder = home.path / "redemptions"
    path = folder / f"{tls.fingerprint(ticket.secret).hex()[:16]}.json"
    if not path.exists():
        tls_key = certificates.new_key() if ticket.kind == "host" and ticket.ca_pin else None
        write_document(path, NewKeys(Key.generate().secret, tls_key))
    return read_document(path, NewKeys)
