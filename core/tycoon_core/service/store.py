"""One service's durable state in Redis.

A service decides in memory, queues the writes without awaiting in between, and awaits `commit` before it
tells anyone. Writes reach Redis in order, in batches that apply whole and once. A fence makes a second
writer, or a Redis that has lost writes, stop the service instead of corrupting its books.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import redis.asyncio as redis
from redis.exceptions import RedisError, ResponseError

from tycoon_core.errors import Conflict, InvalidInput, Unavailable
from tycoon_core.service.tasks import Changes

log = logging.getLogger(__name__)
T = TypeVar("T")

_COMMIT = """
local fence = redis.call('GET', KEYS[1])
if fence == ARGV[2] then return 1 end
if fence ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
local at = 3
while at <= #ARGV do
  local words = tonumber(ARGV[at])
  redis.call(unpack(ARGV, at + 1, at + words))
  at = at + words + 1
end
return 1
"""
_SAFE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}
_COMMIT_TIMEOUT_S = 10
_RETRY_S = 0.05
_SEE_STATUS = "See `tycoon status`; `tycoon up` restarts what is down."


def connect(url: str) -> redis.Redis:
    try:
        pool = redis.BlockingConnectionPool.from_url(
            url, max_connections=16, socket_connect_timeout=5, socket_timeout=_COMMIT_TIMEOUT_S
        )
    except ValueError as error:
        raise InvalidInput(f"That is not a Redis URL: {error}") from None
    return redis.Redis.from_pool(pool)


async def check_durable(client: redis.Redis) -> None:
    """Refuse a server that could acknowledge a write and then lose it."""
    try:
        settings = await client.config_get("*")
    except ResponseError as error:
        raise InvalidInput(
            f"Redis will not show its settings ({error}), so it cannot be trusted with money.",
            "Allow CONFIG GET for this user.",
            code="unsafe_redis",
        ) from None
    if wrong := {name: safe for name, safe in _SAFE_SETTINGS.items() if settings.get(name) != safe}:
        found = ", ".join(f"{name} is {settings.get(name)}" for name in wrong)
        fix = ", ".join(f"`{name} {safe}`" for name, safe in wrong.items())
        raise InvalidInput(f"This Redis could lose writes: {found}.", f"Set {fix}.", code="unsafe_redis")
    if settings.get("replicaof"):
        raise InvalidInput("This Redis is a replica.", "Give the primary's URL.", code="unsafe_redis")


class _KeyFilter:
    """Says of most new idempotency keys that they are new, which spares a request one trip to Redis."""

    _BITS = 1 << 24

    def __init__(self) -> None:
        self._bits = bytearray(self._BITS // 8)
        self.complete = False

    def add(self, key: str) -> None:
        byte, bit = divmod(hash(key) % self._BITS, 8)
        self._bits[byte] |= 1 << bit

    def may_hold(self, key: str) -> bool:
        byte, bit = divmod(hash(key) % self._BITS, 8)
        return not self.complete or bool(self._bits[byte] >> bit & 1)


class Store:
    def __init__(self, url: str, cluster: str, service: str) -> None:
        self.redis = connect(url)
        self._prefix = f"tycoon:{cluster}:{service}:"
        self._writer = secrets.token_hex(8)
        self._queue: list[bytes | str | int | float] = []
        self._queued = self._durable = 0
        self._failing = False
        self._follow_ups: deque[tuple[int, Callable[[], None]]] = deque()
        self._changes = Changes()
        self._recent: dict[str, bytes] = {}
        self._lookups: Counter[str] = Counter()
        self._used_keys = _KeyFilter()
        self._dirty = asyncio.Event()

    def key(self, name: str) -> str:
        return self._prefix + name

    async def open(self, format_version: int, *, may_be_new: bool) -> int:
        """Wait for Redis, check it, and become the one writer. Returns the stored format."""
        while True:
            try:
                await check_durable(self.redis)
                if may_be_new:
                    await self.redis.set(self.key("format"), format_version, nx=True)
                break
            except (redis.ConnectionError, redis.TimeoutError):
                await asyncio.sleep(_RETRY_S)
        stored = int(await self.read("GET", "format") or 0)
        if not stored:
            raise Conflict(
                "This Redis does not hold the cluster's books and jobs, and they are never begun afresh.",
                "Restore its data or name the right server; for a new cluster use another TYCOON_HOME.",
                code="data_missing",
            )
        if stored > format_version:
            raise InvalidInput(
                f"The stored data has format {stored}, and this Tycoon reads format {format_version}.",
                "Upgrade Tycoon.",
                code="bad_format",
            )
        await self.redis.set(self.key("fence"), f"{self._writer}:0")
        return stored

    async def read(self, command: str, key: str, *words: bytes | str | int) -> Any:
        return await self._ask(command, self.key(key), *words)

    async def read_script(self, script: str, keys: list[str], *words: bytes | str | int) -> Any:
        """Several reads as of one instant."""
        return await self._ask("EVAL", script, len(keys), *map(self.key, keys), *words)

    async def _ask(self, *words: bytes | str | int) -> Any:
        try:
            return await self.redis.execute_command(*words)  # type: ignore[no-untyped-call]
        except RedisError as error:
            raise Unavailable(f"Redis is not answering: {error}", _SEE_STATUS) from None

    def check_writable(self) -> None:
        """Call before deciding anything, so that changes do not pile up behind a Redis that is down."""
        if self._failing:
            raise Unavailable("Redis is not taking writes, so nothing was changed.", _SEE_STATUS)

    def write(self, command: str, key: str, *words: bytes | str | int | float) -> None:
        self._queue += (len(words) + 2, command, self.key(key), *words)
        self._queued += 1
        self._dirty.set()

    def then(self, act: Callable[[], None]) -> None:
        """Call `act` once everything written so far is on disk."""
        if self._durable == self._queued:
            act()
        else:
            self._follow_ups.append((self._queued, act))

    async def commit(self) -> None:
        """Return once everything written so far is on disk."""
        needed = self._queued
        if not await self._changes.until(lambda: self._durable >= needed, _COMMIT_TIMEOUT_S):
            raise Unavailable(
                "Redis has not confirmed the latest changes; they take effect when it is back.",
                f"Check the outcome before you ask again. {_SEE_STATUS}",
                code="outcome_unknown",
            )

    async def once(self, key: str | None, digest: bytes, decide: Callable[[], T], kind: type[T]) -> T:
        """Run `decide` at most once for a key and commit; a repeat gets the first result again."""
        # A key stays in memory until it is on disk and no lookup that might have missed it is under way.
        stored = None
        if key is not None and self._used_keys.may_hold(key):
            self._lookups[key] += 1
            try:
                stored = (
                    self._recent.get(key) or await self.read("HGET", "once", key) or self._recent.get(key)
                )
            finally:
                self._lookups[key] -= 1
                if not self._lookups[key]:
                    del self._lookups[key]
        if stored:
            first_digest, first = msgspec.msgpack.decode(stored)
            if first_digest != digest:
                raise Conflict(
                    "This idempotency key was already used for a different request.",
                    "Use a new key for a new request.",
                    code="key_reused",
                )
            result = msgspec.convert(first, kind)
        else:
            self.check_writable()
            result = decide()
            if key is not None:
                self._used_keys.add(key)
                self._recent[key] = msgspec.msgpack.encode((digest, result))
                self.write("HSET", "once", key, self._recent[key])
        await self.commit()
        return result

    async def run(self) -> None:
        await asyncio.gather(self._learn_used_keys(), self._flush())

    async def _learn_used_keys(self) -> None:
        """While Redis is away every key is looked up, which refuses a request before it is decided."""
        while True:
            cursor = 0
            with contextlib.suppress(Unavailable):
                while not self._used_keys.complete:
                    cursor, page = await self.read("HSCAN", "once", cursor, "COUNT", 1000)
                    for key in page:
                        self._used_keys.add(key.decode())
                    self._used_keys.complete = not cursor
                while True:  # Nothing is ever pushed: this only notices at once when Redis goes.
                    await self.read("BLPOP", "nothing", _COMMIT_TIMEOUT_S // 2)
            self._used_keys.complete = False
            await asyncio.sleep(1)

    async def _flush(self) -> None:
        """Whatever gathers during one sync shares the next."""
        # A bare connection: the client's pool and retries cost as much as the sync does.
        connection = self.redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        connection.socket_timeout = None  # It would start a task for each send; the timeout below does not.
        while True:
            await self._dirty.wait()
            self._dirty.clear()
            batch, self._queue, reaches = self._queue, [], self._queued
            keys = list(self._recent)
            fences = (f"{self._writer}:{self._durable}", f"{self._writer}:{reaches}")
            while True:
                try:
                    async with asyncio.timeout(_COMMIT_TIMEOUT_S):
                        await connection.send_command("EVAL", _COMMIT, 1, self.key("fence"), *fences, *batch)
                        applied = await connection.read_response()
                    break
                except (RedisError, TimeoutError) as error:
                    if "WRONGTYPE" in str(error):
                        raise
                    if not self._failing:
                        log.warning("Redis is not taking writes: %s", error)
                    self._failing = True
                    await asyncio.sleep(_RETRY_S)
            if not applied:
                raise Conflict(
                    "Another process has taken over this data, or Redis has lost writes.", code="fenced"
                )
            self._failing, self._durable = False, reaches
            for key in keys:
                if key not in self._lookups:
                    del self._recent[key]
            while self._follow_ups and self._follow_ups[0][0] <= reaches:
                self._follow_ups.popleft()[1]()
            self._changes.notify()
