"""What a job waits for: `12` is job 12's success, `failed:12` any other end of it, and `any:12` either."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from tycoon_core.errors import InvalidInput
from tycoon_core.faults import check_length, fault_at

MAX_DEPENDENCIES = 10_000
_MAX_CHARS = 32 * MAX_DEPENDENCIES
Condition = Literal["ok", "any", "failed"]
_CONDITIONS: dict[str, Condition] = {
    **dict.fromkeys(("ok", "afterok"), "ok"),
    **dict.fromkeys(("any", "afterany"), "any"),
    **dict.fromkeys(("failed", "afternotok"), "failed"),
}


def is_met(condition: Condition, state: str) -> bool:
    return condition == "any" or (condition == "ok") == (state == "succeeded")


def format_dependencies(after: Mapping[int, Condition]) -> list[str]:
    return [str(job) if condition == "ok" else f"{condition}:{job}" for job, condition in after.items()]


def parse_dependencies(items: Sequence[int | str]) -> dict[int, Condition]:
    found: dict[int, Condition] = {}
    texts = list(map(str, items))
    check_length("dependency", ",".join(texts), _MAX_CHARS, code="bad_dependency")
    for text in texts:
        for piece in re.finditer(r"(?:^|,)\s*([^,]*)", text):
            for at, job, condition in _parse_piece(text, piece.start(1), piece[1].rstrip()):
                if found.setdefault(job, condition) != condition:
                    raise _fault(text, at, f"job {job} is already awaited as {found[job]}")
                if len(found) > MAX_DEPENDENCIES:
                    raise _fault(text, at, f"a job waits for at most {MAX_DEPENDENCIES:,} others")
    return found


def _parse_piece(text: str, at: int, piece: str) -> Iterator[tuple[int, int, Condition]]:
    """Each id, with its place in the text. As in Slurm, `any:12:13` names two."""
    words = piece.split(":")
    condition = _CONDITIONS.get(words[0].strip().lower()) if len(words) > 1 else "ok"
    if condition is None:
        raise _fault(text, at, "that is not ok, any or failed")
    if len(words) > 1:
        at += len(words.pop(0)) + 1
    for word in words:
        if not re.fullmatch(r"\s*[0-9]{1,18}", word):
            raise _fault(text, at, f"{word[:20]!r} is not a job's id" if word else "a job's id is missing")
        yield at, int(word.strip()), condition
        at += len(word) + 1


def _fault(text: str, at: int, problem: str) -> InvalidInput:
    hint = "Write job ids like 12,13; or any:12 for any end; or failed:12."
    return fault_at("dependency", text, at, problem, hint, code="bad_dependency")
