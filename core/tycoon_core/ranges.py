"""An array's task ids, written as Slurm writes them.

No id occurs twice, and no range is ever expanded: time and memory follow the text, not the number of tasks.
"""

import math
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain

from tycoon_core.errors import InvalidInput
from tycoon_core.faults import check_length, fault_at

MAX_TASKS = 10_000_000
MAX_TASK_ID = 2**53
"""Beyond this, JSON readers round whole numbers."""
MAX_PIECES = 100_000
MAX_ARRAY_CHARS = 2_000_000
MAX_LINES_BYTES = 32 << 20
MAX_LINE_BYTES = 100_000

_MAX_INTERLEAVED_PAIRS = 200_000
"""Stepped ranges that reach into each other are compared pair by pair, so their number is bounded."""
_PIECE = r"\s*([0-9]*)\s*(?:-\s*([0-9]*)\s*(?::\s*([0-9]*)\s*)?)?"
_THROTTLE = r"%\s*([0-9]*)\s*"
_EXAMPLE = "Write it like 1-100, 0-15:4, 3-5,9,20-21 or 1-100%4."
_SLIPS = {
    ".": "Task ids are whole numbers, and a range is written 1-100.",
    ":": "A range is written 1-100, and a step follows it: 1-100:5.",
    "[": "Leave out the brackets.",
    "{": "Leave out the braces.",
    "\u2013": "Write a range with a plain hyphen: 1-100.",
}


class TaskRange:
    """Task ids in the order written. `parse_array` makes these and shares them, so they never change."""

    __slots__ = ("_by_first", "_firsts", "_offsets", "_spanning", "_steps", "highest", "lowest", "throttle")

    def __init__(
        self, pieces: Sequence[range], spanning: dict[int, tuple[int, ...]], throttle: int | None
    ) -> None:
        self._firsts = array("q", (piece.start for piece in pieces))
        self._steps = array("q", (piece.step for piece in pieces))
        self._offsets = array("q", accumulate(map(len, pieces), initial=0))
        self._by_first = array("i", sorted(range(len(pieces)), key=self._firsts.__getitem__))
        self._spanning = spanning
        self.throttle = throttle
        self.lowest = min(self._firsts)
        self.highest = max(piece[-1] for piece in pieces)

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, position: int) -> int:
        position = range(len(self))[position]
        index = bisect_right(self._offsets, position) - 1
        return self._firsts[index] + (position - self._offsets[index]) * self._steps[index]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(self._piece, range(len(self._firsts))))

    def __contains__(self, task_id: int) -> bool:
        return self.position(task_id) is not None

    def position(self, task_id: int) -> int | None:
        nearest = self._by_first[bisect_right(self._by_first, task_id, key=self._firsts.__getitem__) - 1]
        for index in (nearest, *self._spanning.get(nearest, ())):
            if task_id in (piece := self._piece(index)):
                return self._offsets[index] + piece.index(task_id)
        return None

    def _piece(self, index: int) -> range:
        first, step = self._firsts[index], self._steps[index]
        return range(first, first + (self._offsets[index + 1] - self._offsets[index]) * step, step)


@lru_cache(maxsize=128)
def parse_array(text: str) -> TaskRange:
    """The tasks in `1001-2000`, `0-15:4` (every fourth), `0-15%4` (four at a time) or `3-5,9,20-21`."""
    too_many = "Use ranges, or submit several arrays."
    check_length("array", text, MAX_ARRAY_CHARS, too_many, code="bad_array")
    if text.count(",") >= MAX_PIECES:
        index = len(text) - len(text.split(",", MAX_PIECES)[-1])
        raise _fault(text, index, f"there are more than {MAX_PIECES:,} pieces", too_many)
    pieces, starts, tasks, at = [], [], 0, 0
    for match in re.finditer(rf"(?:^|,){_PIECE}", text):
        if match.start() != at:
            break
        pieces.append(piece := _read_piece(match))
        starts.append(match.start(1))
        if (tasks := tasks + len(piece)) > MAX_TASKS:
            raise _fault(text, starts[-1], f"there are more than {MAX_TASKS:,} tasks", "Split the array.")
        at = match.end()
    throttle = None
    if ending := re.compile(_THROTTLE).match(text, at):
        throttle, at = _number(ending, 1, "the number of tasks to run at once"), ending.end()
        if not throttle:
            raise _fault(text, ending.start(1), "%0 would let no task run", "For no limit, leave it out.")
    if at < len(text):
        if ending:
            raise _fault(text, at, f"%{throttle} applies to the whole array, so it must come last")
        raise _missing(text, at, "a comma")
    return TaskRange(pieces, _find_spanning(text, pieces, starts), throttle)


