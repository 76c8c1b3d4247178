"""The rules of money.

Every change is an Entry whose postings sum to zero, and no book but the mint is ever negative. A rule
checks everything before it changes anything, so a refusal moves nothing.
"""

from collections import Counter
from typing import Literal

import msgspec

from tycoon_core.errors import Conflict, Forbidden, InsufficientFunds, InvalidInput, NotFound
from tycoon_core.messages.accounts import PEOPLE, AccountChange, AccountInfo, Member, NewAccount
from tycoon_core.messages.settlement import Claim, Postings, Standing, Voucher, VoucherRequest
from tycoon_core.money import HOUR_S, MICROS, format_credits, to_credits, to_micros

MINT = "@mint"
TREASURY = "@treasury"
DEFAULT_INCOME_MICROS = 100 * MICROS
OPENING_HOURS = 24
SAVINGS_HOURS = 72
VOUCHER_LIFE_S = 6 * HOUR_S
CLAIM_GRACE_S = 18 * HOUR_S
"""How long after its expiry a voucher can still be claimed, so a host that was cut off gets paid."""
_HOUR_US = HOUR_S * 1_000_000


def held_book(account: str) -> str:
    return f"{account}/held"


class Account(msgspec.Struct):
    member: Member
    income_micros: int = 0
    cap_micros: int = 0
    paid_until_us: int = 0
    income_carry: int = 0
    """Income below one micro-credit, in micro-credit-microseconds per hour, so rounding loses none."""


class Hold(msgspec.Struct):
    """An open voucher, and what has been paid from it for each job."""

    voucher: Voucher
    paid_micros: dict[int, int] = {}

    @property
    def left_micros(self) -> int:
        return self.voucher.amount_micros - sum(self.paid_micros.values())


class Entry(msgspec.Struct, omit_defaults=True):
    """`reference` is the transfer's or the voucher's id. `terms` records an account's new settings."""

    kind: Literal["opening", "change", "income", "transfer", "voucher", "claim", "expiry"]
    at: float
    account: str
    postings: Postings
    reference: str = ""
    other: str = ""
    memo: str = ""
    charged_micros: dict[int, int] = {}
    terms: tuple[Member, int, int] | None = None


