"""What a check finds.

`fail` means that something does not work or is not safe; `warn`, that it works less well than it could.
"""

from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from tycoon_core.errors import TycoonError


class Finding(msgspec.Struct):
    """`hint` is the next step. Whatever is not `ok` has one."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    hint: str = ""
    notes: list[str] = []


Check = Callable[[], Iterator[Finding]]


def of(name: str, check: Check) -> list[Finding]:
    try:
        return list(check())
    except (TycoonError, OSError) as error:
        return [fault(name, error)]


def fault(name: str, error: TycoonError | OSError) -> Finding:
    if isinstance(error, TycoonError):
        return Finding(name, "fail", error.detail, error.hint or "Put that right, and run this again.")
    return Finding(name, "fail", f"{error}.", "Check that path's owner and mode, or set TYCOON_HOME.")
