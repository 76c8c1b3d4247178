"""The bank's figures for Prometheus: totals of the books, without income that is due but not yet in them."""

from collections.abc import Iterator

from tycoon_bank.balances import MINT, TREASURY, held_book
from tycoon_bank.journal import Journal
from tycoon_core.messages.accounts import PEOPLE
from tycoon_core.money import to_credits
from tycoon_core.service.metrics import Figure


def figures(journal: Journal) -> Iterator[Figure]:
    ledger, books = journal.ledger, journal.ledger.books
    micros = {
        "accounts": sum(books[name] for name in ledger.accounts),
        "held": sum(books[held_book(name)] for name in ledger.accounts),
        "treasury": books[TREASURY],
    }
    people = sum(each.member.role in PEOPLE and not each.closed for each in ledger.accounts.values())
    yield Figure(
        "credits", "Credits in the books", {book: to_credits(micros[book]) for book in micros}, ("book",)
    )
    yield Figure(
        "issued_credits", "Credits that were issued; the books add up to it", to_credits(-books[MINT])
    )
    yield Figure("accounts", "Open accounts", people)
    yield Figure("vouchers", "Open vouchers", len(ledger.holds))
    yield Figure("journal_entries", "Entries in the journal, pruned ones too", journal.length, kind="counter")
