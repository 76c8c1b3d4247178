"""The ledger on disk: a hash-chained journal with a signed head, and the balances it adds up to.

Nobody without the bank's key can alter, drop or add an entry and still pass the audit. The policy is
signed too, and the head names it, so it can be neither changed, removed nor put back to an older one.
Old entries give way to a signed checkpoint, from which the chain goes on: see `tycoon_bank.pruning`.
"""

import hashlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from tycoon_bank.ledger import Ledger
from tycoon_bank.records import Account, Checkpoint, Hold
from tycoon_bank.rights import Groups
from tycoon_bank.statements import Statements
from tycoon_core.errors import Conflict, Forbidden
from tycoon_core.messages.policy import Policy
from tycoon_core.messages.settlement import BatchReceipt, Receipt
from tycoon_core.service.store import Store
from tycoon_core.signing import Key, Signable, Signed, verify

T = TypeVar("T")
S = TypeVar("S", bound=Signable)
FORMAT = 2
"""Format 1 had no policy, owners, closed accounts or checkpoint, and reads as this one as it is."""
_PAGE = 500
_OF_VOUCHERS = ("voucher", "claim", "expiry")
_SNAPSHOT = """
return {redis.call('HGETALL', KEYS[1]), redis.call('HGETALL', KEYS[2]), redis.call('HGETALL', KEYS[3]),
        redis.call('GET', KEYS[4]) or '', redis.call('LLEN', KEYS[5]), redis.call('GET', KEYS[6]) or '',
        redis.call('GET', KEYS[7]) or ''}
"""
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode


class Charter(Signable, frozen=True, tag="tycoon.charter.v1"):
    """The policy, with the Unix groups as they were last seen. `serial` counts changes to either.

    `made_from` is the revision of the export that `changed_by` applied, if the last change was that.
    """

    serial: int = 0
    revision: int = 0
    policy: Policy = msgspec.field(default_factory=Policy)
    groups: Groups = msgspec.field(default_factory=dict)
    changed_by: str = ""
    made_from: int | None = None


class Snapshot(NamedTuple):
    """What Redis held at one instant. Whatever cannot be trusted is left out, and named in `damage`.

    `length` counts the entries that follow the checkpoint.
    """

    ledger: Ledger
    head: Receipt | None
    length: int
    damage: list[str]
    charter: Charter
    checkpoint: Checkpoint = Checkpoint()


def chain(previous_digest: bytes, entry: bytes) -> bytes:
    return hashlib.sha256(previous_digest + entry).digest()


def unseal(stored: bytes, kind: type[S], bank_key: bytes) -> S | None:
    """None if the bank has not signed it."""
    try:
        return verify(_decode(stored, type=Signed), kind, bank_key)
    except (ValueError, RecursionError, Forbidden):
        return None


async def read_snapshot(store: Store, bank_key: bytes) -> Snapshot:
    keys = ["accounts", "books", "holds", "head", "journal", "charter", "checkpoint"]
    accounts, books, holds, signed_head, length, signed_charter, signed_checkpoint = await store.read_script(
        _SNAPSHOT, keys
    )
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
    head = unseal(signed_head, Receipt, bank_key)
    if not head and (signed_head or length or accounts or signed_checkpoint):
        damage.append("The journal's head is not signed by the bank.")
    charter = unseal(signed_charter, Charter, bank_key) if signed_charter else Charter()
    if not charter:
        damage.append("The stored teams and currency are not signed by the bank.")
    elif head and head.charter != charter.serial:
        damage.append("The stored teams and currency are not the latest that the bank signed.")
    checkpoint = unseal(signed_checkpoint, Checkpoint, bank_key) if signed_checkpoint else Checkpoint()
    if not checkpoint:
        damage.append("The journal's checkpoint is not signed by the bank.")
    return Snapshot(ledger, head, length, damage, charter or Charter(), checkpoint or Checkpoint())


