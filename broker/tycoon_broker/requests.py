"""A request's alternatives, as the cluster's hosts and the job's team bear on them."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from tycoon_broker import matching
from tycoon_broker.books import Books
from tycoon_broker.jobs import LiveJob, Plan, rank_shape
from tycoon_broker.matching import Matcher, Shape
from tycoon_broker.quotas import Quotas
from tycoon_broker.solver import problem
from tycoon_broker.solver.timelines import choose, localities
from tycoon_broker.teams import NOTHING
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.messages.specs import Wants
from tycoon_core.requests import Alternative, Part
from tycoon_core.selectors import parse_spread


class Checked(NamedTuple):
    """`notes` say which alternatives are of no use now, and why."""

    team: str | None
    alternatives: tuple[Alternative, ...]
    notes: list[str]


def check(books: Books, matcher: Matcher, quotas: Quotas, owner: str, wants: Wants) -> Checked:
    """Drops what the team forbids, and keeps what no host suits yet. Refuses if none can be used."""
    plan, kept = Plan(tolerate=wants.tolerate), []
    team, refusals = quotas.teams.choose(owner, wants.team), dict[Alternative, TycoonError]()
    if wants.tolerate:
        matching.check_tolerations(books.hosts.values(), plan.shape(owner, wants))
    for asked in (listed := wants.alternatives()):
        try:
            way = replace(asked, mem_bytes=quotas.teams.memory_for(team, asked.mem_bytes))
            quotas.teams.longest_s(team, way.time_s)
            task = quotas.tallies.task(rank_shape(way))
            quotas.check_size(owner, team, NOTHING.plus(task, way.nodes))
            kept.append(way)
            if books.hosts:
                _check_hosts(books, matcher, way, [plan.part_shape(owner, way, part) for part in way.parts])
        except InvalidInput as refusal:
            refusals[asked] = refusal
    notes = [f"{way}: {refusal.detail.removeprefix(matching.NEVER)}" for way, refusal in refusals.items()]
    if len(refusals) == len(listed):
        first = refusals[listed[0]]
        if len(listed) == 1:
            raise first
        raise InvalidInput(
            f"None of the job's alternatives can be used. {' '.join(notes[:2])}", code=first.code
        )
    return Checked(team, tuple(kept), notes)


def _check_hosts(books: Books, matcher: Matcher, way: Alternative, shapes: list[Shape]) -> None:
    matches = [matcher.matches(shape).cores for shape in shapes]
    for shape, suited in zip(shapes, matches, strict=True):
        if not suited:
            raise matching.no_host_fits(books.hosts.values(), shape)
    if way.nodes > 1 and not _can_seat(books, way, [list(suited) for suited in matches]):
        counts = " and ".join(f"{len(suited):,}" for suited in matches)
        raise InvalidInput(
            f"Of the {counts} hosts that suit it, no {way.nodes} are arranged as it asks.",
            "See `tycoon hosts`.",
            code="no_host_fits",
        )


def _can_seat(books: Books, way: Alternative, suited: list[list[str]]) -> bool:
    numbers = {name: at for at, name in enumerate(dict.fromkeys(chain(*suited)))}
    hosts = [problem.Host(name, (0, 0, 0), labels=books.hosts[name].labels) for name in numbers]
    sets = [[numbers[name] for name in names] for names in suited]
    seated = problem.Way(0, 0, (0, 0, 0), tuple(map(planned_part, way.parts, range(len(sets)))), way.same)
    return any(choose(seated, locality, hosts) for locality in localities(seated, sets, hosts))


def planned_part(part: Part, among: int) -> problem.Part:
    key, most = parse_spread(part.spread) if part.spread else ("", 0)
    return problem.Part(part.hosts, among, key, most, part.is_bound)


def usable(job: LiveJob) -> Iterator[tuple[int, Alternative]]:
    """Ranks' logs and histories go by their numbers, so a job keeps the number that it first started with."""
    record = job.record
    for at, way in enumerate(record.plan.request):
        if not record.launches or way.nodes == record.plan.nodes:
            yield at, way


def has_hosts_left(books: Books, matcher: Matcher, job: LiveJob, *, are_open: bool = False) -> bool:
    """Beside those that have declined it."""

    def suited(shape: Shape) -> Iterator[str]:
        return (name for name in matcher.matches(shape).cores if books.hosts[name].open or not are_open)

    def is_served(way: Alternative) -> bool:
        names = list(map(suited, job.part_shapes(way)))
        return any(names[0]) if way.nodes == 1 else _can_seat(books, way, list(map(list, names)))

    return any(is_served(way) for _, way in usable(job))
