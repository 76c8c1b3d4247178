"""What users and administrators say about hosts, and what they are told."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.faults import check_length
from tycoon_core.messages.accounts import Request, check_name
from tycoon_core.messages.cards import CardInfo
from tycoon_core.selectors import LABEL_WORD, MAX_LABEL_CHARS, MAX_SELECTOR_CHARS

ANYONE = "*"
MAX_LABELS = 200
PRICE_HISTORY_S = 7 * 86400
_LABEL = rf"(?=.{{,{MAX_LABEL_CHARS}}}$){LABEL_WORD}"


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InvalidInput(f"A host takes at most {MAX_LABELS} labels.")
    for name, value in labels.items():
        if not (re.fullmatch(_LABEL, name) and re.fullmatch(_LABEL, value)):
            raise InvalidInput(
                f"{name[:80]}={value[:80]} is not a label.", "Write KEY=VALUE in letters, digits and _ . / -."
            )


def check_dedication(dedicated: str | None, allowed: Sequence[str] | None) -> None:
    if dedicated:
        check_labels({"dedicated": dedicated})
    if bool(dedicated) != bool(allowed):
        raise InvalidInput(
            "A dedication needs both a name and the accounts that may tolerate it.",
            f"For example: --dedicated vision --allow alice,bob; or --allow '{ANYONE}' for anyone who asks.",
        )
    for account in allowed or ():
        if account != ANYONE:
            check_name(account, "an account's name")


def parse_tolerations(text: str) -> frozenset[str]:
    check_length("list of dedications", text, MAX_SELECTOR_CHARS, code="invalid_input")
    names = frozenset(name.strip().lower() for name in text.split(",", MAX_LABELS)) - {""}
    for name in names:
        if not re.fullmatch(_LABEL, name):
            raise InvalidInput(f"{name[:80]!r} cannot name a dedication.", "`tycoon hosts` shows them.")
    return names


class HostInfo(msgspec.Struct):
    """A host. `price` is in credits per core-hour, and `bids` is the hourly total of its busy jobs' bids.

    `labels` is all that selectors see; `given_labels` names those that an administrator set. A `dedicated`
    host takes only jobs of the `allowed` accounts that tolerate it. `trouble` says why a host that is up
    takes no new job for now, such as "short of disk space".
    """

    name: str
    url: str
    state: Literal["up", "draining", "down"]
    driver: str
    cores: int
    mem_bytes: int
    labels: dict[str, str]
    price: float
    jobs: int
    paid_cores: float
    measured_cores: float
    bids: float = 0.0
    draining: bool = False
    given_labels: list[str] = []
    dedicated: str | None = None
    allowed: list[str] = []
    silent_since: float | None = None
    mem_held_bytes: int = 0
    cards: list[CardInfo] = []
    trouble: str | None = None


class PricesQuery(Request):
    since_s: float = 3600

    def __post_init__(self) -> None:
        if not 0 < self.since_s <= PRICE_HISTORY_S:
            raise InvalidInput("Hosts keep their prices for 7 days.", "Ask for more than 0s and up to 7d.")


class PricePoint(msgspec.Struct):
    """The mean and highest price, in credits per core-hour, of the minute that began `at`."""

    at: float
    mean: float
    peak: float


class HostChange(Request, kw_only=True):
    """Settings of a host; one left out stays as it is.

    A label set to null is removed. `dedicated` comes with `allowed`, and "" ends a dedication. `evict`
    stops what runs there now: each job is tried again elsewhere if it has retries left, and fails if not.
    """

    draining: bool | None = None
    evict: bool = False
    labels: dict[str, str | None] | None = None
    dedicated: str | None = None
    allowed: list[str] | None = None

    def __post_init__(self) -> None:
        check_labels({name: "x" if value is None else value for name, value in (self.labels or {}).items()})
        check_dedication(self.dedicated, self.allowed)


class Relink(Request):
    """`heads` is as in the header Tycoon-Heads, with the caller first."""

    heads: str
