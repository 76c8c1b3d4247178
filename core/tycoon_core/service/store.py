"""One service's durable state in Redis.

A service decides in memory, queues the writes without awaiting in between, and awaits `commit` before it
tells anyone. Writes reach Redis in order, in batches that apply whole and once.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from tycoon_core.errors import Conflict, TycoonError, Unavailable
from tycoon_core.heads import STANDBY
from tycoon_core.service import logs, metrics
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.used_keys import UsedKeys
from tycoon_core.service.vault import RETRY_S, SEE_STATUS, Deposed, Vault, Word

T = TypeVar("T")
_COMMIT_TIMEOUT_S = 10
_MOST_WORDS = 2000
"""Of one command. Redis's Lua unpacks no more than 8,000."""


class _Waiter(NamedTuple):
    """`synced` is told whether the first `writes` were on disk by the `deadline`."""

    writes: int
    deadline: float
    synced: asyncio.Future[bool]


class Store:
    def __init__(self, vault: Vault, keep_keys_s: float = 0) -> None:
        """This process must lead. Idempotency keys are kept for `keep_keys_s`, or with 0 for ever."""
        self._vault, self.redis = vault, vault.client
        self.key, self.open = vault.key, vault.open
        self._queue: list[Word] = []
        self._queued = self._durable = 0
        self._trouble: Unavailable | None = None
        self._follow_ups: deque[tuple[int, Callable[[], None]]] = deque()
        self._writers: dict[Callable[[], None], None] = {}
        self._waiters: deque[_Waiter] = deque()
        self._alarm: asyncio.TimerHandle | None = None
        self._used, self._keep_keys_s = UsedKeys(self), keep_keys_s
        self._dirty = asyncio.Event()

    async def read(self, command: str, key: str, *words: Word) -> Any:
        return await self._vault.ask(command, self.key(key), *words)

    async def read_script(self, script: str, keys: list[str], *words: Word) -> Any:
        """Several reads as of one instant."""
        return await self._vault.ask("EVAL", script, len(keys), *map(self.key, keys), *words)

    def check_writable(self) -> None:
        """Call before deciding anything, so that changes do not pile up behind a Redis that is down."""
        try:
            if not self._dirty.is_set():  # Changes that will share a sync share a look at the disk.
                self._vault.check_room()
            self._vault.check_there()
            trouble = self._trouble
        except Unavailable as error:
            trouble = error
        if trouble:
            raise Unavailable(f"{trouble.detail} Nothing was changed.", trouble.hint, code=trouble.code)

    def write(self, command: str, key: str, *words: Word) -> None:
        self._queue += (len(words) + 2, command, self.key(key))
        self._queue += words
        self._queued += 1
        self._dirty.set()

    def write_many(self, command: str, key: str, words: Sequence[Word]) -> None:
        """For a command that takes any number of words, or of pairs. With none, it writes nothing."""
        for start in range(0, len(words), _MOST_WORDS):
            self.write(command, key, *words[start : start + _MOST_WORDS])

    def write_fields(self, key: str, fields: Mapping[Any, Word]) -> None:
        self.write_many("HSET", key, list(itertools.chain.from_iterable(fields.items())))

    def write_later(self, writer: Callable[[], None]) -> None:
        """Call `writer` once, as the next batch leaves. What it writes counts as written now."""
        self._writers[writer] = None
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
        if self._durable == self._queued:
            return
        loop = asyncio.get_running_loop()
        synced = loop.create_future()
        self._waiters.append(_Waiter(self._queued, loop.time() + _COMMIT_TIMEOUT_S, synced))
        if not self._alarm:
            self._watch_deadlines(loop.time())
        if not await synced:
            raise Unavailable(
                "Redis has not confirmed the latest changes; they take effect when it is back.",
                f"Check the outcome before you ask again. {SEE_STATUS}",
                code="outcome_unknown",
            )

    async def check_leads(self) -> None:
        """Before a refusal that the caller will act on. It writes nothing, so it meets no fence otherwise."""
        try:
            await self._vault.check_leads()
        except (Deposed, Conflict):
            raise Unavailable("This process no longer leads.", "Try again.", code=STANDBY) from None

    async def once(self, key: str | None, digest: bytes, decide: Callable[[], T], kind: type[T]) -> T:
        """Run `decide` at most once for a key and commit; a repeat gets the first result again."""
        if stored := key is not None and await self._used.find(key):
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
            try:
                result = decide()
            except TycoonError:
                if key is not None:  # A successor may have taken the same key.
                    await self.check_leads()
                raise
            if key is not None:
                self._used.add(key, msgspec.msgpack.encode((digest, result)))
        await self.commit()
        return result

    async def run(self) -> None:
        tasks = Supervisor()
        tasks.start(self._used.tend(self._keep_keys_s))
        await tasks.watch(self._flush())

    async def _flush(self) -> None:
        """Whatever gathers during one sync shares the next."""
        while True:
            await self._dirty.wait()
            while self._writers:
                self._writers.popitem()[0]()
            self._dirty.clear()
            batch, self._queue, reaches = self._queue, [], self._queued
            keys, began = list(self._used.recent), time.monotonic()
            while True:
                try:
                    await self._vault.apply(self._durable, reaches, batch)
                    break
                except Unavailable as trouble:
                    if not self._trouble:
                        logs.event("store_stalled", trouble.detail, logging.WARNING)
                    self._trouble = trouble
                    await asyncio.sleep(RETRY_S)
            metrics.syncs.add(time.monotonic() - began)
            if self._trouble:
                logs.event("store_recovered", "Redis takes writes again.")
            self._trouble, self._durable = None, reaches
            self._used.on_durable(keys)
            while self._follow_ups and self._follow_ups[0][0] <= reaches:
                self._follow_ups.popleft()[1]()
            while self._waiters and self._waiters[0].writes <= reaches:
                self._wake_first(is_synced=True)

    def _watch_deadlines(self, passed: float) -> None:
        """One timer for all who wait, since one for each costs more than the rest of a commit."""
        while self._waiters and self._waiters[0].deadline <= passed:
            self._wake_first(is_synced=False)
        self._alarm = None
        if self._waiters:
            deadline = self._waiters[0].deadline
            self._alarm = asyncio.get_running_loop().call_at(deadline, self._watch_deadlines, deadline)

    def _wake_first(self, *, is_synced: bool) -> None:
        if not (synced := self._waiters.popleft().synced).done():
            synced.set_result(is_synced)
