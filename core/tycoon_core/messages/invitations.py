"""How people and hosts get into a cluster, and out of it."""

from typing import Literal

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.accounts import AccountChange, Request, check_name, check_public_key
from tycoon_core.money import to_micros
from tycoon_core.signing import Signable, Signed

Kind = Literal["person", "host"]
InvitationState = Literal["open", "used", "expired", "withdrawn"]
DEFAULT_LIFE_S = 86400
MAX_LIFE_DAYS = 365
MAX_USES = 10_000


def check_host_name(name: str) -> str:
    return check_name(name, "a host's name")


class InvitationRequest(Request, kw_only=True):
    """A person's needs a `name`, and takes an account's settings. Without a name, hosts choose their own."""

    kind: Kind = "person"
    name: str | None = None
    life_s: float = DEFAULT_LIFE_S
    uses: int = 1
    unix_user: str | None = None
    income: float | None = None
    savings_cap: float | None = None
    admin: bool | None = None
    balance: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.life_s <= MAX_LIFE_DAYS * 86400:
            raise InvalidInput(f"An invitation lives for more than 0s and at most {MAX_LIFE_DAYS}d.")
        if not 1 <= self.uses <= MAX_USES:
            raise InvalidInput(f"An invitation has from 1 to {MAX_USES:,} uses, not {self.uses}.")
        has_settings = self.change() != AccountChange() or self.balance is not None
        if self.kind == "host" and has_settings:
            raise InvalidInput("A host has no account, so its invitation takes no account's settings.")
        to_micros(self.balance or 0, "balance")
        if self.name is not None:
            check_name(self.name, f"a {self.kind}'s name")
            if self.uses > 1:
                raise InvalidInput(
                    "An invitation for one name has one use.", "For many hosts, leave the name out."
                )
        elif self.kind == "person":
            raise InvalidInput("A person's invitation needs their name.", "For servers, use --host.")

    def change(self, public_key: bytes | None = None) -> AccountChange:
        return AccountChange(
            public_key=public_key,
            unix_user=self.unix_user,
            income=self.income,
            savings_cap=self.savings_cap,
            admin=self.admin,
        )


class InvitationInfo(msgspec.Struct):
    """`replaces_key`: the account exists, and its present key stops working when this is redeemed."""

    id: str
    kind: Kind
    name: str | None
    state: InvitationState
    invited_by: str
    expires_at: float
    uses: int
    used_by: list[str]
    replaces_key: bool


class NewInvitation(InvitationInfo):
    """`token` is shown only here. With `local_only`, the cluster takes no calls from other machines."""

    token: str
    local_only: bool


class Succession(Signable, frozen=True, tag="tycoon.succession.v1"):
    """A host's word, under its present key, that this is its next one."""

    public_key: bytes


class Redemption(Request, kw_only=True):
    """Sent again with the same keys, it is answered again and uses nothing up.

    The other fields are for hosts: `tls_key` is a P-256 public key in PEM, and `succession` lets a host that
    joins again keep its name.
    """

    public_key: bytes
    name: str | None = None
    tls_key: str | None = None
    succession: Signed | None = None

    def __post_init__(self) -> None:
        check_public_key(self.public_key)
        if self.name is not None:
            check_host_name(self.name)


class Welcome(msgspec.Struct):
    """`certificate` is for a host of a cluster that listens."""

    name: str
    urls: dict[str, str]
    bank_key: bytes
    certificate: str | None = None


class Revocation(msgspec.Struct):
    """`returned`: the credits that were held at a host. `withdrawn`: open invitations for or by the name."""

    kind: Kind
    name: str
    returned: float
    withdrawn: list[str]
