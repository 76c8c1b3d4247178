"""The ledger on disk: a hash-chained journal with a signed head, and the balances it adds up to.

Nobody without the bank's key can alter, drop or add an entry and still pass the audit.
"""

import hashlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from tycoon_bank import statements
from tycoon_bank.ledger import Account, Hold, Ledger
from tycoon_core.messages.settlement import Receipt
from tycoon_core.service.store import Store
from tycoon_core.signing import Key, Signed, peek

FORMAT = 1
_PAGE = 500
_SNAPSHOT = """
return {redis.call('HGETALL', KEYS[1]), redis.call('HGETALL', KEYS[2]), redis.call('HGETALL', KEYS[3]),
        redis.call('GET', KEYS[4]) or '', redis.call('LLEN', KEYS[5])}
"""
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode


class Snapshot(NamedTuple):
    """What Redis held at one instant."""

    ledger: Ledger
    head: Signed | None
    length: int


def chain(previous_digest: bytes, entry: bytes) -> bytes:
    return hashlib.sha256(previous_digest + entry).digest()


async def read_snapshot(store: Store) -> Snapshot:
    keys = ["accounts", "books", "holds", "head", "journal"]
    *hashes, head, length = await store.read_script(_SNAPSHOT, keys)
    accounts, books, holds = (zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True) for flat in hashes)
    ledger = Ledger(
        {name: _decode(data, type=Account) for name, data in accounts},
        {name: int(micros) for name, micros in books},
        {name: _decode(data, type=Hold) for name, data in holds},
    )
    return Snapshot(ledger, _decode(head, type=Signed) if head else None, length)


async def read_entries(store: Store, length: int) -> AsyncIterator[list[bytes]]:
    for start in range(0, length, _PAGE):
        yield await store.read("LRANGE", "journal", start, min(start + _PAGE, length) - 1)


class Journal:
    def __init__(self, store: Store, key: Key, snapshot: Snapshot) -> None:
        self.ledger = snapshot.ledger
        self._store = store
        self._key = key
        head = snapshot.head and peek(snapshot.head, Receipt)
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
