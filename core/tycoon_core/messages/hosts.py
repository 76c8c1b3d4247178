"""What users and administrators say about hosts, and what they are told."""

import re
from collections.abc import Mapping, Sequence

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.accounts import Request, check_name

ANYONE = "*"
MAX_LABELS = 200
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}")


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InvalidInput(f"A host takes at most {MAX_LABELS} labels.")
    for name, value in labels.items():
        if not (_LABEL.fullmatch(name) and _LABEL.fullmatch(value)):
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
