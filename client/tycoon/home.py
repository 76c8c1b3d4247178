"""The folder that holds a user's keys and says where their cluster is."""

import contextlib
import os
from pathlib import Path

from tycoon.heads import Heads
from tycoon_core import tls
from tycoon_core.errors import InvalidInput, NotFound, Unavailable
from tycoon_core.files import Document, read_document, write_document, write_private
from tycoon_core.messages.accounts import check_name


class Addresses(Document, tag="tycoon.cluster.v1"):
    """`urls` maps each audience (`broker`, `bank`, `host:NAME`) to where it listens.

    `ca` vouches for those that speak TLS. A host's home has no default account until someone logs in.
    """

    later_format = "tycoon.cluster.v2"

    cluster: str
    default_account: str
    urls: dict[str, str]
    ca: str | None = None

    def needs_later_format(self) -> bool:
        """An older Tycoon would send its requests to an https address in the clear."""
        return any(map(tls.is_secure, self.urls.values()))


class Identity(Document, tag="tycoon.identity.v1"):
    name: str
    secret_key: bytes


class KnownHeads(Document, tag="tycoon.heads.v1"):
    urls: dict[str, list[str]]


class Home:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        path = path or os.environ.get("TYCOON_HOME") or xdg_folder("XDG_DATA_HOME", "~/.local/share")
        self.path = Path(path).expanduser().absolute()
        self.addresses_path = self.path / "cluster.json"
        self.ca_path = self.path / "ca.pem"

    def addresses(self) -> Addresses:
        try:
            return read_document(self.addresses_path, Addresses)
        except FileNotFoundError:
            raise Unavailable(
                f"There is no cluster in {self.path}.",
                "Start one with `tycoon up`, enter one with `tycoon login`, or set TYCOON_HOME.",
                code="no_cluster",
            ) from None

    def save_addresses(self, addresses: Addresses) -> None:
        if addresses.ca:  # For curl and the like.
            write_private(self.ca_path, addresses.ca.encode())
        write_document(self.addresses_path, addresses)

    def recall_heads(self, heads: Heads) -> None:
        """And keep what is learnt. The file is a cache, so one that cannot be read or written is no fault."""
        path = self.path / "heads.json"

        def save() -> None:
            with contextlib.suppress(OSError):
                write_document(path, KnownHeads(heads.urls))

        with contextlib.suppress(OSError, InvalidInput):
            heads.urls = read_document(path, KnownHeads).urls
        heads.on_change = save

    def identity_path(self, name: str) -> Path:
        return self.path / "identities" / f"{check_name(name, 'the name of an account')}.json"

    def identity(self, name: str) -> Identity:
        path = self.identity_path(name)
        try:
            return read_document(path, Identity)
        except FileNotFoundError:
            saved = ", ".join(sorted(other.stem for other in path.parent.glob("*.json"))) or "none"
            raise NotFound(
                f"{self.path} holds no key for {name!r}.", f"Saved identities: {saved}.", code="no_identity"
            ) from None

    def save_identity(self, identity: Identity) -> None:
        write_document(self.identity_path(identity.name), identity)


def xdg_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser() / "tycoon"
