"""What a reader returns. Every row of a file is a job, a part of one, or counted under a named cause."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.market import BYTES_PER_CORE
from tycoon_sim.model import Host, Job

MAX_CORES = 10_000_000
MAX_MEM_BYTES = 1 << 56
MAX_GPUS = 100_000
_LINES_NAMED = 5
Row = TypeVar("Row")
Item = TypeVar("Item")


class Unusable(Exception):
    """Raised for one row, with the cause and the value that showed it."""

    def __init__(self, cause: str, value: str = "") -> None:
        self.cause, self.value = cause, value[:40]


class Skipped(msgspec.Struct):
    """`lines` are the first few, and `example` is the value on the first."""

    file: str
    cause: str
    count: int
    lines: list[int]
    example: str = ""

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.lines)) + (", ..." if self.count > len(self.lines) else "")
        example = f", such as {self.example!r}" if self.example else ""
        plural = "s" * (self.count > 1)
        return f"{self.count:,} row{plural} of {self.file} (line{plural} {lines}): {self.cause}{example}"


class Trace(NamedTuple):
    """`jobs` are keyed by their line in the file. Those of a trace without users have an empty `user`."""

    name: str
    format: str
    hosts: Sequence[Host]
    jobs: dict[int, Job]
    skipped: Sequence[Skipped] = ()
    notes: Sequence[str] = ()


class Pool(NamedTuple):
    """The size of the one host that stands for a whole cluster. What is None comes from the trace."""

    cores: int | None = None
    mem_bytes: int | None = None
    gpus: int | None = None

    def checked(self) -> "Pool":
        ranges = ("cores", 1, MAX_CORES), ("bytes of memory", 1, MAX_MEM_BYTES), ("GPUs", 0, MAX_GPUS)
        for given, (what, least, most) in zip(self, ranges, strict=True):
            if given is not None and not least <= given <= most:
                raise InvalidInput(f"The cluster must have between {least} and {most:,} {what}.")
        return self


def sift(
    file: str, rows: Iterable[tuple[int, Row]], parse: Callable[[Row], Item | None]
) -> tuple[dict[int, Item], list[Skipped]]:
    """What `parse` makes of each numbered row, and the rows that it found unusable, commonest cause first."""
    items: dict[int, Item] = {}
    causes: dict[str, Skipped] = {}
    for line, row in rows:
        try:
            if (item := parse(row)) is not None:
                items[line] = item
        except Unusable as error:
            skipped = causes.setdefault(error.cause, Skipped(file, error.cause, 0, [], error.value))
            skipped.count += 1
            if skipped.count <= _LINES_NAMED:
                skipped.lines.append(line)
    ranked = sorted(causes.values(), key=lambda skipped: -skipped.count)
    if not items:
        raise InvalidInput(f"{file} has no usable rows.", "; ".join(map(str, ranked[:3])), code="bad_trace")
    return items, ranked


def peak(spans: Iterable[tuple[float, float, float]]) -> float:
    """The most that was in use at once, given each use's start, end and amount."""
    steps = sorted(step for start, end, amount in spans for step in ((start, amount), (end, -amount)))
    return max(accumulate(amount for _, amount in steps), default=0)


def pooled(pool: Pool, started: Sequence[tuple[float, Job]]) -> tuple[Host, list[str]]:
    """The host, sized where `pool` is silent by the most that ran at once, and a note if any of it was."""

    def most(amount: Callable[[Job], float]) -> int:
        return round(peak((start_s, start_s + job.run_s, amount(job)) for start_s, job in started))

    cores = pool.cores or max(1, most(lambda job: job.cpus))
    mem_bytes = pool.mem_bytes or most(lambda job: job.mem_bytes)
    gpus = most(lambda job: job.gpus) if pool.gpus is None else pool.gpus
    sizes = zip(("--cores", "--mem", "--gpus"), pool, (cores, mem_bytes, gpus), strict=True)
    guessed = ", ".join(option for option, given, size in sizes if given is None and size)
    notes = [f"The cluster is sized by the most that ran at once. Give its real size with {guessed}."]
    return Host("pool", cores, mem_bytes or cores * BYTES_PER_CORE, gpus), notes if guessed else []
