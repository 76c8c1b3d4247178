"""What `tycoon up` and `tycoon join` remember about the services in a home, with their keys."""

import os
import pwd
import re
import secrets
import socket
from pathlib import Path

import msgspec

from tycoon.home import Addresses, Home, Identity
from tycoon.session import Session
from tycoon_core import heads, tokens
from tycoon_core.bounds import Bounds
from tycoon_core.errors import Conflict, Unavailable
from tycoon_core.files import Document, read_document, write_document
from tycoon_core.signing import Key
from tycoon_core.tls import Credentials

ALL_GPUS = "all"
FILE_NAME = "local.json"
SERVICES = ("redis", "bank", "broker", "agent")
"""In the order in which they start; they stop in the reverse."""
LISTENERS = ("broker", "bank", "agent")
"""In the order of their ports."""
REDIS_SOCKET = "redis/redis.sock"
"""Relative to the home, where services run, since a socket's path is limited to 107 bytes."""


class Membership(msgspec.Struct):
    """What a joined host knows of its cluster. One on loopback gives it no `ca` and no `credentials`."""

    urls: dict[str, str]
    bank_key: bytes
    ca: str | None
    credentials: Credentials | None


class Settings(Document, tag="tycoon.local.v1"):
    """A head's, or with `joined` a host's, which runs only an agent and has no administrator.

    With `standby` it is a further head's, which runs only a bank and a broker, and `host` is the first's.
    """

    later_format = "tycoon.local.v2"

    cluster: str
    host: str
    admin: str
    admin_key: bytes
    secret_keys: dict[str, bytes]
    ports: dict[str, int] = msgspec.field(default_factory=dict)
    cpus: int | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    driver: str = "auto"
    redis_url: str | None = None
    is_new: bool = True
    """Until the first `up` has succeeded. After that, an empty Redis means lost data."""
    listen: str = ""
    """Where TLS is taken, besides plain HTTP on loopback."""
    advertise: str = ""
    address: str = ""
    """By which others reach this machine: `advertise`, or else what was worked out from `listen`."""
    authority: Credentials | None = None
    """Kept when the head stops listening, so that hosts and people still trust it when it listens again."""
    joined: Membership | None = None
    dedicated: str = ""
    allowed: list[str] = msgspec.field(default_factory=list)
    host_timeout_s: float | None = None
    mem_bytes: int | None = None
    gpus: str | None = None
    """The cards on sale, as CUDA_VISIBLE_DEVICES names them, or `all`. None until a choice is made."""
    bounds: Bounds = msgspec.field(default_factory=Bounds)
    standby: bool = False

    def needs_later_format(self) -> bool:
        """An older Tycoon would drop the CA's key, sell what was kept back, or start a second head."""
        keeps_back = self.standby or self.dedicated or self.mem_bytes or self.gpu_mask is not None
        return bool(
            self.authority or self.joined or keeps_back or self.host_timeout_s or self.bounds != Bounds()
        )

    @property
    def gpu_mask(self) -> str | None:
        """None if all cards are on sale."""
        return None if self.gpus == ALL_GPUS else self.gpus

    @property
    def listeners(self) -> tuple[str, ...]:
        return ("agent",) if self.joined else heads.SERVICES if self.standby else LISTENERS

    @property
    def services(self) -> tuple[str, ...]:
        """Those that run from this home, in the order in which they start."""
        own_redis = not (self.joined or self.redis_url)
        return tuple(name for name in SERVICES if name in self.listeners or (name == "redis" and own_redis))

    @property
    def ca(self) -> str | None:
        if self.joined:
            return self.joined.ca
        return self.authority.certificate if self.authority else None

    def url(self, service: str) -> str:
        """As this machine reaches it."""
        if self.joined and service != "agent":
            return self.joined.urls[service]
        return f"http://127.0.0.1:{self.ports[service]}"

    def public_url(self, service: str) -> str:
        if not self.listen or service not in self.listeners:
            return self.url(service)
        return f"https://{f'[{self.address}]' if ':' in self.address else self.address}:{self.ports[service]}"

    def urls(self) -> dict[str, str]:
        return {self.audience(service): self.url(service) for service in self._known}

    def public_urls(self) -> dict[str, str]:
        return {self.audience(service): self.public_url(service) for service in self._known}

    @property
    def _known(self) -> tuple[str, ...]:
        return self.listeners if self.standby else LISTENERS

    def audience(self, service: str) -> str:
        return tokens.host_principal(self.host) if service == "agent" else service

    def key(self, service: str) -> Key:
        return Key(self.secret_keys[service])


def _path(home: Home) -> Path:
    return home.path / FILE_NAME


def load(home: Home) -> Settings | None:
    return read_document(_path(home), Settings) if _path(home).exists() else None


def require(home: Home) -> Settings:
    if local := load(home):
        return local
    hint = "Someone else runs the one you use: see `tycoon hosts`." if home.addresses_path.exists() else ""
    raise Unavailable(f"No cluster was started in {home.path}.", hint or "Start one with `tycoon up`.")


def save(home: Home, settings: Settings) -> None:
    write_document(_path(home), settings)


def publish(home: Home, local: Settings) -> None:
    """Save the settings, and the addresses that follow from them for this home's clients."""
    save(home, local)
    default = home.addresses().default_account if home.addresses_path.exists() else local.admin
    home.save_addresses(Addresses(local.cluster, default, local.urls(), local.ca))


def own_session(home: Home, local: Settings) -> Session:
    """As the head's administrator, or as the joined host itself."""
    if local.joined:
        name, key = local.audience("agent"), local.key("agent")
    else:
        name, key = local.admin, Key(home.identity(local.admin).secret_key)
    session = Session(local.cluster, name, key, local.urls(), local.ca)
    home.recall_heads(session.heads)
    return session


def default_host_name() -> str:
    return re.sub(r"[^a-z0-9_-]", "-", socket.gethostname().partition(".")[0].lower()) or "localhost"


def own_user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise Conflict(f"The user id {os.geteuid()} has no name here, and jobs need one to run as.") from None


def found(home: Home) -> tuple[Settings, Identity]:
    """A new cluster, whose administrator is the user who starts it. Nothing is saved yet."""
    if home.addresses_path.exists():
        raise Conflict(
            f"{home.path} belongs to a cluster that someone else runs.",
            "Set TYCOON_HOME to another folder, or add this machine to it with `tycoon join`.",
        )
    user, key = own_user(), Key.generate()
    keys = {name: Key.generate().secret for name in LISTENERS}
    return Settings(secrets.token_hex(6), default_host_name(), user, key.public, keys), Identity(
        user, key.secret
    )
