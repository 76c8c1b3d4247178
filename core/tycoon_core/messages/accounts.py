"""What users and the bank say to each other."""

import re
from typing import Literal

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.money import to_micros
from tycoon_core.signing import KEY_BYTES, Signed

Role = Literal["user", "admin", "host", "broker"]
PEOPLE: tuple[Role, ...] = ("user", "admin")
MAX_PAGE = 10_000
MAX_MEMO_CHARS = 200
MAX_BATCH = 1000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}")
_IDEMPOTENCY_KEY = re.compile(r"[!-~]{1,128}")


def check_name(name: str, what: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:80]!r} cannot be {what}.",
            "Use up to 64 letters, digits and _ . @ -, starting with a letter.",
        )
    return name


def check_idempotency_key(key: str) -> str:
    if not _IDEMPOTENCY_KEY.fullmatch(key):
        raise InvalidInput("An idempotency key is 1 to 128 printable ASCII characters, without spaces.")
    return key


def check_public_key(key: bytes) -> None:
    if len(key) != KEY_BYTES:
        raise InvalidInput(f"An Ed25519 public key has {KEY_BYTES} bytes, not {len(key)}.")


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidInput(f"The limit must be from 1 to {MAX_PAGE:,}, not {limit}.")


class Request(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A misspelt field in a request is an error, never a silent default."""


class Member(msgspec.Struct, frozen=True):
    """Someone who can sign tokens: a person, a host or the broker."""

    name: str
    role: Role
    public_key: bytes
    unix_user: str = ""

    @property
    def revoked(self) -> bool:
        return not self.public_key


class AccountInfo(msgspec.Struct):
    """An account, in credits. `held` is the part of `balance` that vouchers have set aside at hosts.

    `team` is its default team. For a member of teams `income` is its part of theirs, and `own_income` what it
    would have outside them. For now it gets `extra_income` from idle teammates, or gives them `lent_income`.
    Transfers and earnings stop at `ceiling`.
    """

    name: str
    role: Role
    unix_user: str
    balance: float
    held: float
    available: float
    income: float
    savings_cap: float
    revoked: bool = False
    closed: bool = False
    team: str | None = None
    own_income: float = 0
    extra_income: float = 0
    lent_income: float = 0
    ceiling: float = 0


class AccountChange(Request, kw_only=True):
    """Settings of an account; one left out stays as it is. `income` is in credits per hour."""

    public_key: bytes | None = None
    unix_user: str | None = None
    income: float | None = None
    savings_cap: float | None = None
    admin: bool | None = None

    def __post_init__(self) -> None:
        if self.public_key is not None:
            check_public_key(self.public_key)
        if self.unix_user is not None:
            check_name(self.unix_user, "a Unix user")
        to_micros(self.income or 0, "income")
        to_micros(self.savings_cap or 0, "savings cap")


class NewAccount(AccountChange, kw_only=True):
    """By default: the Unix user of the same name, and the currency's income and opening balance."""

    name: str
    public_key: bytes
    balance: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name(self.name, "an account's name")
        to_micros(self.balance or 0, "balance")


class ClosingRequest(Request):
    """The balance goes to the account `to`, or else to the treasury."""

    to: str | None = None

    def __post_init__(self) -> None:
        if self.to is not None:
            check_name(self.to, "an account's name")


class Closure(msgspec.Struct):
    """`moved` credits have gone to `to`. What is left of the `held` follows as hosts return it.

    `hosts` have lost their owner, and `withdrawn` are the open invitations for or by the account.
    """

    name: str
    to: str | None
    moved: float
    held: float
    hosts: list[str]
    withdrawn: list[str]


class Ownership(Request, omit_defaults=False):
    """The account that earns what jobs pay at a host. With null it goes to the treasury."""

    owner: str | None

    def __post_init__(self) -> None:
        if self.owner is not None:
            check_name(self.owner, "an account's name")


class TransferRequest(Request):
    to: str
    credits: float
    memo: str = ""

    def __post_init__(self) -> None:
        check_name(self.to, "an account's name")
        if not self.micros:
            raise InvalidInput(f"A transfer to {self.to} must be of more than 0 credits.")
        if len(self.memo) > MAX_MEMO_CHARS:
            raise InvalidInput(f"A memo to {self.to} has at most {MAX_MEMO_CHARS} characters.")

    @property
    def micros(self) -> int:
        return to_micros(self.credits, f"amount for {self.to}")


class TransferInfo(msgspec.Struct):
    """A settled transfer. `receipt` is the bank's signature over it and its place in the journal."""

    id: str
    sender: str
    to: str
    credits: float
    entry: int
    receipt: Signed


class BatchRequest(Request):
    """If any of the transfers is refused, none is made."""

    transfers: list[TransferRequest]

    def __post_init__(self) -> None:
        if not 1 <= len(self.transfers) <= MAX_BATCH:
            raise InvalidInput(f"A batch has from 1 to {MAX_BATCH:,} transfers.")


class BatchedTransfer(msgspec.Struct):
    id: str
    to: str
    credits: float
    entry: int


class BatchInfo(msgspec.Struct):
    """Settled transfers, in the order of the request. `receipt` is the bank's one signature over them all."""

    id: str
    sender: str
    transfers: list[BatchedTransfer]
    receipt: Signed


class StatementQuery(Request):
    limit: int = 50

    def __post_init__(self) -> None:
        check_limit(self.limit)


class StatementLine(msgspec.Struct):
    """All that one job has cost, a day's income or earnings at one host, or a single movement.

    `at` is its latest movement. A `rebalance` is savings that followed a change of income.
    """

    at: float
    kind: Literal["opening", "income", "job", "transfer", "earnings", "rebalance", "closing"]
    credits: float
    job: int | None = None
    other: str = ""
    memo: str = ""


class Statement(msgspec.Struct):
    """The latest lines, oldest first. `earlier` plus the lines is the balance."""

    account: AccountInfo
    earlier: float
    lines: list[StatementLine]


class AuditReport(msgspec.Struct):
    """The books, recomputed from the journal. They are right if `problems` is empty.

    Of the `entries` ever made, the last `replayed` were read. A signed checkpoint stands for those up to
    number `checkpoint`, which was made at `checkpoint_at`.
    """

    ok: bool
    entries: int
    accounts: int
    issued: float
    in_accounts: float
    held: float
    treasury: float
    problems: list[str]
    replayed: int = 0
    checkpoint: int = 0
    checkpoint_at: float | None = None
