"""One service's line to Redis. Every batch of writes passes a fence, which names the one process that leads.

The fence is `TERM-PROCESS:WRITES`. A batch applies only if the fence is what its writer last left, and moves
it on. So a batch applies whole and once, and never after another process has taken over.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hiredis
import redis.asyncio as redis
from redis.exceptions import MasterDownError, OutOfMemoryError, RedisError

from tycoon_core import disks
from tycoon_core.errors import Conflict, InvalidInput, Unavailable
from tycoon_core.service import redis_urls

Word = bytes | str | int | float
RETRY_S = 0.05
SEE_STATUS = "See `tycoon status`; `tycoon up` restarts what is down."
_REPLICAS_MS = 2000
_REPLACED = "Another process has taken over."
# A repeat writes the fence again, since WAITAOF waits only for what its own connection has written.
_COMMIT = """
local fence = redis.call('GET', KEYS[1]) or ''
if fence ~= ARGV[1] and fence ~= ARGV[2] then return fence end
redis.call('SET', KEYS[1], ARGV[2])
local at = 3
while fence ~= ARGV[2] and at <= #ARGV do
  local words = tonumber(ARGV[at])
  redis.call(unpack(ARGV, at + 1, at + words))
  at = at + words + 1
end
return ARGV[2]
"""


class Deposed(Exception):
    """This process must forget all that it holds in memory, and stand by."""


class Leader(NamedTuple):
    term: int
    process: str

    @classmethod
    def of(cls, fence: bytes) -> "Leader":
        term, _, process = fence.decode(errors="replace").partition(":")[0].rpartition("-")
        return cls(int(term) if term.isdecimal() else 0, process)

    def fence(self, writes: int) -> bytes:
        return f"{self.term}-{self.process}:{writes}".encode()


def prefix(cluster: str) -> str:
    return f"tycoon:{cluster}:"


class Vault:
    """`folder` is where Redis keeps its files, if that is on this machine."""

    def __init__(self, url: str, cluster: str, service: str, folder: Path | None = None) -> None:
        self._server = redis_urls.connect(url)
        self.client = self._server.client
        self.me = Leader(0, secrets.token_hex(8))
        self.away = asyncio.Event()
        self._prefix = f"{prefix(cluster)}{service}:"
        self._folder = folder
        self._durable: tuple[int, int] | None = None
        # A bare connection: the client's pool and retries cost as much as the sync does.
        self._writing = self.client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        self._writing.socket_timeout = None  # It would start a task for each send.

    def key(self, name: str) -> str:
        return self._prefix + name

    async def open(self, format_version: int, *, may_be_new: bool = False) -> int:
        """Wait for Redis and check it. Returns the stored format."""
        while True:
            try:
                await redis_urls.check_durable(self._server)
                if may_be_new:
                    await self.client.set(self.key("format"), format_version, nx=True)
                stored = int(await self.client.get(self.key("format")) or 0)
                break
            except (redis.ConnectionError, redis.TimeoutError, MasterDownError):
                await asyncio.sleep(RETRY_S)
        if not stored:
            raise Conflict(
                "This Redis does not hold the cluster's books and jobs, and they are never begun afresh.",
                "Use `tycoon restore` or name the right server; for a new cluster use another TYCOON_HOME.",
                code="data_missing",
            )
        if stored > format_version:
            raise InvalidInput(
                f"The stored data has format {stored}, and this Tycoon reads format {format_version}.",
                "Upgrade Tycoon.",
                code="bad_format",
            )
        return stored

    async def close(self) -> None:
        await self._writing.disconnect(nowait=True)
        await self._server.close()

    async def ask(self, *words: Word) -> Any:
        """Sentinel can point at a primary that has been replaced, so answers are checked for their age."""
        try:
            if not (self._server.sentinels and (durable := self._durable)):
                return await self.client.execute_command(*words)  # type: ignore[no-untyped-call]
            async with self.client.pipeline(transaction=False) as both:
                both.get(self.key("fence"))
                both.execute_command(*words)
                fence, reply = await both.execute()
        except RedisError as error:
            self.check_room()
            raise Unavailable(f"Redis is not answering: {error}", SEE_STATUS) from None
        await self._check_age(fence or b"", durable)
        return reply

    def check_room(self) -> None:
        """Redis exits if it cannot write, so it is not asked to."""
        if self._folder and not disks.has_room(self._folder):
            raise Unavailable(
                "The head's disk is full.", "Free some space there, and Tycoon goes on.", code="disk_full"
            )

    def check_writable(self) -> None:
        self.check_room()
        self.check_there()

    def check_there(self) -> None:
        if self.away.is_set():
            raise Unavailable("Redis is not answering.", SEE_STATUS)

    async def take_over(self, seen: bytes) -> bool:
        """Lead, unless the fence has moved on from `seen`. After Unavailable, the outcome is unknown."""
        self.me = self.me._replace(term=Leader.of(seen).term + 1)
        if leads := await self._pass_fence(seen, self.me.fence(0), ()) == self.me.fence(0):
            self._durable = self.me.term, 0
        return leads

    async def apply(self, durable: int, reaches: int, batch: Sequence[Word]) -> None:
        """One try at the writes that follow the first `durable`. After Unavailable, try the same again."""
        self.check_room()
        found = await self._pass_fence(self.me.fence(durable), after := self.me.fence(reaches), batch)
        if found != after:
            await self._writing.disconnect(nowait=True)
            await self._check_age(found, (self.me.term, durable))
            raise Deposed(_REPLACED)
        self._durable = self.me.term, reaches

    async def check_leads(self) -> None:
        durable = self._durable
        await self._check_age(fence := await self.ask("GET", self.key("fence")) or b"", durable or (0, 0))
        if Leader.of(fence) != self.me:
            raise Deposed(_REPLACED)

    async def _check_age(self, fence: bytes, durable: tuple[int, int]) -> None:
        """A server that lacks acknowledged writes has lost them only if the replicas follow it."""
        if _age(fence) >= durable:
            return
        if self._server.sentinels and not await self._is_confirmed_behind(durable):
            await self.client.connection_pool.disconnect(inuse_connections=False)
            raise Unavailable("Redis is failing over.", "Try again shortly.")
        raise Conflict(
            "Redis has lost writes that it had acknowledged.",
            "Bring back the data that has them, or run `tycoon up` to go on without.",
            code="fenced",
        )

    async def _is_confirmed_behind(self, durable: tuple[int, int]) -> bool:
        replicas = self._server.replicas
        with contextlib.suppress(RedisError):
            async with self.client.pipeline(transaction=False) as trial:
                trial.set(self.key("trial"), "")
                trial.get(self.key("fence"))
                trial.waitaof(1, replicas, _REPLICAS_MS)
                _, fence, (_, copies) = await trial.execute()
            return bool(copies >= replicas and _age(fence or b"") < durable)
        return False

    async def _pass_fence(self, before: bytes, after: bytes, batch: Sequence[Word]) -> bytes:
        connection, replicas, sentinels = self._writing, self._server.replicas, self._server.sentinels
        try:
            async with asyncio.timeout(redis_urls.REPLY_S):
                if not connection.is_connected:  # Sending would connect too, but without asking Sentinel.
                    await connection.connect()
                # The connection's own packing is in Python, and takes ten times as long.
                words: Any = ("EVAL", _COMMIT, 1, self.key("fence"), before, after, *batch)
                await connection.send_packed_command(hiredis.pack_command(words))
                found: bytes = await connection.read_response()
                if not replicas or found != after:
                    return found
                await connection.send_command("WAITAOF", 1, replicas, _REPLICAS_MS)
                local, copies = await connection.read_response()
            if not local or copies < replicas:
                trouble = f"{copies} of its replicas confirmed, and it takes {replicas}"
            elif sentinels and await sentinels.vouch_for((connection.host, connection.port)):
                return found
            else:
                trouble = "a failover has begun, or most Sentinels are silent"
        except OutOfMemoryError:
            trouble = "it has reached its maxmemory"
        except (RedisError, TimeoutError) as error:
            if "WRONGTYPE" in str(error):
                raise
            trouble = str(error).rstrip(".") or "timed out"
        if sentinels:  # It may be a primary that has been replaced and does not know.
            await connection.disconnect(nowait=True)
        raise Unavailable(f"Redis is not taking writes ({trouble}).", SEE_STATUS)


def _age(fence: bytes) -> tuple[int, int]:
    """Later fences compare as greater."""
    writes = fence.partition(b":")[2]
    return Leader.of(fence).term, int(writes) if writes.isdigit() else 0
