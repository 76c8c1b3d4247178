"""What is common to jobs that call their submitter back: the workers of an executor and of a Dask cluster.

Both ends of such a connection show one certificate, made for the occasion, and trust no other. Its key
reaches the workers in their environment, which other users cannot read.
"""

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast
from urllib.parse import urlsplit

import msgspec

from tycoon.submission import Options, Word, check_options
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.messages.jobs import JobInfo, TaskInfo
from tycoon_core.text import printable
from tycoon_core.tls import Credentials

if TYPE_CHECKING:
    from tycoon.client import Client

T = TypeVar("T")
MOST_BY_DEFAULT = 64
"""Workers, where the user names no number."""
_VARIABLE = "TYCOON_WORKER"
_NOT_FOR_WORKERS = frozenset(
    [
        "array",
        "each_line",
        "throttle",
        "max_failures",
        "retries",
        "nodes",
        "script",
        "sbatch",
        "idempotency_key",
        "deadline",
        "fade",
        "stdin",
        "pty",
    ]
)


def worker_options(options: Options, name: str) -> Options:
    """Checked, and tied to the current folder, since more workers may be started later."""
    check_options(options, Options)
    if refused := options.keys() & _NOT_FOR_WORKERS:
        raise TypeError(f"the option {min(refused)!r} does not apply to workers")
    cwd = os.path.abspath(os.fsdecode(options.get("cwd") or "."))
    return {**options, "name": options.get("name") or name, "cwd": cwd}


def worker_command(python: Word | None, module: str) -> list[Word]:
    # -P keeps a file in the job's folder from standing in for a module that the worker needs.
    return [python or sys.executable, "-P", "-m", module]


def module_folders(options: Options) -> list[str]:
    """Where this process finds modules. Those in an uploaded folder are given from there."""
    folders = [Path(entry).absolute() for entry in sys.path if isinstance(entry, str)]
    root = os.fsdecode(options.get("cwd") or ".")
    copies = [folder.relative_to(root) for folder in folders if folder.is_relative_to(root)]
    return list(map(str, copies + folders if options.get("upload") else folders))


def with_briefing(options: Options, briefing: msgspec.Struct, env: Mapping[str, str] = {}) -> Options:
    given = {**env, **(options.get("env") or {}), _VARIABLE: msgspec.json.encode(briefing)}
    return {**options, "env": cast(Mapping[str, Word], given)}


def take_briefing(kind: type[T]) -> T:
    """It is removed, so that the programs and jobs which a worker starts do not inherit the key."""
    return msgspec.json.decode(os.environ.pop(_VARIABLE), type=kind)


def new_credentials() -> Credentials:
    """Valid at all times, so that a host's wrong clock does no harm."""
    from datetime import UTC, datetime  # These are slow to import, and workers do without.

    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=Tycoon workers")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .sign(key, None)
    )
    return Credentials(
        certificate.public_bytes(Encoding.PEM).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )


def route_to(url: str) -> tuple[str, str]:
    """The addresses of this end and of the other, in a connection to `url`."""
    parts = urlsplit(url)
    family, kind, _, _, there = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(there)  # This sends nothing: it only chooses a route.
        return probe.getsockname()[0], probe.getpeername()[0]


def own_address(market: "Client") -> str:
    """The one that faces the hosts: loopback, unless one of them is another machine."""
    for host in sorted(market.hosts(), key=lambda host: host.state != "up"):
        with contextlib.suppress(OSError):
            here, there = route_to(host.url)
            if here != there and not ipaddress.ip_address(here).is_loopback:
                return here
    return "127.0.0.1"


def check_count(option: str, count: object, least: int) -> None:
    if not hasattr(count, "__index__") or count.__index__() < least:
        raise ValueError(f"{option} must be a whole number from {least}, not {count!r}")


def check_seconds(option: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise InvalidInput(f"{option} must be a time above 0, not {seconds!r}.")


def describe_end(market: "Client", job_id: int, end: JobInfo | TaskInfo, lines: int = 10) -> str:
    """Why a job or task ended, with the last of what it wrote to stderr."""
    text = f"{end.reason or 'exit_code'}: {end.detail or f'It exited with {end.exit_code}.'}"
    with contextlib.suppress(TycoonError):
        task, tail = end.task if isinstance(end, TaskInfo) else None, b""
        for piece in market.output(job_id, task=task, attempt=end.attempt or None):
            if piece.stream == "stderr":
                tail = (tail + piece.data)[-400 * lines :]
        for line in tail.splitlines()[-lines:]:
            text += f"\n  | {printable(line.decode(errors='replace'))}"
    return text
