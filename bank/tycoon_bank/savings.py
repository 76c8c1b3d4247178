"""Savings follow a change of income, since an account whose income alone rose would pace itself as if broke.

An account's *endowment* is the savings that it has been given for its income. It gets only what its new
income calls for beyond that, and gives only out of that, so going back and forth moves nothing twice.
"""

from collections.abc import Collection, Mapping

from tycoon_bank.incomes import split
from tycoon_bank.ledger import Ledger

MEMORY_S = 30 * 86400
"""After this long an endowment is forgotten, and a rise counts as new."""


def rebalance(
    ledger: Ledger, old_incomes: Mapping[str, int], now: float, only: Collection[str] | None = None
) -> None:
    """Call once the incomes have changed. With `only`, nothing is minted and nobody else is touched.

    Those whose income fell give what the others lack, but keep an opening balance for their new income.
    """
    hours = ledger.currency.opening_hours
    lacks, spares = {}, {}
    for name, old_income in sorted(old_incomes.items()):
        account, standing = ledger.accounts[name], ledger.standing(name, now)
        if account.member.revoked or (only is not None and name not in only):
            continue
        if now >= account.endowed_until:
            account.endowed_micros, account.endowed_until = old_income * hours, now + MEMORY_S
        opening = standing.income_micros * hours
        gaps = [
            opening - had for had in (old_income * hours, account.endowed_micros, standing.balance_micros)
        ]
        if min(gaps) > 0:
            lacks[name] = min(gaps)
        elif max(gaps) < 0 < standing.available_micros:
            spares[name] = min(-max(gaps), standing.available_micros)
    moved = min(sum(lacks.values()), sum(spares.values()))
    given = split(moved, spares)
    for name, spare in spares.items():
        # A newcomer's opening balance was worked out before its team was known.
        _move(ledger, name, -(spare if name in ledger.newcomers else given[name]), 0, now)
    for name, micros in split(moved, lacks).items():
        _move(ledger, name, micros, lacks[name] - micros if only is None else 0, now)


def _move(ledger: Ledger, name: str, moved_micros: int, minted_micros: int, now: float) -> None:
    if moved_micros or minted_micros:
        account = ledger.accounts[name]
        account.endowed_micros += moved_micros + minted_micros
        account.endowed_until = now + MEMORY_S
        ledger.endow(name, moved_micros, minted_micros, now)
