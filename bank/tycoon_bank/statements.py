"""Statements: an index of the journal with one line for each job, transfer and day of income or earnings.

Reading one costs the lines shown, however long the account's history is, and writes nothing. A line's age is
that of its latest movement, and it may outlast that movement's entry.
"""

from collections.abc import Iterable, Iterator

import msgspec

from tycoon_bank.balances import TREASURY, Balances, held_book
from tycoon_bank.records import Account, Entry
from tycoon_core.bounds import DAY_S
from tycoon_core.messages.accounts import AccountInfo, Statement, StatementLine
from tycoon_core.money import to_credits
from tycoon_core.service.store import Store

_Label = tuple[str, int, str, str]
"""A line's kind, its number (the job, the day or the journal entry), the other party and the memo."""
_Line = tuple[str, bytes, float]
"""An account, an encoded label, and the time of a movement."""
_encode = msgspec.msgpack.encode

# One script, so that the lines and the balance are of the same instant.
_READ = """
local latest = redis.call('ZRANGE', KEYS[1], -ARGV[1], -1, 'WITHSCORES')
local rows = {}
for i = 1, #latest, 2 do
  rows[#rows + 1] = {latest[i], latest[i + 1], redis.call('HGET', KEYS[2], latest[i])}
end
return {redis.call('HGET', KEYS[3], ARGV[2]) or '0', redis.call('HGET', KEYS[3], ARGV[3]) or '0',
        redis.call('HGET', KEYS[4], ARGV[2]), redis.call('HGET', KEYS[2], ARGV[4]) or '0', rows}
"""
_LATEST_MOVEMENTS = """
local times = {}
for i, key in ipairs(KEYS) do times[i] = redis.call('ZSCORE', key, ARGV[i]) or '' end
return times
"""


def _income(at: float) -> _Label:
    return "income", int(at // DAY_S), "", ""


def _movements(number: int, entry: Entry) -> Iterator[tuple[str, _Label, int]]:
    """The account, the line and the micro-credits of each."""
    postings = dict(entry.postings)
    moved = postings.get(entry.account, 0)
    if entry.kind in ("opening", "rebalance") and moved:
        yield entry.account, (entry.kind, number, "", ""), moved
    elif entry.kind == "income":
        yield entry.account, _income(entry.at), moved
    elif entry.kind == "closing" and entry.other == TREASURY:
        yield entry.account, ("closing", number, "", ""), moved
    elif entry.kind in ("transfer", "closing"):
        yield entry.account, (entry.kind, number, entry.other, entry.memo), moved
        yield entry.other, (entry.kind, number, entry.account, entry.memo), -moved
    elif entry.kind == "claim" and entry.payee:
        yield entry.payee, ("earnings", int(entry.at // DAY_S), entry.other, ""), postings[entry.payee]
    for job, micros in entry.charged_micros.items():
        yield entry.account, ("job", job, entry.other, ""), -micros


class Statements:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._moved: set[tuple[str, bytes]] | None = None
        """The lines that have moved since `drop` began to read."""

    def record(self, number: int, entry: Entry) -> None:
        for account, label, micros in _movements(number, entry):
            line = _encode(label)
            self._store.write("HINCRBY", f"lines:{account}", line, micros)
            self._store.write("ZADD", f"statement:{account}", entry.at, line)
            if self._moved is not None:
                self._moved.add((account, line))

    async def note_pruned(self, entries: Iterable[tuple[int, Entry]], stamp_s: float) -> None:
        """List the lines whose latest movement is among these entries, for `drop`. A repeat is harmless."""
        times = {
            (account, _encode(label)): entry.at
            for number, entry in entries
            for account, label, _ in _movements(number, entry)
        }
        if lines := await self._unmoved([(account, line, at) for (account, line), at in times.items()]):
            self._store.write("RPUSH", "aging_lines", _encode((stamp_s, lines)))

    async def drop(self, cutoff_s: float) -> bool:
        """Delete the first batch of listed lines, if it is old enough. Call committed, one call at a time."""
        if not (stored := await self._store.read("LINDEX", "aging_lines", 0)):
            return False
        try:
            stamp_s, lines = msgspec.msgpack.decode(stored, type=tuple[float, list[_Line]])
        except (ValueError, RecursionError):
            stamp_s, lines = cutoff_s, []
        if stamp_s > cutoff_s:
            return False
        self._moved = moved = set[tuple[str, bytes]]()
        try:
            await self._store.commit()
            lines = await self._unmoved(lines)
        finally:
            self._moved = None
        for account, line, _ in lines:
            if (account, line) not in moved:
                self._store.write("HDEL", f"lines:{account}", line)
                self._store.write("ZREM", f"statement:{account}", line)
        self._store.write("LPOP", "aging_lines")
        return True

    async def _unmoved(self, lines: list[_Line]) -> list[_Line]:
        """Times are only matched, never ordered, so a clock that has jumped makes no line seem old."""
        keys = [f"statement:{account}" for account, _, _ in lines]
        times = await self._store.read_script(_LATEST_MOVEMENTS, keys, *(line for _, line, _ in lines))
        return [line for line, at in zip(lines, times, strict=True) if at and float(at) == line[2]]

    async def read(self, ledger: Balances, account: AccountInfo, limit: int, now: float) -> Statement:
        """Call with the account committed. Income that is due shows as today's, before it has an entry."""
        name, today = account.name, _encode(_income(now))
        keys = [f"statement:{name}", f"lines:{name}", "books", "accounts"]
        available, held, terms, paid_today, rows = await self._store.read_script(
            _READ, keys, limit, name, held_book(name), today
        )
        books = {name: int(available), held_book(name): int(held)}
        then = Balances({name: msgspec.msgpack.decode(terms, type=Account)}, books)
        then.currency, then.parts = ledger.currency, ledger.parts
        standing = then.standing(name, now)
        if due := standing.available_micros - books[name]:
            rows = [*(row for row in rows if row[0] != today), (today, now, int(paid_today) + due)][-limit:]
        lines, earlier_micros = [], standing.balance_micros
        for line, at, micros in rows:
            kind, number, other, memo = msgspec.msgpack.decode(line)
            earlier_micros -= int(micros)
            job = number if kind == "job" else None
            lines.append(StatementLine(float(at), kind, to_credits(int(micros)), job, other, memo))
        account.available, account.held = to_credits(standing.available_micros), to_credits(int(held))
        account.balance = to_credits(standing.balance_micros)
        return Statement(account, to_credits(earlier_micros), lines)
