"""What the ledger keeps. These are stored, so a new field needs a default that is right for older data."""

from typing import Literal

import msgspec

from tycoon_core.messages.accounts import PEOPLE, Member
from tycoon_core.messages.settlement import Postings, Voucher
from tycoon_core.signing import Signable


class Account(msgspec.Struct):
    """`income_micros` and `cap_micros` are its own, which a part of its teams' income takes the place of."""

    member: Member
    income_micros: int = 0
    cap_micros: int = 0
    paid_until_us: int = 0
    income_carry: int = 0
    """Income below one micro-credit, in micro-credit-microseconds per hour, so rounding loses none."""
    payee: str = ""
    """Who gets its money: a host's owner, or a closed account's heir."""
    extra_micros: int = 0
    """Hourly income borrowed from teammates, or if negative lent to them."""
    accrued_micros: int = 0
    """Income that fell due at earlier rates, and is not yet in the journal."""
    endowed_micros: int = 0
    endowed_until: float = 0
    """See `tycoon_bank.savings`."""

    @property
    def closed(self) -> bool:
        return self.member.role in PEOPLE and bool(self.payee)


class Hold(msgspec.Struct):
    """An open voucher, and what has been paid from it for each job."""

    voucher: Voucher
    paid_micros: dict[int, int] = {}

    @property
    def left_micros(self) -> int:
        return self.voucher.amount_micros - sum(self.paid_micros.values())


class Entry(msgspec.Struct, omit_defaults=True):
    """`reference` is the transfer's or the voucher's id. `terms` records an account's new settings.

    `payee` is one of those settings, or in a claim the owner of the host.
    """

    kind: Literal[
        "opening",
        "change",
        "income",
        "transfer",
        "voucher",
        "claim",
        "expiry",
        "rebalance",
        "closing",
        "policy",
    ]
    at: float
    account: str
    postings: Postings
    reference: str = ""
    other: str = ""
    memo: str = ""
    charged_micros: dict[int, int] = {}
    terms: tuple[Member, int, int] | None = None
    payee: str = ""


class Checkpoint(Signable, frozen=True, tag="tycoon.checkpoint.v1"):
    """All that an audit learns from the journal up to `entry`, which was made `at`.

    `books` are in decimal, since what the mint has ever issued need not fit in 64 bits.
    """

    entry: int = 0
    digest: bytes = b""
    at: float | None = None
    books: dict[str, str] = msgspec.field(default_factory=dict)
    vouchers: dict[str, int] = msgspec.field(default_factory=dict)
    terms: dict[str, tuple[Member, int, int, str]] = msgspec.field(default_factory=dict)
    charter: str = "0"
