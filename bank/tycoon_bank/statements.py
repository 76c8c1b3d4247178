"""Statements: an index of the journal with one line for each job, transfer and day of income or earnings.

Reading one costs the lines shown, however long the account's history is.
"""

import msgspec

from tycoon_bank.ledger import TREASURY, held_book
from tycoon_bank.records import Entry
from tycoon_core.messages.accounts import AccountInfo, Statement, StatementLine
from tycoon_core.money import to_credits
from tycoon_core.service.store import Store

_DAY_S = 86400
_Label = tuple[str, int, str, str]
"""A line's kind, its number (the job, the day or the journal entry), the other party and the memo."""

# One script, so that the lines and the balance are of the same instant.
_READ = """
local latest = redis.call('ZRANGE', KEYS[1], -ARGV[1], -1, 'WITHSCORES')
local rows = {}
for i = 1, #latest, 2 do
  rows[#rows + 1] = {latest[i], latest[i + 1], redis.call('HGET', KEYS[2], latest[i])}
end
return {redis.call('HGET', KEYS[3], ARGV[2]) or '0', redis.call('HGET', KEYS[3], ARGV[3]) or '0', rows}
"""


def record(store: Store, number: int, entry: Entry) -> None:
    def add(account: str, label: _Label, micros: int) -> None:
        line = msgspec.msgpack.encode(label)
        store.write("HINCRBY", f"lines:{account}", line, micros)
        store.write("ZADD", f"statement:{account}", entry.at, line)

    postings, day = dict(entry.postings), int(entry.at // _DAY_S)
    moved = postings.get(entry.account, 0)
    if entry.kind in ("opening", "rebalance") and moved:
        add(entry.account, (entry.kind, number, "", ""), moved)
    elif entry.kind == "income":
        add(entry.account, ("income", day, "", ""), moved)
    elif entry.kind == "closing" and entry.other == TREASURY:
        add(entry.account, ("closing", number, "", ""), moved)
    elif entry.kind in ("transfer", "closing"):
        add(entry.account, (entry.kind, number, entry.other, entry.memo), moved)
        add(entry.other, (entry.kind, number, entry.account, entry.memo), -moved)
    elif entry.kind == "claim" and entry.payee:
        add(entry.payee, ("earnings", day, entry.other, ""), postings[entry.payee])
    for job, micros in entry.charged_micros.items():
        add(entry.account, ("job", job, entry.other, ""), -micros)


async def read(store: Store, account: AccountInfo, limit: int) -> Statement:
    """Call with the account's income paid up and committed."""
    name = account.name
    keys = [f"statement:{name}", f"lines:{name}", "books"]
    available, held, rows = await store.read_script(_READ, keys, limit, name, held_book(name))
    lines, earlier_micros = [], int(available) + int(held)
    for line, at, micros in rows:
        kind, number, other, memo = msgspec.msgpack.decode(line)
        earlier_micros -= int(micros)
        job = number if kind == "job" else None
        lines.append(StatementLine(float(at), kind, to_credits(int(micros)), job, other, memo))
    account.available, account.held = to_credits(int(available)), to_credits(int(held))
    account.balance = to_credits(int(available) + int(held))
    return Statement(account, to_credits(earlier_micros), lines)
