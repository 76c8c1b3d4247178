"""The rules of money. A rule checks everything before it changes anything, so a refusal moves nothing."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from tycoon_bank.balances import MINT, TREASURY, Balances, Position, held_book, microseconds
from tycoon_bank.records import Account, Entry, Hold
from tycoon_core.errors import Conflict, Forbidden, InsufficientFunds, InvalidInput, NotFound
from tycoon_core.messages.accounts import PEOPLE, AccountChange, Member, NewAccount
from tycoon_core.messages.policy import Currency
from tycoon_core.messages.settlement import Claim, Postings, Voucher, VoucherRequest
from tycoon_core.money import HOUR_S, format_credits, to_credits, to_micros

VOUCHER_LIFE_S = 6 * HOUR_S
CLAIM_GRACE_S = 18 * HOUR_S
"""How long after its expiry a voucher can still be claimed, so a host that was cut off gets paid."""
_MOST_REFUSED = 20_000
_EXPIRED_AT_ONCE = 1000


class Payment(msgspec.Struct):
    to: str
    micros: int
    reference: str
    memo: str


class Ledger(Balances):
    """`newcomers` got an opening balance for their own income, before their teams were known."""

    def __init__(self, accounts: dict[str, Account], books: dict[str, int], holds: dict[str, Hold]) -> None:
        super().__init__(accounts, books)
        self.holds = holds
        self.members = {name: account.member for name, account in accounts.items()}
        self.newcomers: set[str] = set()
        self._refused: OrderedDict[str, None] = OrderedDict()

    def open_person(self, name: str) -> Account:
        if (account := self.person(name)).closed:
            raise Conflict(
                f"The account {name} is closed.", f"`tycoon invite {name}` reopens it.", code="account_closed"
            )
        return account

    def host(self, principal: str) -> Member:
        member = self.members.get(principal)
        if member is None or member.role != "host":
            name = principal.partition(":")[2] or principal
            raise NotFound(f"There is no host {name!r}.", "See `tycoon hosts`.", code="unknown_host")
        return member

    def enrol(self, member: Member, now: float) -> None:
        """Register a host or the broker: a key with no money of its own."""
        known = self.accounts.get(member.name)
        account = Account(member, payee=known.payee if known else "")
        self._record_terms("change" if known else "opening", account, [], now)

    def owners(self) -> dict[str, str]:
        return {name: each.payee for name, each in self.accounts.items() if each.payee and not each.closed}

    def set_owner(self, host: str, owner: str | None, now: float) -> None:
        if self.host(host).revoked:
            raise Conflict(f"The key of {host} has been revoked.", code="revoked")
        if owner:
            self.open_person(owner)
        self.accounts[host].payee = owner or ""
        self._record_terms("change", self.accounts[host], [], now)

    def revoke(self, member: Member, now: float) -> int:
        """Take a key away. A host can then claim no more, so return what was held there, and say how much."""
        if member.revoked:
            return 0
        holds = [hold for hold in self.holds.values() if hold.voucher.host == member.name]
        for hold in holds:
            self._pay_from(hold, "expiry", {}, True, now)
        account = self.accounts[member.name]
        account.member, account.payee = msgspec.structs.replace(member, public_key=b""), ""
        self._record_terms("change", account, [], now)
        return sum(hold.left_micros for hold in holds)

    def open_account(self, request: NewAccount, now: float) -> None:
        if request.name in self.accounts:
            raise Conflict(
                f"The account {request.name!r} already exists.",
                "Change it with `tycoon account set`.",
                code="account_exists",
            )
        income = to_micros(self.currency.income if request.income is None else request.income, "income")
        if request.balance is None:
            balance = income * self.currency.opening_hours
            self.newcomers.add(request.name)
        else:
            balance = to_micros(request.balance, "balance")
        account = Account(
            Member(request.name, "user", request.public_key, request.name), paid_until_us=microseconds(now)
        )
        self._apply_change(account, msgspec.structs.replace(request, income=to_credits(income)))
        self._record_terms("opening", account, [(MINT, -balance), (request.name, balance)], now)

    def change_account(self, name: str, change: AccountChange, now: float) -> None:
        """A new key reopens a closed account, with no opening balance."""
        account = self.person(name) if change.public_key else self.open_person(name)
        others = [member for member in self.members.values() if member.name != name]
        if change.admin is False and not any(member.role == "admin" for member in others):
            raise Conflict(f"{name} is the only administrator.", "Make someone else one first.")
        self.pay_income(name, now)
        if account.closed and change.income is None:
            change = msgspec.structs.replace(change, income=self.currency.income)
        account.payee = ""
        self._apply_change(account, change)
        self._record_terms("change", account, [], now)

    def close_account(self, name: str, heir: str | None, now: float) -> int:
        """Returns what has moved to the heir or the treasury. What vouchers hold follows when they close."""
        account = self.open_person(name)
        if heir and self.open_person(heir) is account:
            raise InvalidInput("An account cannot leave its credits to itself.")
        self.pay_income(name, now)
        for host in [host for host, owner in self.owners().items() if owner == name]:
            self.set_owner(host, None, now)
        account.member = msgspec.structs.replace(account.member, role="user", public_key=b"")
        account.income_micros, account.cap_micros, account.payee = 0, 0, heir or TREASURY
        self._record_terms("change", account, [], now)
        return self._sweep(account, now)

    def set_currency(self, currency: Currency, now: float) -> None:
        if currency.savings_hours != self.currency.savings_hours:
            for name, account in self.accounts.items():
                if account.member.role in PEOPLE and self._cap_follows_income(account):
                    self.pay_income(name, now)
                    account.cap_micros = account.income_micros * currency.savings_hours
                    self._record_terms("change", account, [], now)
        self.currency = currency

    def set_parts(self, parts: Mapping[str, int], now: float) -> None:
        for name in sorted({name for name, _ in self.parts.items() ^ parts.items()}):
            account = self.accounts[name]
            cap = parts[name] * self.currency.savings_hours if name in parts else account.cap_micros
            if self.position(name, now).balance_micros > cap:  # What is due would not fit under the new cap.
                self.pay_income(name, now)
            self._accrue(self.position(name, now))
        self.parts = parts

    def set_extras(self, extras: Mapping[str, int], now: float) -> None:
        for name, account in self.accounts.items():
            if account.extra_micros != extras.get(name, 0):
                self._accrue(self.position(name, now))
                account.extra_micros = extras.get(name, 0)

    def endow(self, name: str, moved_micros: int, minted_micros: int, now: float) -> None:
        """Savings that follow a change of income. Those that move pass through the treasury."""
        self.pay_income(name, now)
        postings = [(TREASURY, -moved_micros), (MINT, -minted_micros), (name, moved_micros + minted_micros)]
        self._post(Entry("rebalance", now, name, postings))

    def note_policy(self, account: str, serial: int, digest: str, now: float) -> None:
        self._post(Entry("policy", now, account, [], str(serial), memo=digest))

    def transfer(self, sender: str, to: str, micros: int, reference: str, memo: str, now: float) -> None:
        self.transfer_all(sender, [Payment(to, micros, reference, memo)], now)

    def transfer_all(self, sender: str, payments: Sequence[Payment], now: float) -> None:
        """All or none. Their entries are the last that this makes, and in this order."""
        totals: dict[str, int] = {}
        for each in payments:
            self.open_person(each.to)
            totals[each.to] = totals.get(each.to, 0) + each.micros
        if sender in totals:
            raise InvalidInput("An account cannot transfer credits to itself.")
        _check_funds(payer := self.position(sender, now), spent := sum(totals.values()))
        moves = [(payer, -spent)]
        for to, micros in totals.items():
            payee = self.position(to, now)
            if micros > self._headroom_micros(payee) and self.members[sender].role != "admin":
                times = self.currency.ceiling
                raise Conflict(
                    f"That would take {to} above its ceiling, {times:g} times its savings cap.",
                    "Give less, or give it later.",
                    code="over_ceiling",
                )
            moves.append((payee, micros))
        for position, micros in moves:
            self._prepare_move(position, micros, now)
        for each in payments:
            postings = [(sender, -each.micros), (each.to, each.micros)]
            self._post(Entry("transfer", now, sender, postings, each.reference, each.to, each.memo))

    def issue_voucher(self, request: VoucherRequest, now: float) -> Voucher:
        if self.host(request.host).revoked:
            raise Forbidden(f"The key of {request.host} has been revoked.", code="revoked")
        micros = min(request.amount_micros, self.position(request.account, now).available_micros)
        # Its host forgets a refused id, so a copy of the request that comes late would hold funds for nobody.
        if not micros or request.id in self._refused:
            self._refused[request.id] = None
            if len(self._refused) > _MOST_REFUSED:
                self._refused.popitem(last=False)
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

    def expire_vouchers(self, now: float) -> bool:
        """Close a bounded number, and say whether more are due.

        Also those from a clock that was far ahead, which could otherwise hold their funds for years.
        """
        due = [
            hold
            for hold in self.holds.values()
            if not -CLAIM_GRACE_S <= hold.voucher.expires_at - now <= VOUCHER_LIFE_S + CLAIM_GRACE_S
        ]
        for hold in due[:_EXPIRED_AT_ONCE]:
            self._pay_from(hold, "expiry", {}, True, now)
        return len(due) > _EXPIRED_AT_ONCE

    def _headroom_micros(self, position: Position) -> int:
        return max(0, self.ceiling_micros(position.name) - position.balance_micros)

    def _pay_from(
        self, hold: Hold, kind: Literal["claim", "expiry"], new: dict[int, int], close: bool, now: float
    ) -> None:
        voucher = hold.voucher
        # Its balance can only fall here, so its income needs no entry, which would double a busy journal.
        self._accrue(self.position(voucher.account, now))
        for job, micros in new.items():
            hold.paid_micros[job] = hold.paid_micros.get(job, 0) + micros
        paid, freed = sum(new.values()), hold.left_micros if close else 0
        if close:
            del self.holds[voucher.id]
        # An owner who earned what it spent could bid without limit for nothing.
        owner, earned = self.accounts[voucher.host].payee, 0
        if paid and owner and owner != voucher.account:
            self.pay_income(owner, now)
            earned = min(paid, self._headroom_micros(self.position(owner, now)))
        postings = [(held_book(voucher.account), -paid - freed), (TREASURY, paid - earned)]
        postings += [(voucher.account, freed), (owner, earned)]
        entry = Entry(kind, now, voucher.account, postings, voucher.id, voucher.host, charged_micros=new)
        entry.payee = owner if earned else ""
        self._post(entry)
        if (account := self.accounts[voucher.account]).closed:
            self._sweep(account, now)

    def _sweep(self, closed: Account, now: float) -> int:
        name, heir = closed.member.name, closed.payee
        while heir != TREASURY and self.accounts[heir].closed:
            heir = self.accounts[heir].payee
        if micros := self.books[name]:
            if heir != TREASURY:
                self.pay_income(heir, now)
            self._post(Entry("closing", now, name, [(name, -micros), (heir, micros)], other=heir))
        return micros

    def _record_terms(
        self, kind: Literal["opening", "change"], account: Account, postings: Postings, now: float
    ) -> None:
        name = account.member.name
        self.accounts[name], self.members[name] = account, account.member
        terms = (account.member, account.income_micros, account.cap_micros)
        self.touched.add(name)
        self._post(Entry(kind, now, name, postings, terms=terms, payee=account.payee))

    def _apply_change(self, account: Account, change: AccountChange) -> None:
        member = account.member
        role = member.role if change.admin is None else "admin" if change.admin else "user"
        account.member = Member(
            member.name, role, change.public_key or member.public_key, change.unix_user or member.unix_user
        )
        if change.income is not None:
            cap_follows_income = self._cap_follows_income(account)
            account.income_micros = to_micros(change.income, "income")
            if cap_follows_income:
                account.cap_micros = account.income_micros * self.currency.savings_hours
        if change.savings_cap is not None:
            account.cap_micros = to_micros(change.savings_cap, "savings cap")


def _check_funds(payer: Position, micros: int) -> None:
    if micros > payer.available_micros:
        held = to_credits(payer.balance_micros - payer.available_micros)
        raise InsufficientFunds(
            f"{payer.name} has {format_credits(to_credits(payer.available_micros))} credits available, "
            f"less than {format_credits(to_credits(micros))}.",
            f"Another {format_credits(held)} are held for jobs until just after they end." if held else "",
        )