def format_ids(ids: Iterable[int], most_pieces: int = 20) -> str:
    """`3-5,9,20-21`, in the order given. It reads no further than the first id that does not fit."""
    runs: list[list[int]] = []
    cut = []
    for task_id in ids:
        if runs and task_id == runs[-1][1] + 1:
            runs[-1][1] = task_id
        elif len(runs) < most_pieces:
            runs.append([task_id, task_id])
        else:
            cut = ["..."]
            break
    return ",".join([f"{first}-{last}" if last > first else str(first) for first, last in runs] + cut)


def _fault(text: str, index: int, problem: str, hint: str = _EXAMPLE) -> InvalidInput:
    return fault_at("array", text, index, problem, hint, code="bad_array")


def _missing(text: str, index: int, wanted: str) -> InvalidInput:
    if index == len(text):
        return _fault(text, index, f"{wanted} is missing")
    found = text[index]
    return _fault(text, index, f"{wanted} should come here, not {found!r}", _SLIPS.get(found, _EXAMPLE))


def _number(match: re.Match[str], group: int, wanted: str) -> int:
    digits, text, index = match[group], match.string, match.start(group)
    if not digits:
        if text.startswith("-", index):
            raise _fault(text, index, f"{wanted} cannot be negative")
        raise _missing(text, index, wanted)
    if len(digits) > 20 or (number := int(digits)) > MAX_TASK_ID:
        raise _fault(text, index, f"{wanted} cannot be above {MAX_TASK_ID}", "Use smaller numbers.")
    return number


def _read_piece(match: re.Match[str]) -> range:
    text, index = match.string, match.start(1)
    first = _number(match, 1, "a task id")
    # `1-10,000` would run tasks 0 to 10 without a word. In `001,002` the zeros are plainly padding.
    if first < 100 and len(match[1]) == 3 and match[0].startswith(",0") and not re.match(r"\s*0[0-9]", text):
        raise _fault(text, index, "the comma starts a new piece", "Write thousands with no comma: 1-10000.")
    last = first if match[2] is None else _number(match, 2, "the range's last id")
    step = 1 if match[3] is None else _number(match, 3, "the step")
    if last < first:
        raise _fault(text, index, f"{first}-{last} runs backwards", f"Write {last}-{first}.")
    if not step:
        raise _fault(text, match.start(3), "the step cannot be 0")
    return range(first, last + 1, step)


def _find_spanning(text: str, pieces: Sequence[range], starts: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """For each piece that begins between the ids of others, those others. Refuses an id that is repeated."""
    spanning: dict[int, tuple[int, ...]] = {}
    begun: list[int] = []
    pairs = 0
    for index in sorted(range(len(pieces)), key=lambda i: pieces[i].start):
        piece = pieces[index]
        if begun := [other for other in begun if pieces[other][-1] >= piece.start]:
            spanning[index] = tuple(begun)
            if (pairs := pairs + len(begun)) > _MAX_INTERLEAVED_PAIRS:
                raise _fault(text, starts[index], "too many stepped ranges interleave", "Split the array.")
        for other in begun:
            if (shared := _first_shared(piece, pieces[other])) is not None:
                later = starts[max(index, other)]
                raise _fault(text, later, f"task {shared} is listed twice", "List each task once.")
        begun.append(index)
    return spanning


def _first_shared(later: range, earlier: range) -> int | None:
    """The lowest id in both, by the Chinese remainder theorem. `later` must not start before `earlier`."""
    divisor = math.gcd(later.step, earlier.step)
    gap, remainder = divmod(earlier.start - later.start, divisor)
    if remainder:
        return None
    period = earlier.step // divisor
    shared = later.start + later.step * (gap * pow(later.step // divisor, -1, period) % period)
    return shared if shared in later and shared in earlier else None
