"""Recomputes the books from the journal alone, and compares them with what the bank works from."""

from collections import Counter

import msgspec

from tycoon_bank.balances import MINT, TREASURY, held_book
from tycoon_bank.journal import Snapshot, chain
from tycoon_bank.records import Checkpoint, Entry
from tycoon_core.errors import Conflict
from tycoon_core.messages.accounts import PEOPLE, AuditReport
from tycoon_core.money import to_credits

_MAX_PROBLEMS = 20
_NOT_SIGNED = "The journal is not the one that the bank signed: an entry was changed, added or removed."
decode_entry = msgspec.msgpack.Decoder(Entry).decode


class Auditor:
    def __init__(self, start: Checkpoint | None = None, known: Checkpoint | None = None) -> None:
        """Audit the entries that follow `start`, or else all. Those up to `known` need no replay."""
        self._start = start or Checkpoint()
        known = known or self._start
        self._books = Counter({book: int(micros) for book, micros in known.books.items()})
        self._vouchers = Counter(known.vouchers)
        self._terms = dict(known.terms)
        self._charter, self._at = known.charter, known.at
        self._entries, self._digest = known.entry, known.digest
        self._problems: list[str] = []

    def replay(self, data: bytes) -> None:
        self._entries += 1
        self._digest = chain(self._digest, data)
        try:
            entry = decode_entry(data)
        except (ValueError, RecursionError):
            self._fault(f"Entry {self._entries} is unreadable.")
            return
        self._at = entry.at
        if sum(micros for _, micros in entry.postings):
            self._fault(f"Entry {self._entries} does not balance.")
        for book, micros in entry.postings:
            self._books[book] += micros
            if book == MINT and entry.kind not in ("opening", "income", "rebalance"):
                self._fault(f"Entry {self._entries} makes money in a {entry.kind}.")
            if book != MINT and self._books[book] < 0:
                self._fault(f"Entry {self._entries} overdraws {book}.")
            if book == held_book(entry.account):
                self._move_voucher(entry.reference, micros)
        if entry.terms:
            self._terms[entry.account] = (*entry.terms, entry.payee)
        if entry.kind == "policy":
            self._charter = entry.reference

    def _move_voucher(self, voucher: str, micros: int) -> None:
        self._vouchers[voucher] += micros
        if self._vouchers[voucher] < 0:
            self._fault(f"Entry {self._entries} pays more than its voucher held.")
        if not self._vouchers[voucher]:
            del self._vouchers[voucher]

    def checkpoint(self, entry: int, digest: bytes) -> Checkpoint:
        """Of what has been replayed, which must be faultless and end where the bank signed that it did."""
        if (entry, digest) != (self._entries, self._digest):
            self._fault(_NOT_SIGNED)
        if self._problems:
            raise Conflict(self._problems[0], "See `tycoon audit`.", code="damaged_books")
        books = {book: str(micros) for book, micros in self._books.items() if micros}
        vouchers, terms = dict(self._vouchers), dict(self._terms)
        return Checkpoint(entry, digest, self._at, books, vouchers, terms, self._charter)

    def report(self, stored: Snapshot, acknowledged: int) -> AuditReport:
        """`acknowledged` is how many entries the bank knows it had written before the snapshot."""
        for problem in stored.damage:
            self._fault(problem)
        if stored.head and (stored.head.entry, stored.head.digest) != (self._entries, self._digest):
            self._fault(_NOT_SIGNED)
        if self._entries < acknowledged:
            self._fault(f"The journal has {self._entries} entries, but the bank has written {acknowledged}.")
        if self._charter != str(stored.charter.serial):
            self._fault("The stored teams and currency are not those in the journal.")
        ledger = stored.ledger
        for book in sorted(self._books.keys() | ledger.books.keys()):
            if self._books[book] != ledger.books[book]:
                self._fault(f"The stored balance of {book} is not what the journal adds up to.")
        if self._vouchers != Counter({voucher: hold.left_micros for voucher, hold in ledger.holds.items()}):
            self._fault("The open vouchers are not those in the journal.")
        for name in sorted(self._terms.keys() | ledger.accounts.keys()):
            account = ledger.accounts.get(name)
            if not account or self._terms.get(name) != (
                account.member,
                account.income_micros,
                account.cap_micros,
                account.payee,
            ):
                self._fault(f"The stored key or settings of {name} are not those in the journal.")
        people = [name for name, (member, *_) in self._terms.items() if member.role in PEOPLE]
        return AuditReport(
            ok=not self._problems,
            entries=self._entries,
            accounts=len(people),
            issued=to_credits(-self._books[MINT]),
            in_accounts=to_credits(sum(self._books[name] for name in people)),
            held=to_credits(sum(self._books[held_book(name)] for name in people)),
            treasury=to_credits(self._books[TREASURY]),
            problems=self._problems,
            replayed=self._entries - self._start.entry,
            checkpoint=self._start.entry,
            checkpoint_at=self._start.at,
        )

    def _fault(self, problem: str) -> None:
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)
