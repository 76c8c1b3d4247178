"""Turns a URL into a Redis client, and refuses a server that could lose a write that it has acknowledged."""

from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import redis.asyncio as redis
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.exceptions import ResponseError

from tycoon_core.errors import InvalidInput
from tycoon_core.service.sentinels import Sentinels

REPLY_S = 10
SYNCS_REPLICAS = (7, 2)
"""The first Redis with WAITAOF."""
_CONNECTIONS = 16
_SENTINEL_REPLY_S = 0.5
_SENTINEL_PORT = 26379
_SENTINEL_SCHEMES = ("redis+sentinel", "rediss+sentinel")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SAFE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}


class Server(NamedTuple):
    """A write counts once `replicas` of the primary's replicas have it on disk too."""

    client: redis.Redis
    replicas: int = 0
    sentinels: Sentinels | None = None

    async def close(self) -> None:
        await self.client.aclose()
        if self.sentinels:
            await self.sentinels.close()


class _WaitingSentinelPool(SentinelConnectionPool, redis.BlockingConnectionPool):  # type: ignore[misc]
    """Sentinel's own pool raises when it is full."""


def connect(url: str) -> Server:
    try:
        if urlsplit(url).scheme in _SENTINEL_SCHEMES:
            return _through_sentinels(url)
        pool = redis.BlockingConnectionPool.from_url(
            url, max_connections=_CONNECTIONS, socket_connect_timeout=5, socket_timeout=REPLY_S
        )
    except ValueError as error:
        raise InvalidInput(f"That is not a Redis URL: {error}") from None
    return Server(redis.Redis.from_pool(pool))


def _through_sentinels(url: str) -> Server:
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    name, _, database = parts.path.strip("/").partition("/")
    places = [urlsplit(f"//{place}") for place in parts.netloc.rpartition("@")[2].split(",")]
    if not name or not all(place.hostname for place in places):
        raise ValueError(f"write it like {parts.scheme}://HOST:PORT,HOST:PORT,HOST:PORT/NAME.")
    if not (replicas := options.pop("replicas", "1")).isdecimal() or not (database or "0").isdecimal():
        raise ValueError("the database and `replicas` are whole numbers.")
    password = options.pop("sentinel_password", None)
    tls = {"ssl": True, **options} if parts.scheme.startswith("rediss") else {}
    if unknown := options.keys() - set(_TLS_OPTIONS if tls else ()):
        raise ValueError(f"{parts.scheme} takes no option {min(unknown)!r}.")
    timeouts = {"socket_timeout": _SENTINEL_REPLY_S, "socket_connect_timeout": _SENTINEL_REPLY_S}
    sentinel = Sentinel(
        [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places],
        sentinel_kwargs={"password": password, **timeouts, **tls},
    )
    pool = _WaitingSentinelPool(  # type: ignore[no-untyped-call]
        unquote(name),
        sentinel,
        username=unquote(parts.username or "") or None,
        password=unquote(parts.password or "") or None,
        db=int(database or 0),
        max_connections=_CONNECTIONS,
        socket_connect_timeout=2 * _SENTINEL_REPLY_S,
        socket_timeout=REPLY_S,
        **tls,
    )
    return Server(
        redis.Redis.from_pool(pool), int(replicas), Sentinels(tuple(sentinel.sentinels), unquote(name))
    )


async def check_durable(server: Server) -> None:
    try:
        settings = await server.client.config_get("*")
    except ResponseError as error:
        raise _unsafe(
            f"Redis will not show its settings ({error}), so it cannot be trusted with money.",
            "Allow CONFIG GET for this user.",
        ) from None
    if wrong := {name: safe for name, safe in _SAFE_SETTINGS.items() if settings.get(name) != safe}:
        found = ", ".join(f"{name} is {settings.get(name)}" for name in wrong)
        fix = ", ".join(f"`{name} {safe}`" for name, safe in wrong.items())
        raise _unsafe(f"This Redis could lose writes: {found}.", f"Set {fix}.")
    if settings.get("replicaof") and not server.sentinels:
        raise _unsafe("This Redis is a replica.", "Give the primary's URL.")


async def check_replicated(server: Server) -> None:
    """For an administrator who is setting it up. A running service waits for missing replicas instead."""
    if not server.replicas:
        return
    info = await server.client.info()
    if parse_version(info["redis_version"]) < SYNCS_REPLICAS:
        raise _unsafe(
            f"Redis {info['redis_version']} cannot tell when a replica has a write on disk.",
            "Use Redis 7.2 or later with Sentinel.",
        )
    if (connected := info["connected_slaves"]) < server.replicas:
        raise _unsafe(
            f"Each write must reach {server.replicas} of Redis's replicas, and it has {connected}.",
            "Start the others.",
        )
    if 2 * (server.replicas + 1) <= connected + 1:
        raise _unsafe(
            f"A write would reach only {server.replicas + 1} of {connected + 1} Redis servers, "
            "so a failover could lose it.",
            f"Add ?replicas={(connected + 1) // 2} to the URL.",
        )


def parse_version(version: object) -> tuple[int, ...]:
    return tuple(map(int, str(version).split(".")))


def _unsafe(detail: str, hint: str) -> InvalidInput:
    return InvalidInput(detail, hint, code="unsafe_redis")
