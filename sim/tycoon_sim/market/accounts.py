"""The users' money, in the bank's own ledger. Hosts charge it directly, as if every voucher came at once."""

import math
from dataclasses import dataclass

from tycoon_bank.balances import TREASURY
from tycoon_bank.ledger import Ledger
from tycoon_core.messages.accounts import NewAccount
from tycoon_core.messages.settlement import Standing
from tycoon_core.money import HOUR_S, to_micros
from tycoon_core.signing import Key
from tycoon_hostagent.floor import TICK_S


@dataclass(eq=False, slots=True)
class Account:
    """`standing` is as last read. Rates are per hour."""

    name: str
    standing: Standing
    cap_micros: int
    opening_micros: int
    jobs: int = 0
    """Those that wait or run."""
    arrears_micros: int = 0
    funded: float = 1.0
    """The part of its bids that counts in auctions."""
    paying_micros: float = 0.0
    moved_micros: float = 0.0
    """Income less spending, since the standing was read."""

    @property
    def net_micros(self) -> float:
        return self.standing.income_micros - self.paying_micros

    def cover(self, bids_micros: float, rents_micros: float) -> float:
        """The part of its bids that it can pay for a host's next tick. Broke, it bids its income."""
        standing = self.standing
        means = standing.available_micros * HOUR_S / TICK_S + standing.income_micros - rents_micros
        return 0.0 if self.arrears_micros or means <= 0 else min(1.0, means / (bids_micros or 1))

    def steady_s(self, drift: float) -> float:
        """The time until it is broke, out of arrears, or off its standing by `drift` of its first balance."""
        net, moved, balance = self.net_micros, self.moved_micros, self.standing.balance_micros
        leeway = drift * max(self.opening_micros, balance)
        if net > 1 and (self.arrears_micros or self.cap_micros - balance > leeway):
            return ((self.arrears_micros or leeway) - moved) / net * HOUR_S
        if net < -1 and not self.arrears_micros:
            return (min(leeway, balance) + moved) / -net * HOUR_S
        return math.inf


class Bank:
    def __init__(self) -> None:
        self.ledger = Ledger({}, {}, {})
        self.accounts: dict[str, Account] = {}
        self._key = Key.generate().public
        self.ledger.open_account(NewAccount(name="usual", public_key=self._key), 0)
        self._usual_income = self.ledger.info("usual", 0).income

    def open(self, weight: float, now: float) -> Account:
        """Accounts are numbered, since a trace's user names need not be valid ones."""
        name, income = f"user{len(self.accounts)}", self._usual_income * weight
        self.ledger.open_account(NewAccount(name=name, public_key=self._key, income=income), now)
        standing = self.ledger.standing(name, now)
        cap = to_micros(self.ledger.info(name, now).savings_cap, "savings cap")
        self.accounts[name] = Account(name, standing, cap, standing.balance_micros)
        return self.accounts[name]

    def charge(self, account: Account, rent_micros: int, for_use_micros: int, now: float) -> int:
        """Rent is owed even if it cannot be paid. Returns as much of the charge for use as was paid."""
        owed, books = account.arrears_micros + rent_micros, self.ledger.books
        # Income comes last where it can, or an account at its savings cap would lose what the charge frees.
        if owed + for_use_micros > books[account.name]:
            self.ledger.pay_income(account.name, now)
        paid = min(owed + for_use_micros, books[account.name])
        books[account.name] -= paid
        books[TREASURY] += paid
        account.arrears_micros = max(0, owed - paid)
        return max(0, paid - owed)

    def read(self, account: Account, now: float) -> None:
        if account.arrears_micros:
            self.charge(account, 0, 0, now)
        account.standing, account.moved_micros = self.ledger.standing(account.name, now), 0.0
        if account.standing.balance_micros >= account.cap_micros:
            self.ledger.pay_income(account.name, now)
        self.ledger.entries.clear()