async def read_entries(store: Store, length: int, skip: int = 0) -> AsyncIterator[list[bytes]]:
    for start in range(skip, length, _PAGE):
        yield await store.read("LRANGE", "journal", start, min(start + _PAGE, length) - 1)


class Journal:
    def __init__(self, store: Store, key: Key, snapshot: Snapshot) -> None:
        if snapshot.damage:  # To go on would put the bank's signature on someone else's work.
            raise Conflict(snapshot.damage[0], "Restore Redis's data from a backup.", code="damaged_books")
        self.ledger = snapshot.ledger
        self.charter = snapshot.charter
        self.statements = Statements(store)
        self._store = store
        self._key = key
        head = snapshot.head
        self.length, self.digest = (head.entry, head.digest) if head else (0, b"")
        self._unwritten: list[bytes] = []
        self._receipts: list[Receipt] = []
        """For the same entries, and not yet signed."""
        self._signed: tuple[Receipt, Signed] | None = None

    def record_charter(self, charter: Charter, now: float) -> None:
        """Call `save` before the next await."""
        self.charter = msgspec.structs.replace(charter, serial=self.charter.serial + 1)
        signed = self._key.sign(self.charter)
        self._store.write("SET", "charter", _encode(signed))
        digest = hashlib.sha256(signed.payload).hexdigest()
        self.ledger.note_policy(charter.changed_by, self.charter.serial, digest, now)

    def save(self) -> None:
        """Chain the ledger's new entries. They are stored by the next sync, with all that they touched."""
        if self.ledger.entries or self.ledger.touched:
            self._chain()
            self._store.write_later(self._write)

    def receipt(self, kind: str) -> Signed:
        """For the last entry of this kind. Call right after the `save` that chained it."""
        at = -1
        while self._receipts[at].kind != kind:
            at -= 1
        return self._sign(self._receipts[at])

    def batch_receipt(self, count: int) -> Signed:
        """One signature for the last `count` entries. Call right after the `save` that chained them."""
        transfers = [(each.entry, each.reference, each.postings) for each in self._receipts[-count:]]
        return self._key.sign(BatchReceipt(self.length, self.digest, transfers))

    def _chain(self) -> None:
        entries, self.ledger.entries = self.ledger.entries, []
        for entry in entries:
            data = _encode(entry)
            self.length, self.digest = self.length + 1, chain(self.digest, data)
            receipt = Receipt(
                self.length, self.digest, entry.kind, entry.reference, entry.postings, self.charter.serial
            )
            self._unwritten.append(data)
            self._receipts.append(receipt)
            self.statements.record(self.length, entry)

    def _sign(self, receipt: Receipt) -> Signed:
        """The head is the last entry's receipt, which a caller has often had signed already."""
        if not self._signed or self._signed[0] is not receipt:
            self._signed = receipt, self._key.sign(receipt)
        return self._signed[1]

    def _write(self) -> None:
        """Once for each sync, so that a balance or the head is written once however often it has moved."""
        self._chain()  # What is stored of the ledger is never ahead of the journal.
        store, ledger = self._store, self.ledger
        unwritten, receipts, self._unwritten, self._receipts = self._unwritten, self._receipts, [], []
        touched, ledger.touched = ledger.touched, set()
        books = {book: ledger.books[book] for each in receipts for book, _ in each.postings}
        vouchers = {each.reference for each in receipts if each.kind in _OF_VOUCHERS}
        holds = {each: _encode(ledger.holds[each]) for each in vouchers if each in ledger.holds}
        store.write_many("RPUSH", "journal", unwritten)
        store.write_fields("accounts", {name: _encode(ledger.accounts[name]) for name in touched})
        store.write_fields("books", books)
        store.write_fields("holds", holds)
        store.write_many("HDEL", "holds", list(vouchers - holds.keys()))
        if receipts:
            store.write("SET", "head", _encode(self._sign(receipts[-1])))
