"""A backup: a zip file with a head's settings and keys, and what Redis held at one instant."""

import contextlib
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tycoon.home import Home, Identity
from tycoon_cli.cluster.settings import Settings
from tycoon_core.errors import Conflict, InvalidInput, Unavailable
from tycoon_core.files import Document, dump_document, parse_document, write_private
from tycoon_core.service import redis_urls, vault
from tycoon_core.tokens import BANK, BROKER

Keys = dict[bytes, bytes]
"""Each Redis key with its value as DUMP gives it."""
SKIPPED_JOB_IDS = 10_000
_CONTENTS, _KEYS = "backup.json", "redis.msgpack"
_MAX_CONTENTS_BYTES = 64 << 20
_MAX_KEYS_BYTES = 64 << 30
_SNAPSHOT_S = 600
_BATCH = 500
_SNAPSHOT = """
local found = {}
for _, key in ipairs(redis.call('KEYS', ARGV[1])) do
  found[#found + 1] = key
  found[#found + 1] = redis.call('DUMP', key)
end
return found
"""


class Contents(Document, tag="tycoon.backup.v1"):
    made_at: float
    redis_version: str
    home: str
    settings: Settings
    identities: list[Identity]
    default_account: str


def write(path: Path, contents: Contents, keys: Keys) -> None:
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_CONTENTS, dump_document(contents))
            archive.writestr(_KEYS, msgspec.msgpack.encode(keys))
        write_private(path, buffer.getvalue())


def read_contents(path: Path) -> Contents:
    return parse_document(_member(path, _CONTENTS, _MAX_CONTENTS_BYTES), Contents, path)


def read_keys(path: Path, cluster: str) -> Keys:
    with _as_damage(path):
        keys = msgspec.msgpack.decode(_member(path, _KEYS, _MAX_KEYS_BYTES), type=Keys)
        if not _is_whole(keys, cluster):
            raise ValueError("it lacks the books or the jobs")
        return keys


def _member(path: Path, name: str, most_bytes: int) -> bytes:
    if not path.is_file():
        raise InvalidInput(f"There is no file {path}.", "Name the one that `tycoon backup` wrote.")
    with open(path, "rb") as file, _as_damage(path), zipfile.ZipFile(file) as archive:
        if archive.getinfo(name).file_size > most_bytes:
            raise ValueError(f"its {name} is over {most_bytes >> 20:,} MiB")
        return archive.read(name)


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError, OSError) as error:
        cause = str(error).strip('"').rstrip(".") or "it is cut short"
        raise InvalidInput(f"{path} is not a whole backup: {cause}.", code="bad_format") from None


def _stamps(cluster: str) -> list[bytes]:
    return [f"{vault.prefix(cluster)}{service}:format".encode() for service in (BANK, BROKER)]


def _is_whole(keys: Keys, cluster: str) -> bool:
    prefix = vault.prefix(cluster).encode()
    return all(stamp in keys for stamp in _stamps(cluster)) and all(key.startswith(prefix) for key in keys)


async def snapshot(server: redis_urls.Server, cluster: str) -> tuple[str, Keys]:
    """Redis's version, and the keys. One script reads them all, so writes wait until it has."""
    client = server.client
    version = str((await client.info("server"))["redis_version"])
    connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
    await connection.send_command("EVAL_RO", _SNAPSHOT, 0, f"{vault.prefix(cluster)}*")
    connection.socket_timeout = _SNAPSHOT_S
    flat = await connection.read_response()
    if not _is_whole(keys := dict(zip(flat[::2], flat[1::2], strict=True)), cluster):
        raise Unavailable("Redis does not hold the cluster's books and jobs.", code="data_missing")
    return version, keys


async def check_vacant(server: redis_urls.Server, cluster: str) -> None:
    if await server.client.exists(*_stamps(cluster)):
        raise Conflict(
            "That Redis holds this cluster's data already, and a restore never overwrites it.",
            "Name an empty database, such as redis://HOST/1.",
        )


async def fill(server: redis_urls.Server, cluster: str, keys: Keys, skipped_ids: int) -> None:
    """The stamps come last, so no service opens a restore that was cut short, and another can replace it."""
    client, prefix, stamps = server.client, vault.prefix(cluster), _stamps(cluster)
    await check_vacant(server, cluster)
    async for key in client.scan_iter(f"{prefix}*", _BATCH):
        await client.unlink(key)
    # A fence names a process that may still be running, on the original.
    rest = [key for key in keys if key not in stamps and not key.endswith(b":fence")]
    for start in range(0, len(rest), _BATCH):
        async with client.pipeline() as batch:
            for key in rest[start : start + _BATCH]:
                batch.restore(key, 0, keys[key])
            await batch.execute()
    async with client.pipeline() as batch:
        # People still hold the ids of the jobs that came after the backup.
        batch.incrby(f"{prefix}{BROKER}:last_id", skipped_ids)
        for key in stamps:
            batch.restore(key, 0, keys[key])
        await batch.execute()


def identities(home: Home) -> list[Identity]:
    folder = home.identity_path("anyone").parent
    return [
        home.identity(name.removesuffix(".json")) for name in sorted(os.listdir(folder)) if _is_saved(name)
    ]


def _is_saved(name: str) -> bool:
    return name.endswith(".json") and not name.startswith(".")
