"""What the bank, the broker and hosts exchange to move money for jobs."""

from typing import Annotated

import msgspec

from tycoon_core.messages.accounts import Member, Request
from tycoon_core.messages.teams import Rights, Team
from tycoon_core.money import MAX_CREDITS, MICROS
from tycoon_core.signing import Signable

Micros = Annotated[int, msgspec.Meta(ge=0, le=MAX_CREDITS * MICROS)]
Postings = list[tuple[str, int]]
"""(book, micro-credits) pairs that sum to zero."""


class Voucher(Signable, frozen=True, tag="tycoon.voucher.v1"):
    """Funds that the bank holds for one account at one host."""

    id: str
    account: str
    host: str
    amount_micros: Micros
    expires_at: float


class Claim(Signable, frozen=True, tag="tycoon.claim.v1"):
    """Everything a host has charged to a voucher so far, by job. A final claim frees the rest."""

    voucher: str
    charged_micros: dict[int, Micros]
    final: bool


class Receipt(Signable, frozen=True, tag="tycoon.receipt.v1"):
    """The bank's word that the journal holds this entry, with everything before it as `digest` fixes it.

    `charter` counts the times that the policy had been stored by then.
    """

    entry: int
    digest: bytes
    kind: str
    reference: str
    postings: Postings
    charter: int = 0


class BatchReceipt(Signable, frozen=True, tag="tycoon.batch-receipt.v1"):
    """As a receipt, for a run of transfers that ends at `entry`. Each has its entry, id and postings."""

    entry: int
    digest: bytes
    transfers: list[tuple[int, str, Postings]]


class VoucherRequest(Request):
    """Asking again with the same id gives the same voucher. The bank holds less if the account has less."""

    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    account: str
    host: str
    amount_micros: Micros


class Standing(msgspec.Struct):
    """`extra_micros` is the hourly income that it gets for now beyond its own, from idle teammates."""

    balance_micros: int
    available_micros: int
    income_micros: int
    extra_micros: int = 0


class Directory(msgspec.Struct):
    """Everyone's key, standing and rights in teams. `version` changes when a member, team or right does."""

    version: int
    members: list[Member]
    standings: dict[str, Standing]
    teams: list[Team] = []
    rights: dict[str, Rights] = {}
    closed: list[str] = []


class DirectoryQuery(Request):
    """Wait up to `wait_s` for the directory to differ from `version`."""

    version: int = -1
    wait_s: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0
