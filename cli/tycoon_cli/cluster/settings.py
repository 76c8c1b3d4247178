"""What `tycoon up` remembers about the cluster in a home, with the services' keys."""

import os
import pwd
import re
import secrets
import socket
from pathlib import Path

import msgspec

from tycoon.home import Home, Identity
from tycoon_core import tokens
from tycoon_core.errors import Conflict
from tycoon_core.files import Document, read_document, write_document
from tycoon_core.signing import Key

FILE_NAME = "local.json"
LISTENERS = ("broker", "bank", "agent")
"""In the order of their ports."""
REDIS_SOCKET = "redis/redis.sock"
"""Relative to the home, where services run, since a socket's path is limited to 107 bytes."""


class Settings(Document, tag="tycoon.local.v1"):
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

    def url(self, service: str) -> str:
        return f"http://127.0.0.1:{self.ports[service]}"

    def audience(self, service: str) -> str:
        return tokens.host_principal(self.host) if service == "agent" else service

    def key(self, service: str) -> Key:
        return Key(self.secret_keys[service])


def _path(home: Home) -> Path:
    return home.path / FILE_NAME


def load(home: Home) -> Settings | None:
    return read_document(_path(home), Settings) if _path(home).exists() else None


def save(home: Home, settings: Settings) -> None:
    write_document(_path(home), settings)


def found(home: Home) -> Settings:
    """A new cluster, whose administrator is the user who starts it."""
    if home.addresses_path.exists():
        raise Conflict(
            f"{home.path} belongs to a cluster that someone else runs.", "Set TYCOON_HOME to another folder."
        )
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise Conflict(f"The user id {os.geteuid()} has no name here, and jobs need one to run as.") from None
    key = Key.generate()
    home.save_identity(Identity(user, key.secret))
    host = re.sub(r"[^a-z0-9_-]", "-", socket.gethostname().partition(".")[0].lower()) or "localhost"
    return Settings(
        secrets.token_hex(6), host, user, key.public, {name: Key.generate().secret for name in LISTENERS}
    )
