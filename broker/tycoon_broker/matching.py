"""Which hosts could ever run a job. An answer is kept until that host's capabilities change."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tycoon_broker.books import Books, HostBook
from tycoon_core.errors import Forbidden, InvalidInput
from tycoon_core.market import job_size
from tycoon_core.messages.advice import SchedulerCounts
from tycoon_core.messages.hosts import ANYONE, parse_tolerations
from tycoon_core.messages.link import Offer
from tycoon_core.selectors import Spread, parse_selector
from tycoon_core.units import format_cores, format_size

_KEPT_SHAPES = 1024
NEVER = "No host could ever run this job. "


class Shape(NamedTuple):
    """All that decides whether a host could run a job. `owner` matters only to a job that tolerates."""

    cpus: float
    mem_bytes: int | None = None
    require: str = ""
    tolerate: str = ""
    owner: str = ""
    spread_label: str = ""
    declined_by: frozenset[str] = frozenset()
    gpus: int = 0
    gpu_mem_bytes: int | None = None
    among: frozenset[str] | None = None
    """The hosts to which a plan has limited it."""

    @property
    def holds(self) -> bool:
        return bool(self.mem_bytes or self.gpus)

    @property
    def held(self) -> tuple[int | None, int, int | None]:
        """All that decides whether a host has room."""
        return self.mem_bytes, self.gpus, self.gpu_mem_bytes

    @property
    def size(self) -> float:
        return job_size(self.cpus, self.mem_bytes, self.gpus)

    @property
    def held_size(self) -> float:
        return job_size(0, self.mem_bytes, self.gpus)

    def usable_cores(self, offer: Offer) -> float:
        """The cores that such tasks could use at an empty host, before its memory or its cards ran out."""
        tasks = offer.mem_bytes // self.mem_bytes if self.mem_bytes else math.inf
        if self.gpu_mem_bytes:
            tasks = min(tasks, sum(card.mem_bytes // self.gpu_mem_bytes for card in offer.cards))
        elif self.gpus:
            tasks = min(tasks, len(offer.cards) // self.gpus)
        return min(offer.cores, tasks * self.cpus)


class Misfit(NamedTuple):
    """`need` follows a number of hosts that fail this way; `lack` is about one host."""

    code: str
    need: str
    lack: str


def misfits(book: HostBook, shape: Shape) -> Iterator[Misfit]:
    offer, cpus, mem_bytes = book.offer, shape.cpus, shape.mem_bytes
    if cpus > offer.cores:
        lack = f"has {format_cores(offer.cores)}, and the job asks for {cpus:g}"
        yield Misfit("cpus", f"with fewer than {format_cores(cpus)}", lack)
    if mem_bytes and mem_bytes > offer.mem_bytes:
        lack = f"has {format_size(offer.mem_bytes)} of memory, and the job asks for {format_size(mem_bytes)}"
        yield Misfit("mem", f"with less than {format_size(mem_bytes)} of memory", lack)
    if shape.gpus > len(offer.cards):
        need = "with no GPU" if shape.gpus == 1 else f"with fewer than {shape.gpus} GPUs"
        has = f"{len(offer.cards) or 'no'} GPU{'s' * (len(offer.cards) > 1)}"
        yield Misfit("gpus", need, f"has {has}, and the job asks for {shape.gpus}")
    elif shape.gpu_mem_bytes and shape.gpu_mem_bytes > (
        largest := max(card.mem_bytes for card in offer.cards)
    ):
        asked = format_size(shape.gpu_mem_bytes)
        lack = f"has {format_size(largest)} on its largest GPU, and the job asks for {asked}"
        yield Misfit("gpus", f"with no GPU of {asked}", lack)
    for requirement in parse_selector(shape.require):
        if not requirement.matches(book.labels):
            value = book.labels.get(requirement.key)
            has = f"no label {requirement.key}" if value is None else f"{requirement.key}={value}"
            yield Misfit("require", f"failing {requirement}", f"has {has}, and the job needs {requirement}")
    if (label := shape.spread_label) and label not in book.labels:
        yield Misfit(
            "spread_label", f"with no label {label} to spread by", f"has no label {label} to spread by"
        )
    if name := book.dedicated:
        if name not in parse_tolerations(shape.tolerate):
            lack = f"is dedicated to {name}, and the job lacks --tolerate {name}"
            yield Misfit("dedicated", f"dedicated to {name}, which the job does not tolerate", lack)
        elif not _allows(book, shape.owner):
            words = f"dedicated to {name}, which {shape.owner} may not use"
            yield Misfit("dedicated", words, f"is {words}")
    if shape.among is not None and book.name not in shape.among:
        yield Misfit("unplanned", "that it is not planned on", "is not planned for it")
    if book.name in shape.declined_by:
        yield Misfit("declined", "that declined it", "has declined it")


def _allows(book: HostBook, account: str) -> bool:
    return account in book.allowed or ANYONE in book.allowed


def check_tolerations(books: Iterable[HostBook], shape: Shape) -> None:
    tolerated = parse_tolerations(shape.tolerate)
    named = [book for book in books if book.dedicated in tolerated]
    if barred := {book.dedicated for book in named} - {b.dedicated for b in named if _allows(b, shape.owner)}:
        raise Forbidden(
            f"{shape.owner} may not use the hosts that are dedicated to {min(barred)}.",
            "An administrator can allow it with `tycoon host NAME --dedicated ... --allow ...`.",
            code="not_allowed",
        )


def no_host_fits(books: Iterable[HostBook], shape: Shape) -> InvalidInput:
    """Names the host that fails the fewest needs, and of those the one that is closest in size."""
    failures = {book: list(misfits(book, shape)) for book in books}

    def distance(book: HostBook) -> tuple[int, float, str]:
        excess = max(1, shape.cpus / book.offer.cores, (shape.mem_bytes or 0) / book.offer.mem_bytes)
        return len(failures[book]), max(excess, shape.gpus / (len(book.offer.cards) or 0.5)), book.name

    nearest = min(failures, key=distance)
    lacks = "; it also ".join(misfit.lack for misfit in failures[nearest])
    needs = Counter(misfit.need for failed in failures.values() for misfit in failed)
    tally = "; ".join(f"{count:,} {need}" for need, count in needs.most_common(5))
    return InvalidInput(
        f"{NEVER}The nearest miss: {nearest.name} {lacks}.",
        f"Of {len(failures):,} hosts: {tally}." if len(failures) > 1 else "See `tycoon hosts`.",
        code="no_host_fits",
    )


def check_enough_hosts(suited: Sequence[HostBook], nodes: int, spread: Spread | None) -> None:
    """A gang needs a host for each rank."""
    crowds = Counter(book.labels[spread.key] if spread else book.name for book in suited)
    if (most := sum(min(count, spread.most if spread else 1) for count in crowds.values())) < nodes:
        raise InvalidInput(
            f"The job needs {nodes} hosts, and only {most} could run "
            f"it{' within its spread limit' * bool(spread)}.",
            "See `tycoon hosts`.",
            code="no_host_fits",
        )


class Matches:
    """The hosts that suit one shape, whether or not they are up."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.cores: dict[str, float] = {}
        """For each, the cores that jobs of this shape could use there."""
        self.total_cores = 0.0
        self.seen = 0


class Matcher:
    def __init__(self, books: Books, counts: SchedulerCounts) -> None:
        self._books = books
        self._counts = counts
        self._recent: OrderedDict[Shape, Matches] = OrderedDict()

    def matches(self, shape: Shape) -> Matches:
        self._recent[shape] = matches = self._recent.pop(shape, None) or Matches(shape)
        if len(self._recent) > _KEPT_SHAPES:
            self._recent.popitem(last=False)
        return self.update(matches)

    def update(self, matches: Matches) -> Matches:
        among = None if matches.seen else matches.shape.among
        for name in self._books.equipped_since(matches.seen) if among is None else sorted(among):
            matches.total_cores -= matches.cores.pop(name, 0)
            if book := self._books.hosts.get(name):
                self._counts.matched += 1
                if not any(misfits(book, matches.shape)):
                    matches.cores[name] = cores = matches.shape.usable_cores(book.offer)
                    matches.total_cores += cores
        matches.seen = self._books.clock
        return matches

    def suited(self, shape: Shape) -> list[HostBook]:
        return [self._books.hosts[name] for name in self.matches(shape).cores]
