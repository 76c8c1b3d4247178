"""Has Redis rewrite its append-only file, which until then holds every environment that has been deleted."""

import logging

import redis.asyncio as redis
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.exceptions import NoPermissionError, RedisError

log = logging.getLogger(__name__)
_LOGIN = ("username", "password", "socket_timeout", "socket_connect_timeout")
_WARNING = "Deleted environments stay in the file of %s until it is rewritten: %s"


async def rewrite_files(primary: redis.Redis) -> bool:
    """False means that it is worth asking again soon."""
    try:
        await primary.bgrewriteaof()
    except RedisError as error:
        if not (isinstance(error, NoPermissionError) or "unknown command" in str(error)):
            return False  # It is away, or busy with a rewrite that may have begun before the last deletion.
        log.warning(_WARNING, "Redis", error)
    if isinstance(pool := primary.connection_pool, SentinelConnectionPool):
        await _rewrite_at_replicas(pool)
    return True


async def _rewrite_at_replicas(pool: SentinelConnectionPool) -> None:
    """Each has a file of its own, and the command is not replicated."""
    options = {k: v for k, v in pool.connection_kwargs.items() if k in _LOGIN or k.startswith("ssl_")}
    is_tls = issubclass(pool.connection_class, redis.SSLConnection)
    for host, port in await pool.sentinel_manager.discover_slaves(pool.service_name):
        try:
            async with redis.Redis(host=host, port=port, ssl=is_tls, **options) as replica:
                await replica.bgrewriteaof()
        except RedisError as error:
            log.warning(_WARNING, f"the replica at {host}:{port}", error)
