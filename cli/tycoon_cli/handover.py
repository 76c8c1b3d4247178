"""Carries an account from one home to another. An import adds to a home and never replaces a key."""

from tycoon.home import Addresses, Home, Identity
from tycoon_cli.cluster import settings
from tycoon_core.errors import Conflict, InvalidInput
from tycoon_core.files import Document
from tycoon_core.signing import KEY_BYTES
from tycoon_core.tokens import BANK, BROKER

_OTHER_HOME = "Set TYCOON_HOME to another folder, and import there."


class Handover(Document, tag="tycoon.account.v1"):
    """All that it takes to act as one account, its secret key included."""

    later_format = "tycoon.account.v2"

    cluster: str
    urls: dict[str, str]
    name: str
    secret_key: bytes
    ca: str | None = None

    def __post_init__(self) -> None:
        if len(self.secret_key) != KEY_BYTES or not {BANK, BROKER} <= self.urls.keys():
            raise InvalidInput(
                "The exported account is incomplete.", "Ask for a new `tycoon account export`."
            )

    def addresses(self) -> Addresses:
        return Addresses(self.cluster, self.name, self.urls, self.ca)

    def needs_later_format(self) -> bool:
        return self.addresses().needs_later_format()


def pack(home: Home, name: str) -> Handover:
    addresses, local = home.addresses(), settings.load(home)
    urls = local.public_urls() if local else addresses.urls
    return Handover(addresses.cluster, urls, name, home.identity(name).secret_key, addresses.ca)


def unpack(home: Home, handover: Handover) -> None:
    if home.addresses_path.exists() and home.addresses().cluster != handover.cluster:
        raise Conflict(f"{home.path} belongs to another cluster.", _OTHER_HOME)
    identity = Identity(handover.name, handover.secret_key)
    if home.identity_path(identity.name).exists() and home.identity(identity.name) != identity:
        raise Conflict(f"{home.path} holds a different key for {identity.name!r}.", _OTHER_HOME)
    adopt(home, identity, handover.addresses())


def adopt(home: Home, identity: Identity, addresses: Addresses) -> None:
    """Make it the default account. A home that runs services knows best where they and its head are."""
    home.save_identity(identity)
    if local := settings.load(home):
        addresses = Addresses(local.cluster, identity.name, local.urls(), local.ca)
    home.save_addresses(addresses)
