"""What each account has, with the income that is due to it.

Every change is an Entry whose postings sum to zero, and no book but the mint is ever negative.
"""

from collections import Counter
from collections.abc import Mapping

import msgspec

from tycoon_bank.records import Account, Entry
from tycoon_core.errors import NotFound
from tycoon_core.messages.accounts import PEOPLE, AccountInfo
from tycoon_core.messages.policy import Currency
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import HOUR_S, MICROS, to_credits

MINT = "@mint"
TREASURY = "@treasury"
_HOUR_US = HOUR_S * 1_000_000


def held_book(account: str) -> str:
    return f"{account}/held"


def microseconds(seconds: float) -> int:
    return round(seconds * 1_000_000)


class Position(msgspec.Struct, gc=False):
    """An account at the instant `at_us`. Its balance includes the income that is due and has no entry yet."""

    name: str
    at_us: int
    due_micros: int
    income_carry: int
    available_micros: int
    balance_micros: int
    cap_micros: int


class Balances:
    """Changes append to `entries` and name their accounts in `touched`; whoever stores them takes them.

    `currency` and `parts`, the incomes of the teams' members, follow from the policy.
    """

    def __init__(self, accounts: dict[str, Account], books: dict[str, int]) -> None:
        self.accounts = accounts
        self.books = Counter(books)
        self.entries: list[Entry] = []
        self.touched: set[str] = set()
        self.currency = Currency()
        self.parts: Mapping[str, int] = {}

    def person(self, name: str) -> Account:
        account = self.accounts.get(name)
        if account is None or account.member.role not in PEOPLE:
            raise NotFound(f"There is no account {name!r}.", "Check the spelling.", code="unknown_account")
        return account

    def position(self, name: str, now: float) -> Position:
        account, now_us, cap = self.person(name), microseconds(now), self.cap_micros(name)
        rate = self.parts.get(name, account.income_micros) + account.extra_micros
        earned = rate * (now_us - account.paid_until_us) if rate > 0 and now_us > account.paid_until_us else 0
        due, carry = divmod(earned + account.income_carry, _HOUR_US)
        due += account.accrued_micros
        free, held = self.books.get(name, 0), self.books.get(held_book(name), 0)
        if free + held + due >= cap:
            due, carry = max(0, cap - free - held), 0
        return Position(name, now_us, due, carry, free + due, free + held + due, cap)

    def standing(self, name: str, now: float) -> Standing:
        position, account = self.position(name, now), self.accounts[name]
        income = self.parts.get(name, account.income_micros)
        return Standing(
            position.balance_micros, position.available_micros, income, max(0, account.extra_micros)
        )

    def cap_micros(self, name: str) -> int:
        account = self.accounts[name]
        if name in self.parts and self._cap_follows_income(account) and not account.closed:
            return self.parts[name] * self.currency.savings_hours
        return account.cap_micros

    def ceiling_micros(self, name: str) -> int:
        """An account with little or no income, such as one that only owns hosts, counts as a usual one."""
        usual = round(self.currency.income * MICROS) * self.currency.savings_hours
        return round(self.currency.ceiling * max(self.cap_micros(name), usual))

    def info(self, name: str, now: float) -> AccountInfo:
        account, standing = self.person(name), self.standing(name, now)
        return AccountInfo(
            name=name,
            role=account.member.role,
            unix_user=account.member.unix_user,
            balance=to_credits(standing.balance_micros),
            held=to_credits(self.books[held_book(name)]),
            available=to_credits(standing.available_micros),
            income=to_credits(standing.income_micros),
            savings_cap=to_credits(self.cap_micros(name)),
            revoked=account.member.revoked,
            closed=account.closed,
            own_income=to_credits(account.income_micros),
            extra_income=to_credits(standing.extra_micros),
            lent_income=to_credits(max(0, -account.extra_micros)),
            ceiling=to_credits(self.ceiling_micros(name)),
        )

    def pay_income(self, name: str, now: float) -> None:
        """Called before a balance moves, so that the savings cap is judged on the balance that held."""
        account = self._accrue(self.position(name, now))
        due, account.accrued_micros = account.accrued_micros, 0
        if due:
            self._post(Entry("income", now, name, [(MINT, -due), (name, due)]))

    def _prepare_move(self, position: Position, micros: int, now: float) -> None:
        """Income would triple the entries of busy transfers, so within an hour it gets one only if it must.

        It must if it is about to be spent, or would no longer fit under the cap.
        """
        if (
            self.accounts[position.name].paid_until_us // _HOUR_US != position.at_us // _HOUR_US
            or position.available_micros + micros < position.due_micros
            or position.balance_micros + micros > position.cap_micros
        ):
            self.pay_income(position.name, now)
        else:
            self._accrue(position)

    def _cap_follows_income(self, account: Account) -> bool:
        return account.cap_micros == account.income_micros * self.currency.savings_hours

    def _accrue(self, position: Position) -> Account:
        """Count income up to that instant, so that its rate can change without an entry in the journal."""
        account = self.accounts[position.name]
        account.accrued_micros, account.income_carry = position.due_micros, position.income_carry
        # When the clock steps back, time already paid for is not paid again. A clock that was far ahead
        # paid no more than the savings cap, so it delays income by no more than the usual cap's worth.
        if account.paid_until_us <= position.at_us:
            account.paid_until_us = position.at_us
        else:
            latest_us = position.at_us + self.currency.savings_hours * _HOUR_US
            account.paid_until_us = min(account.paid_until_us, latest_us)
        self.touched.add(position.name)
        return account

    def _post(self, entry: Entry) -> None:
        books, postings, total = self.books, [], 0
        for book, micros in entry.postings:
            if micros:
                postings.append((book, micros))
                total += micros
                if micros < 0 and books[book] + micros < 0 and book != MINT:
                    raise AssertionError(f"{entry} would overdraw {book}")
        if total:
            raise AssertionError(f"{entry} would unbalance the books")
        for book, micros in postings:
            books[book] += micros
        entry.postings = postings
        self.entries.append(entry)