class Ledger:
    """Rules append to `entries`; whoever stores them takes them from there."""

    def __init__(self, accounts: dict[str, Account], books: dict[str, int], holds: dict[str, Hold]) -> None:
        self.accounts = accounts
        self.books = Counter(books)
        self.holds = holds
        self.members = {name: account.member for name, account in accounts.items()}
        self.entries: list[Entry] = []

    def person(self, name: str) -> Account:
        account = self.accounts.get(name)
        if account is None or account.member.role not in PEOPLE:
            raise NotFound(f"There is no account {name!r}.", "Check the spelling.", code="unknown_account")
        return account

    def host(self, principal: str) -> Member:
        member = self.members.get(principal)
        if member is None or member.role != "host":
            name = principal.partition(":")[2] or principal
            raise NotFound(f"There is no host {name!r}.", "See `tycoon hosts`.", code="unknown_host")
        return member

    def standing(self, name: str, now: float) -> Standing:
        """With the income that is due, though it enters the journal only when the balance next moves."""
        account = self.person(name)
        available = self.books[name] + self._income_due(account, now)[0]
        return Standing(available + self.books[held_book(name)], available, account.income_micros)

    def info(self, name: str, now: float) -> AccountInfo:
        account, standing = self.person(name), self.standing(name, now)
        return AccountInfo(
            name=name,
            role=account.member.role,
            unix_user=account.member.unix_user,
            balance=to_credits(standing.balance_micros),
            held=to_credits(self.books[held_book(name)]),
            available=to_credits(standing.available_micros),
            income=to_credits(account.income_micros),
            savings_cap=to_credits(account.cap_micros),
            revoked=account.member.revoked,
        )

    def enrol(self, member: Member, now: float) -> None:
        """Register a host or the broker: a key with no money of its own."""
        self._record_terms("change" if member.name in self.members else "opening", Account(member), [], now)

    def revoke(self, member: Member, now: float) -> int:
        """Take a key away. A host can then claim no more, so return what was held there, and say how much."""
        if member.revoked:
            return 0
        holds = [hold for hold in self.holds.values() if hold.voucher.host == member.name]
        for hold in holds:
            self._pay_from(hold, "expiry", {}, True, now)
        account = self.accounts[member.name]
        account.member = msgspec.structs.replace(member, public_key=b"")
        self._record_terms("change", account, [], now)
        return sum(hold.left_micros for hold in holds)

    def open_account(self, request: NewAccount, now: float) -> None:
        if request.name in self.accounts:
            raise Conflict(
                f"The account {request.name!r} already exists.",
                "Change it with `tycoon account set`.",
                code="account_exists",
            )
        income = DEFAULT_INCOME_MICROS if request.income is None else to_micros(request.income, "income")
        balance = income * OPENING_HOURS if request.balance is None else to_micros(request.balance, "balance")
        account = Account(
            Member(request.name, "user", request.public_key, request.name), paid_until_us=_us(now)
        )
        _apply_change(account, msgspec.structs.replace(request, income=to_credits(income)))
        self._record_terms("opening", account, [(MINT, -balance), (request.name, balance)], now)

    def change_account(self, name: str, change: AccountChange, now: float) -> None:
        account = self.person(name)
        others = [member for member in self.members.values() if member.name != name]
        if change.admin is False and not any(member.role == "admin" for member in others):
            raise Conflict(f"{name} is the only administrator.", "Make someone else one first.")
        self.pay_income(name, now)
        _apply_change(account, change)
        self._record_terms("change", account, [], now)

    def pay_income(self, name: str, now: float) -> None:
        """Called before a balance moves, so that the savings cap is judged on the balance that held."""
        account = self.person(name)
        due, account.income_carry = self._income_due(account, now)
        # When the clock steps back, time already paid for is not paid again. A clock that was far ahead
        # paid no more than the savings cap, so it delays income by no more than the usual cap's worth.
        account.paid_until_us = min(max(account.paid_until_us, _us(now)), _us(now + SAVINGS_HOURS * HOUR_S))
        if due:
            self._post(Entry("income", now, name, [(MINT, -due), (name, due)]))

    def transfer(self, sender: str, to: str, micros: int, reference: str, memo: str, now: float) -> None:
        self.person(to)
        if to == sender:
            raise InvalidInput("An account cannot transfer credits to itself.")
        standing = self.standing(sender, now)
        if micros > standing.available_micros:
            held = to_credits(standing.balance_micros - standing.available_micros)
            raise InsufficientFunds(
                f"{sender} has {format_credits(to_credits(standing.available_micros))} credits available, "
                f"less than {format_credits(to_credits(micros))}.",
                f"Another {format_credits(held)} are held for jobs until just after they end."
                if held
                else "",
            )
        self.pay_income(sender, now)
        self.pay_income(to, now)
        self._post(Entry("transfer", now, sender, [(sender, -micros), (to, micros)], reference, to, memo))

    def issue_voucher(self, request: VoucherRequest, now: float) -> Voucher:
        if self.host(request.host).revoked:
            raise Forbidden(f"The key of {request.host} has been revoked.", code="revoked")
        micros = min(request.amount_micros, self.standing(request.account, now).available_micros)
        if not micros:
            raise InsufficientFunds(f"There is nothing to hold for {request.account}.")
        self.pay_income(request.account, now)
        voucher = Voucher(request.id, request.account, request.host, micros, now + VOUCHER_LIFE_S)
        self.holds[voucher.id] = Hold(voucher)
        postings = [(voucher.account, -micros), (held_book(voucher.account), micros)]
        self._post(Entry("voucher", now, voucher.account, postings, voucher.id, voucher.host))
        return voucher

    def settle(self, host: str, claim: Claim, now: float) -> None:
        """Pay what is new in a cumulative claim. A repeated or overtaken one has nothing new."""
        hold = self.holds.get(claim.voucher)
        if hold is None:
            raise Conflict("The voucher is closed, or never existed.", code="voucher_closed")
        if hold.voucher.host != host:
            raise Forbidden(f"The voucher is for {hold.voucher.host}, not {host}.", code="wrong_host")
        if now > hold.voucher.expires_at + CLAIM_GRACE_S:
            raise Conflict("The voucher expired too long ago to be claimed.", code="voucher_expired")
        new = {
            job: micros - hold.paid_micros.get(job, 0)
            for job, micros in claim.charged_micros.items()
            if micros > hold.paid_micros.get(job, 0)
        }
        if sum(new.values()) > hold.left_micros:
            raise Forbidden("The claim is for more than the voucher holds.", code="over_voucher")
        if not new and not claim.final:
            raise Conflict("All of this claim has been paid already.", code="already_paid")
        self._pay_from(hold, "claim", new, claim.final, now)

    def expire_vouchers(self, now: float) -> None:
        for hold in [hold for hold in self.holds.values() if now > hold.voucher.expires_at + CLAIM_GRACE_S]:
            self._pay_from(hold, "expiry", {}, True, now)

    def _pay_from(
        self, hold: Hold, kind: Literal["claim", "expiry"], new: dict[int, int], close: bool, now: float
    ) -> None:
        voucher = hold.voucher
        self.pay_income(voucher.account, now)
        for job, micros in new.items():
            hold.paid_micros[job] = hold.paid_micros.get(job, 0) + micros
        paid, freed = sum(new.values()), hold.left_micros if close else 0
        if close:
            del self.holds[voucher.id]
        postings = [(held_book(voucher.account), -paid - freed), (TREASURY, paid), (voucher.account, freed)]
        self._post(Entry(kind, now, voucher.account, postings, voucher.id, voucher.host, charged_micros=new))

    def _income_due(self, account: Account, now: float) -> tuple[int, int]:
        name = account.member.name
        earned = account.income_micros * max(0, _us(now) - account.paid_until_us) + account.income_carry
        due, carry = divmod(earned, _HOUR_US)
        room = max(0, account.cap_micros - self.books[name] - self.books[held_book(name)])
        return (due, carry) if due < room else (room, 0)

    def _record_terms(
        self, kind: Literal["opening", "change"], account: Account, postings: Postings, now: float
    ) -> None:
        name = account.member.name
        self.accounts[name], self.members[name] = account, account.member
        terms = (account.member, account.income_micros, account.cap_micros)
        self._post(Entry(kind, now, name, postings, terms=terms))

    def _post(self, entry: Entry) -> None:
        entry.postings = [(book, micros) for book, micros in entry.postings if micros]
        if sum(micros for _, micros in entry.postings) or any(
            self.books[book] + micros < 0 for book, micros in entry.postings if book != MINT
        ):
            raise AssertionError(f"{entry} would unbalance or overdraw the books")
        for book, micros in entry.postings:
            self.books[book] += micros
        self.entries.append(entry)


def _apply_change(account: Account, change: AccountChange) -> None:
    member = account.member
    role = member.role if change.admin is None else "admin" if change.admin else "user"
    account.member = Member(
        member.name, role, change.public_key or member.public_key, change.unix_user or member.unix_user
    )
    if change.income is not None:
        cap_follows_income = account.cap_micros == account.income_micros * SAVINGS_HOURS
        account.income_micros = to_micros(change.income, "income")
        if cap_follows_income:
            account.cap_micros = account.income_micros * SAVINGS_HOURS
    if change.savings_cap is not None:
        account.cap_micros = to_micros(change.savings_cap, "savings cap")


def _us(seconds: float) -> int:
    return round(seconds * 1_000_000)
