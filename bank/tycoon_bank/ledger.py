"""The rules of money.

Every change is an Entry whose postings sum to zero, and no book but the mint is ever negative. A rule
checks everything before it changes anything, so a refusal moves nothing.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Literal

import msgspec

from tycoon_bank.records import Account, Entry, Hold
from tycoon_core.errors import Conflict, Forbidden, InsufficientFunds, InvalidInput, NotFound
from tycoon_core.messages.accounts import PEOPLE, AccountChange, AccountInfo, Member, NewAccount
from tycoon_core.messages.policy import Currency
from tycoon_core.messages.settlement import Claim, Postings, Standing, Voucher, VoucherRequest
from tycoon_core.money import HOUR_S, format_credits, to_credits, to_micros

MINT = "@mint"
TREASURY = "@treasury"
DEFAULT_INCOME_MICROS = to_micros(Currency().income, "income")
VOUCHER_LIFE_S = 6 * HOUR_S
CLAIM_GRACE_S = 18 * HOUR_S
"""How long after its expiry a voucher can still be claimed, so a host that was cut off gets paid."""
_MOST_REFUSED = 20_000
_HOUR_US = HOUR_S * 1_000_000


def held_book(account: str) -> str:
    return f"{account}/held"


class Ledger:
    """Rules append to `entries` and name changed accounts in `touched`; whoever stores them takes them.

    `currency` and `parts`, the incomes of the teams' members, follow from the policy. `newcomers` got an
    opening balance for their own income, before their teams were known.
    """

    def __init__(self, accounts: dict[str, Account], books: dict[str, int], holds: dict[str, Hold]) -> None:
        self.accounts = accounts
        self.books = Counter(books)
        self.holds = holds
        self.members = {name: account.member for name, account in accounts.items()}
        self.entries: list[Entry] = []
        self.touched: set[str] = set()
        self.currency = Currency()
        self.parts: Mapping[str, int] = {}
        self.newcomers: set[str] = set()
        self._refused: OrderedDict[str, None] = OrderedDict()

    def person(self, name: str) -> Account:
        account = self.accounts.get(name)
        if account is None or account.member.role not in PEOPLE:
            raise NotFound(f"There is no account {name!r}.", "Check the spelling.", code="unknown_account")
        return account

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

    def standing(self, name: str, now: float) -> Standing:
        """With the income that is due, though it enters the journal only when the balance next moves."""
        account = self.person(name)
        available = self.books[name] + self._income_due(account, now)[0]
        balance, income = available + self.books[held_book(name)], self.parts.get(name, account.income_micros)
        return Standing(balance, available, income, max(0, account.extra_micros))

    def cap_micros(self, name: str) -> int:
        account = self.accounts[name]
        if name in self.parts and self._cap_follows_income(account) and not account.closed:
            return self.parts[name] * self.currency.savings_hours
        return account.cap_micros

    def ceiling_micros(self, name: str) -> int:
        """An account with little or no income, such as one that only owns hosts, counts as a usual one."""
        usual = to_micros(self.currency.income, "income") * self.currency.savings_hours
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
            Member(request.name, "user", request.public_key, request.name), paid_until_us=_us(now)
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
            if self.standing(name, now).balance_micros > cap:  # What is due would not fit under the new cap.
                self.pay_income(name, now)
            self._accrue(account, now)
        self.parts = parts

    def set_extras(self, extras: Mapping[str, int], now: float) -> None:
        for name, account in self.accounts.items():
            if account.extra_micros != extras.get(name, 0):
                self._accrue(account, now)
                account.extra_micros = extras.get(name, 0)

    def endow(self, name: str, moved_micros: int, minted_micros: int, now: float) -> None:
        """Savings that follow a change of income. Those that move pass through the treasury."""
        self.pay_income(name, now)
        postings = [(TREASURY, -moved_micros), (MINT, -minted_micros), (name, moved_micros + minted_micros)]
        self._post(Entry("rebalance", now, name, postings))

    def note_policy(self, account: str, serial: int, digest: str, now: float) -> None:
        self._post(Entry("policy", now, account, [], str(serial), memo=digest))

    def pay_income(self, name: str, now: float) -> None:
        """Called before a balance moves, so that the savings cap is judged on the balance that held."""
        account = self.person(name)
        self._accrue(account, now)
        due, account.accrued_micros = account.accrued_micros, 0
        if due:
            self._post(Entry("income", now, name, [(MINT, -due), (name, due)]))

    def transfer(self, sender: str, to: str, micros: int, reference: str, memo: str, now: float) -> None:
        self.open_person(to)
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
        if micros > self._headroom_micros(to, now) and self.members[sender].role != "admin":
            raise Conflict(
                f"That would take {to} above its ceiling, {self.currency.ceiling:g} times its savings cap.",
                "Give less, or give it later.",
                code="over_ceiling",
            )
        self.pay_income(sender, now)
        self.pay_income(to, now)
        self._post(Entry("transfer", now, sender, [(sender, -micros), (to, micros)], reference, to, memo))

    def issue_voucher(self, request: VoucherRequest, now: float) -> Voucher:
        if self.host(request.host).revoked:
            raise Forbidden(f"The key of {request.host} has been revoked.", code="revoked")
        micros = min(request.amount_micros, self.standing(request.account, now).available_micros)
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

    def expire_vouchers(self, now: float) -> None:
        """Also those from a clock that was far ahead, which could otherwise hold their funds for years."""
        for hold in list(self.holds.values()):
            if not -CLAIM_GRACE_S <= hold.voucher.expires_at - now <= VOUCHER_LIFE_S + CLAIM_GRACE_S:
                self._pay_from(hold, "expiry", {}, True, now)

    def _pay_from(
        self, hold: Hold, kind: Literal["claim", "expiry"], new: dict[int, int], close: bool, now: float
    ) -> None:
        voucher = hold.voucher
        # Its balance can only fall here, so its income needs no entry, which would double a busy journal.
        self._accrue(self.accounts[voucher.account], now)
        for job, micros in new.items():
            hold.paid_micros[job] = hold.paid_micros.get(job, 0) + micros
        paid, freed = sum(new.values()), hold.left_micros if close else 0
        if close:
            del self.holds[voucher.id]
        # An owner who earned what it spent could bid without limit for nothing.
        owner, earned = self.accounts[voucher.host].payee, 0
        if paid and owner and owner != voucher.account:
            self.pay_income(owner, now)
            earned = min(paid, self._headroom_micros(owner, now))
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

    def _headroom_micros(self, name: str, now: float) -> int:
        return max(0, self.ceiling_micros(name) - self.standing(name, now).balance_micros)

    def _cap_follows_income(self, account: Account) -> bool:
        return account.cap_micros == account.income_micros * self.currency.savings_hours

    def _accrue(self, account: Account, now: float) -> None:
        """Count income up to now, so that its rate can change without an entry in the journal."""
        account.accrued_micros, account.income_carry = self._income_due(account, now)
        # When the clock steps back, time already paid for is not paid again. A clock that was far ahead
        # paid no more than the savings cap, so it delays income by no more than the usual cap's worth.
        latest_us = _us(now + self.currency.savings_hours * HOUR_S)
        account.paid_until_us = min(max(account.paid_until_us, _us(now)), latest_us)
        self.touched.add(account.member.name)

    def _income_due(self, account: Account, now: float) -> tuple[int, int]:
        name = account.member.name
        rate = max(0, self.parts.get(name, account.income_micros) + account.extra_micros)
        due, carry = divmod(rate * max(0, _us(now) - account.paid_until_us) + account.income_carry, _HOUR_US)
        due += account.accrued_micros
        room = max(0, self.cap_micros(name) - self.books[name] - self.books[held_book(name)])
        return (due, carry) if due < room else (room, 0)

    def _record_terms(
        self, kind: Literal["opening", "change"], account: Account, postings: Postings, now: float
    ) -> None:
        name = account.member.name
        self.accounts[name], self.members[name] = account, account.member
        terms = (account.member, account.income_micros, account.cap_micros)
        self.touched.add(name)
        self._post(Entry(kind, now, name, postings, terms=terms, payee=account.payee))

    def _post(self, entry: Entry) -> None:
        entry.postings = [(book, micros) for book, micros in entry.postings if micros]
        if sum(micros for _, micros in entry.postings) or any(
            self.books[book] + micros < 0 for book, micros in entry.postings if book != MINT
        ):
            raise AssertionError(f"{entry} would unbalance or overdraw the books")
        for book, micros in entry.postings:
            self.books[book] += micros
        self.entries.append(entry)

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


def _us(seconds: float) -> int:
    return round(seconds * 1_000_000)
