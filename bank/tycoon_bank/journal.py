"""The ledger on disk: a hash-chained journal with a signed head, and the balances it adds up to.

Nobody without the bank's key can alter, drop or add an entry and still pass the audit.
"""

import hashlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from tycoon_bank import statements
from tycoon_bank.ledger import Account, Hold, Ledger
from tycoon_core.errors import Conflict, Forbidden
from tycoon_core.messages.settlement import Receipt
from tycoon_core.service.store import Store
from tycoon_core.signing import Key, Signed, verify

T = TypeVar("T")
FORMAT = 1
_PAGE = 500
_SNAPSHOT = """
return {redis.call('HGETALL', KEYS[1]), redis.call('HGETALL', KEYS[2]), redis.call('HGETALL', KEYS[3]),
        redis.call('GET', KEYS[4]) or '', redis.call('LLEN', KEYS[5])}
"""
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode


class Snapshot(NamedTuple):
    """What Redis held at one instant. Whatever cannot be trusted is left out, and named in `damage`."""

    ledger: Ledger
    head: Receipt | None
    length: int
    damage: list[str]


def chain(previous_digest: bytes, entry: bytes) -> bytes:
    return hashlib.sha256(previous_digest + entry).digest()


async def read_snapshot(store: Store, bank_key: bytes) -> Snapshot:
    keys = ["accounts", "books", "holds", "head", "journal"]
    accounts, books, holds, signed_head, length = await store.read_script(_SNAPSHOT, keys)
    damage = []

    def parse(what: str, flat: list[bytes], read: Callable[[bytes], T]) -> dict[str, T]:
        values = {}
        for name, data in zip(flat[::2], flat[1::2], strict=True):
            try:
                values[name.decode()] = read(data)
            except (ValueError, RecursionError):
                damage.append(f"The stored {what} {name.decode(errors='replace')!r} is unreadable.")
        return values

    ledger = Ledger(
        parse("account", accounts, partial(_decode, type=Account)),
        parse("balance", books, int),
        parse("voucher", holds, partial(_decode, type=Hold)),
    )
    head = None
    if signed_head or length or accounts:
        try:
            head = verify(_decode(signed_head, type=Signed), Receipt, bank_key)
        except (ValueError, Forbidden):
            damage.append("The journal's head is not signed by the bank.")
    return Snapshot(ledger, head, length, damage)


async def read_entries(store: Store, length: int) -> AsyncIterator[list[bytes]]:
    for start in range(0, length, _PAGE):
        yield await store.read("LRANGE", "journal", start, min(start + _PAGE, length) - 1)


class Journal:
    def __init__(self, store: Store, key: Key, snapshot: Snapshot) -> None:
        if snapshot.damage:  # To go on would put the bank's signature on someone else's work.
            raise Conflict(snapshot.damage[0], "Restore Redis's data from a backup.", code="damaged_books")
        self.ledger = snapshot.ledger
        self._store = store
        self._key = key
        head = snapshot.head
        self.length, self._digest = (head.entry, head.digest) if head else (0, b"")

    def record(self, *accounts: str) -> Signed:
        """Queue the ledger's new entries and all they touched; return the receipt for the last."""
        store, ledger = self._store, self.ledger
        entries, ledger.entries = ledger.entries, []
        touched = set(accounts)
        for entry in entries:
            data = _encode(entry)
            self.length, self._digest = self.length + 1, chain(self._digest, data)
            store.write("RPUSH", "journal", data)
            statements.record(store, self.length, entry)
            touched.add(entry.account)
            if entry.kind in ("voucher", "claim", "expiry"):
                if hold := ledger.holds.get(entry.reference):
                    store.write("HSET", "holds", entry.reference, _encode(hold))
                else:
                    store.write("HDEL", "holds", entry.reference)
        for name in touched:
            store.write("HSET", "accounts", name, _encode(ledger.accounts[name]))
        for book in {book for entry in entries for book, _ in entry.postings}:
            store.write("HSET", "books", book, ledger.books[book])
        last = entries[-1]
        receipt = self._key.sign(Receipt(self.length, self._digest, last.kind, last.reference, last.postings))
        store.write("SET", "head", _encode(receipt))
        return receipt
