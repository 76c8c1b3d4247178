"""The idempotency keys that have been used, each with its request's digest and its result.

They are kept in two generations. When the younger has been filled for long enough, it replaces the older.
"""

import asyncio
import contextlib
from array import array
from collections import Counter
from typing import TYPE_CHECKING

from tycoon_core.ages import RunningTime, sweep_every_s
from tycoon_core.bounds import DAY_S
from tycoon_core.errors import Unavailable

if TYPE_CHECKING:
    from tycoon_core.service.store import Store

LEAST_KEEP_S = 7 * DAY_S
"""Well beyond the life of a voucher, whose id is such a key."""
_YOUNGER, _OLDER, _AGE = "once", "once:older", "once:age"


class _Filter:
    """Says of nearly all new keys that they are new, which spares a request its trips to Redis.

    It is a Bloom filter that gains a larger layer whenever the last is full, so it stays that good.
    """

    _FIRST_WORDS = 1 << 14
    _KEYS_A_WORD = 2

    def __init__(self) -> None:
        self._layers = [array("Q", [0]) * self._FIRST_WORDS]
        self._in_last = 0
        self.complete = False

    def add(self, key: str) -> None:
        if self._in_last >= self._KEYS_A_WORD * len(self._layers[-1]):
            self._layers.append(array("Q", [0]) * (4 * len(self._layers[-1])))
            self._in_last = 0
        self._in_last += 1
        layer, (word, bits) = self._layers[-1], self._place(key)
        layer[word % len(layer)] |= bits

    def may_hold(self, key: str) -> bool:
        word, bits = self._place(key)
        return not self.complete or bits in [layer[word % len(layer)] & bits for layer in self._layers]

    def _place(self, key: str) -> tuple[int, int]:
        number = hash(key)
        return number >> 18, 1 << (number & 63) | 1 << (number >> 6 & 63) | 1 << (number >> 12 & 63)


class UsedKeys:
    """A key stays in memory until it is on disk and no lookup that might have missed it is under way."""

    def __init__(self, store: "Store") -> None:
        self._store = store
        self.recent: dict[str, bytes] = {}
        self._lookups: Counter[str] = Counter()
        self._filter = _Filter()

    async def find(self, key: str) -> bytes | None:
        if not self._filter.may_hold(key):
            return None
        self._lookups[key] += 1
        try:
            # The younger first, since a key only ever moves to the older.
            return (
                self.recent.get(key)
                or await self._store.read("HGET", _YOUNGER, key)
                or await self._store.read("HGET", _OLDER, key)
                or self.recent.get(key)
            )
        finally:
            self._lookups[key] -= 1
            if not self._lookups[key]:
                del self._lookups[key]

    def add(self, key: str, value: bytes) -> None:
        self._filter.add(key)
        self.recent[key] = value
        self._store.write("HSET", _YOUNGER, key, value)

    def on_durable(self, keys: list[str]) -> None:
        for key in keys:
            if key not in self._lookups:
                del self.recent[key]

    async def tend(self, keep_s: float) -> None:
        """Every key lasts at least `keep_s` of running time, and at most twice that. 0 means for ever."""
        while True:
            with contextlib.suppress(Unavailable):
                if not self._filter.complete:
                    await self._learn()
                if not keep_s:
                    return
                age = RunningTime(float(await self._store.read("GET", _AGE) or 0))
                while age.now_s() < keep_s:
                    await asyncio.sleep(sweep_every_s(keep_s))
                    self._store.check_writable()
                    self._store.write("SET", _AGE, age.now_s())
                self._retire()
                continue
            await asyncio.sleep(1)

    def _retire(self) -> None:
        store = self._store
        store.write("UNLINK", _OLDER)
        store.write("HSET", _YOUNGER, "", "")  # RENAME fails without a source.
        store.write("RENAME", _YOUNGER, store.key(_OLDER))
        store.write("SET", _AGE, 0)
        self._filter = _Filter()

    async def _learn(self) -> None:
        await self._store.commit()
        for generation in (_YOUNGER, _OLDER):
            cursor = None
            while cursor != 0:
                cursor, page = await self._store.read("HSCAN", generation, cursor or 0, "COUNT", 1000)
                for key in page:
                    self._filter.add(key.decode())
        self._filter.complete = True
