"""The WebSocket between a host and the broker.

The broker states what it wants of a job and the host states what is so. Every message can be repeated,
and all that matters is said again after a reconnection.
"""

import msgspec

from tycoon_core.messages.accounts import Member
from tycoon_core.messages.batches import Done, Follower
from tycoon_core.messages.cards import CardOffer, CardState
from tycoon_core.messages.inputs import Window
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Bid, Terms
from tycoon_core.signing import Signed
from tycoon_core.text import OsText

PROTOCOL = "tycoon.link.v2"


class Offer(msgspec.Struct, frozen=True):
    """What a host sells. `epoch` changes when it may have forgotten jobs: at a reboot, or with new state."""

    epoch: str
    url: str
    driver: str
    cores: int
    mem_bytes: int
    labels: dict[str, str]
    detected: dict[str, str] = {}
    dedicated: str = ""
    allowed: list[str] = []
    cards: list[CardOffer] = []
    runs_batches: bool = False


class Report(msgspec.Struct, omit_defaults=True):
    """With followers, `status` is that of the task after those `done`, but its totals are the whole batch's.

    `done` is None while the host does not know how far the batch has got.
    """

    key: int
    bid: Bid
    status: Status
    done: list[Done] | None = []


class Condition(msgspec.Struct, tag=True):
    """Sent when it changes. `arrears_micros` is the rent that each broke account owes here.

    `lacking_bytes` is the part of the memory on sale that is taken up by files that jobs have left behind.
    With `trouble`, such as "short of disk space", the host takes no new job.
    """

    cards: list[CardState] = []
    arrears_micros: dict[str, int] = {}
    lacking_bytes: int = 0
    trouble: str | None = None


class Hello(msgspec.Struct, tag=True):
    """A host's first message, with every attempt it knows."""

    offer: Offer
    reports: list[Report]
    condition: Condition = msgspec.field(default_factory=Condition)


class Reports(msgspec.Struct, tag=True):
    price_micros: float
    reports: list[Report]


class Declined(msgspec.Struct, tag=True):
    """The host cannot run this account's jobs. It has started nothing and keeps nothing.

    `for_now`: `detail` is the host's trouble, whatever the job. A Condition says when it is over.
    """

    key: int
    detail: str
    for_now: bool = False


class Ready(msgspec.Struct, tag=True):
    """The answer to a Probe, with a port that is free at the host."""

    key: int
    port: int


class FundsWanted(msgspec.Struct, tag=True):
    """Sent again until answered, always with the id that the voucher must carry."""

    account: str
    voucher: str


class Clock(msgspec.Struct, tag=True):
    """The cluster's time, by which a host judges expiries whatever its own clock says."""

    now: float


class Members(msgspec.Struct, tag=True):
    members: list[Member]


class HostAddresses(msgspec.Struct, tag=True):
    """Every host's URL, so that any one of them can tell a user where the others are, and the heads'."""

    urls: dict[str, str]
    heads: str = ""


class Payload(msgspec.Struct, omit_defaults=True):
    """What is needed only to launch a job. It may hold secrets, so it is kept no longer than that."""

    script: bytes | None
    env: dict[str, OsText]
    umask: int
    output: OsText | None = None
    error: OsText | None = None
    append: bool = False
    slurm: bool = False
    stdin: bytes | None = None
    window: Window | None = None


class Assign(msgspec.Struct, tag=True):
    """`payload` is an encoded Payload.

    `solvent`: the account can pay, so the bid counts for the moment that its first voucher takes.
    """

    terms: Terms
    payload: msgspec.Raw
    solvent: bool
    line: bytes | None = None
    followers: list[Follower] = []


class Amend(msgspec.Struct, tag=True):
    """New terms for all of a job's attempts at the host."""

    id: int
    bid: Bid
    pace_micros: int
    steered_micros: int
    portion: float


class Allow(msgspec.Struct, tag=True):
    """An attempt's allowance from its job's budget, in all. It only ever grows."""

    key: int
    budget_micros: int


class Stop(msgspec.Struct, tag=True):
    """`grace_s` is the time from SIGTERM to SIGKILL, if not the usual."""

    key: int
    grace_s: float | None = None


class Rent(msgspec.Struct, tag=True):
    """What an attempt pays an hour for keeping another job waiting. It lapses with the link."""

    key: int
    rate_micros: int


class Guarantee(msgspec.Struct, tag=True):
    """The cores that an attempt gets of its team's, whatever others bid. It lapses with the link."""

    key: int
    cores: float


class Probe(msgspec.Struct, tag=True):
    """Could the host start a rank for this account? It answers Ready or Declined, and keeps nothing."""

    key: int
    owner: str


class Funds(msgspec.Struct, tag=True):
    """The answer to FundsWanted. Without a voucher, the host asks again later."""

    account: str
    id: str
    voucher: Signed | None
    bank_answered: bool


class Forget(msgspec.Struct, tag=True):
    """The attempt's end is on the broker's disk, so the host need not remember it."""

    key: int


FromHost = Hello | Reports | Condition | Ready | Declined | FundsWanted
FromBroker = (
    Clock
    | Members
    | HostAddresses
    | Assign
    | Amend
    | Allow
    | Stop
    | Rent
    | Guarantee
    | Probe
    | Funds
    | Forget
)
