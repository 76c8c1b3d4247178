"""What a client asks of the bank: money, accounts and invitations. See `tycoon.session`."""

import itertools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tycoon import amounts
from tycoon.home import Home, Identity
from tycoon.session import Session, Steps
from tycoon_core import routes, tokens
from tycoon_core.errors import InvalidInput, NotFound, TycoonError
from tycoon_core.messages.accounts import (
    MAX_BATCH,
    AccountChange,
    AccountInfo,
    AuditReport,
    BatchInfo,
    BatchRequest,
    ClosingRequest,
    Closure,
    NewAccount,
    Ownership,
    Statement,
    StatementQuery,
    TransferInfo,
    TransferRequest,
    check_idempotency_key,
    check_name,
)
from tycoon_core.messages.invitations import (
    DEFAULT_LIFE_S,
    InvitationInfo,
    InvitationRequest,
    NewInvitation,
    Revocation,
    check_host_name,
)
from tycoon_core.signing import Key
from tycoon_core.tokens import BANK, BROKER

_AUDIT_TIMEOUT_S = 3600
_ARREARS_TIMEOUT_S = 2


class AccountOperations:
    def __init__(self, home: str | os.PathLike[str] | None, account: str | None) -> None:
        self.home = Home(home)
        addresses = self.home.addresses()
        if account is None and not addresses.default_account:
            raise NotFound(
                f"{self.home.path} is a host's home, and nobody has logged in there.",
                "Ask an administrator for `tycoon invite NAME`, then run `tycoon login TOKEN`.",
                code="no_identity",
            )
        identity = self.home.identity(addresses.default_account if account is None else account)
        self.session = Session(
            addresses.cluster, identity.name, Key(identity.secret_key), addresses.urls, addresses.ca
        )
        self.home.recall_heads(self.session.heads)

    def balance(self, account: str | None = None) -> Steps[AccountInfo]:
        """Your account, or for an administrator any account."""
        return self.session.call(BANK, routes.ACCOUNT, name=self._account(account))

    def arrears(self, account: str | None = None) -> Steps[float]:
        """The rent, in credits, that an account ran up at hosts while it was broke. The broker knows this."""
        return self.session.call(
            BROKER, routes.ARREARS, timeout_s=_ARREARS_TIMEOUT_S, name=self._account(account)
        )

    def statement(self, account: str | None = None, *, limit: int = 50) -> Steps[Statement]:
        """The latest lines: one for each job, transfer and day of income."""
        query = StatementQuery(operator.index(limit))
        return self.session.call(BANK, routes.STATEMENT, query, name=self._account(account))

    def transfer(
        self, to: str, credits: float, *, memo: str = "", idempotency_key: str | None = None
    ) -> Steps[TransferInfo]:
        """Give credits away. Calls with the same `idempotency_key` move them once."""
        request = TransferRequest(to, amounts.plain(credits), memo)
        return self.session.call(BANK, routes.TRANSFER, request, key=checked_key(idempotency_key))

    def transfer_many(
        self,
        transfers: Mapping[str, float] | Iterable[tuple[str, float] | tuple[str, float, str]],
        *,
        memo: str = "",
        idempotency_key: str | None = None,
    ) -> Steps[BatchInfo]:
        """Make all of up to 1,000 transfers, or none. Each is `(to, credits)` or `(to, credits, memo)`."""
        rows = transfers.items() if isinstance(transfers, Mapping) else transfers
        request = BatchRequest([_transfer(row, memo) for row in itertools.islice(rows, MAX_BATCH + 1)])
        return self.session.call(BANK, routes.TRANSFER_MANY, request, key=checked_key(idempotency_key))

    def audit(self) -> Steps[AuditReport]:
        """Have the bank recompute every balance from its journal."""
        return self.session.call(BANK, routes.AUDIT, timeout_s=_AUDIT_TIMEOUT_S)

    def accounts(self) -> Steps[list[AccountInfo]]:
        """Every account (administrators)."""
        return self.session.call(BANK, routes.ACCOUNTS)

    def add_account(
        self,
        name: str,
        *,
        unix_user: str | None = None,
        income: float | None = None,
        balance: float | None = None,
        savings_cap: float | None = None,
        admin: bool = False,
    ) -> Steps[AccountInfo]:
        """Open an account and save its key in this home (administrators)."""
        path = self.home.identity_path(name)
        known = path.exists()
        key = Key(self.home.identity(name).secret_key) if known else Key.generate()
        request = NewAccount(
            name=name,
            public_key=key.public,
            unix_user=unix_user,
            income=income,
            balance=balance,
            savings_cap=savings_cap,
            admin=admin,
        )
        # The key is saved first, so that an account never exists whose key was lost.
        if not known:
            self.home.save_identity(Identity(name, key.secret))
        try:
            return (yield from self.session.call(BANK, routes.OPEN_ACCOUNT, request))
        except TycoonError as error:
            if not known and error.code != "outcome_unknown":
                path.unlink()
            raise

    def change_account(
        self,
        name: str,
        *,
        unix_user: str | None = None,
        income: float | None = None,
        savings_cap: float | None = None,
        admin: bool | None = None,
        new_key: bool = False,
    ) -> Steps[AccountInfo]:
        """Change the settings that are given (administrators). `new_key` replaces a lost or leaked key."""
        if new_key and name == self.session.name:
            raise InvalidInput(
                "Another administrator must replace your key, so that a failure cannot lock you out."
            )
        key = Key.generate() if new_key else None
        change = AccountChange(
            public_key=key.public if key else None,
            unix_user=unix_user,
            income=income,
            savings_cap=savings_cap,
            admin=admin,
        )
        info = yield from self.session.call(BANK, routes.CHANGE_ACCOUNT, change, name=self._account(name))
        if key:
            self.home.save_identity(Identity(name, key.secret))
        return info

    def close_account(self, name: str, *, to: str | None = None) -> Steps[Closure]:
        """End an account's income and key; its balance goes to `to` or the treasury (administrators)."""
        return self.session.call(
            BANK, routes.CLOSE_ACCOUNT, ClosingRequest(to), name=check_name(name, "an account's name")
        )

    def owners(self) -> Steps[dict[str, str]]:
        """The account that earns what jobs pay, for each host that has one."""
        return self.session.call(BANK, routes.OWNERS)

    def set_owner(self, host: str, owner: str | None) -> Steps[Ownership]:
        """Have an account earn what jobs pay at a host, or with None the treasury (administrators)."""
        return self.session.call(BANK, routes.SET_OWNER, Ownership(owner), name=check_host_name(host))

    def invite(
        self,
        name: str,
        *,
        life: amounts.Duration = DEFAULT_LIFE_S,
        unix_user: str | None = None,
        income: float | None = None,
        balance: float | None = None,
        savings_cap: float | None = None,
        admin: bool | None = None,
    ) -> Steps[NewInvitation]:
        """A token for `tycoon login`, which opens the account or replaces its key (administrators)."""
        request = InvitationRequest(
            name=name,
            life_s=amounts.seconds(life),
            balance=balance,
            admin=admin,
            income=income,
            savings_cap=savings_cap,
            unix_user=unix_user,
        )
        return self.session.call(BANK, routes.INVITE, request)

    def invite_host(
        self, name: str | None = None, *, life: amounts.Duration = DEFAULT_LIFE_S, uses: int = 1
    ) -> Steps[NewInvitation]:
        """A token for `tycoon join`. Without a name, each host chooses its own (administrators)."""
        request = InvitationRequest(
            kind="host", name=name, life_s=amounts.seconds(life), uses=operator.index(uses)
        )
        return self.session.call(BANK, routes.INVITE, request)

    def invitations(self) -> Steps[list[InvitationInfo]]:
        """Open and recent invitations, without their tokens (administrators)."""
        return self.session.call(BANK, routes.INVITATIONS)

    def withdraw_invitation(self, id_or_name: str) -> Steps[list[InvitationInfo]]:
        """Close one invitation, or all for a name. Whoever has used one stays in (administrators)."""
        return self.session.call(
            BANK, routes.WITHDRAW, name=check_name(id_or_name, "an invitation's id or name")
        )

    def revoke(self, name: str) -> Steps[Revocation]:
        """Make an account's key useless. The account keeps its money and its jobs (administrators)."""
        return self.session.call(BANK, routes.REVOKE_ACCOUNT, name=check_name(name, "an account's name"))

    def revoke_host(self, name: str) -> Steps[Revocation]:
        """Put a host out of the cluster, and return the credits held there (administrators)."""
        return self.session.call(BANK, routes.REVOKE_HOST, name=check_host_name(name))

    def _account(self, name: str | None) -> str:
        return check_name(self.session.name if name is None else name, "an account's name")

    def token(self, audience: str = BROKER, life: amounts.Duration = tokens.DEFAULT_LIFE_S) -> str:
        """A bearer token for `broker`, `bank` or `host:NAME`."""
        if audience not in (BANK, BROKER) and not audience.startswith(tokens.host_principal("")):
            raise InvalidInput(
                f"{audience!r} is not a service.", f"Choose one of {', '.join(self.session.urls)}."
            )
        return self.session.token(audience, amounts.seconds(life))


def _transfer(row: Sequence[Any], memo: str) -> TransferRequest:
    match row:
        case [str(to), credits]:
            return TransferRequest(to, amounts.plain(credits), memo)
        case [str(to), credits, str(own_memo)]:
            return TransferRequest(to, amounts.plain(credits), own_memo)
    raise InvalidInput(f"A transfer is (to, credits) or (to, credits, memo), not {row!r:.100}.")


def checked_key(key: str | None) -> str | None:
    return key if key is None else check_idempotency_key(key)
