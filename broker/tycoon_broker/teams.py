"""The bank's teams as the broker uses them: which one a job goes to, and whether that takes it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from tycoon_broker.books import Books
from tycoon_core.errors import Conflict, Forbidden, InvalidInput
from tycoon_core.messages.teams import Amount, Rights, Team, lineage
from tycoon_core.text import some_of
from tycoon_core.units import format_cores, format_duration, format_size

_NO_RIGHTS = Rights()


class Resources(NamedTuple):
    cpus: float = 0.0
    mem_bytes: float = 0.0
    gpus: float = 0.0

    def plus(self, other: Self, times: float = 1) -> "Resources":
        return Resources(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    def shown(self) -> Amount:
        cpus, mem_bytes, gpus = (None if value == math.inf else round(value, 3) + 0.0 for value in self)
        return Amount(cpus, None if mem_bytes is None else int(mem_bytes), gpus)


CPUS, MEMORY, GPUS = range(3)
NOTHING, UNLIMITED = Resources(), Resources(math.inf, math.inf, math.inf)


def words(resource: int, amount: float) -> str:
    if resource == MEMORY:
        return f"{format_size(round(amount))} of memory"
    amount = round(amount, 2) + 0.0
    return format_cores(amount) if resource == CPUS else f"{amount:g} GPU{'s' * (amount != 1)}"


class Teams:
    def __init__(self, books: Books) -> None:
        self._books = books
        self.by_name: dict[str, Team] = {}
        self._rights: Mapping[str, Rights] = {}
        self.guaranteed: list[Team] = []
        """Those with a minimum, each after the ones beneath it."""

    def replace(self, teams: Sequence[Team], rights: Mapping[str, Rights]) -> None:
        self.by_name, self._rights = {team.name: team for team in teams}, rights
        self.guaranteed = sorted((team for team in teams if team.min), key=lambda team: -team.name.count("."))

    def chain(self, name: str | None) -> list[Team]:
        """A team and those above it. The jobs of one that was removed stay under the rest."""
        return [self.by_name[each] for each in lineage(name) if each in self.by_name] if name else []

    def administered_by(self, account: str) -> list[str]:
        return self._rights.get(account, _NO_RIGHTS).administers

    @property
    def cluster(self) -> Resources:
        return Resources(self._books.cores, self._books.mem_bytes, self._books.gpus)

    def minimum(self, team: Team) -> Resources:
        least = _resolve(team.min, self.cluster, NOTHING)
        return least._replace(gpus=math.floor(least.gpus + 1e-9)) if _is_part(team.min) else least

    def maximum(self, team: Team) -> Resources:
        return _ceiling(team.max, self.cluster)

    def user_maximum(self, team: Team) -> Resources:
        if team.user_max is None:
            return UNLIMITED
        return _ceiling(
            team.user_max, Resources(*map(min, self.cluster, *map(self.maximum, self.chain(team.name))))
        )

    def choose(self, owner: str, asked: str | None) -> str | None:
        """The team that takes a new job."""
        rights = self._rights.get(owner, _NO_RIGHTS)
        name = rights.default if asked is None else self.find(asked, owner)
        if name and name not in rights.submits:
            raise Forbidden(
                f"{owner} may not submit to the team {name}.", _choices(rights), code="not_allowed"
            )
        for team in self.chain(name):
            if team.stopped:
                raise Conflict(
                    f"The team {team.name} is stopped, and takes no new jobs.",
                    f"Its administrator can run `tycoon team start {team.name}`.",
                    code="team_stopped",
                )
        return name

    def find(self, asked: str, account: str, *, may_be_gone: bool = False) -> str:
        """A name may leave out the teams above, if that is unambiguous."""
        if asked in self.by_name:
            return asked
        found = [name for name in self.by_name if f".{name}".lower().endswith(f".{asked.lower()}")]
        if len(found) > 1:
            raise InvalidInput(f"{asked!r} could be {' or '.join(found[:5])}.", code="unknown_team")
        if not (found or may_be_gone):
            hint = _choices(self._rights.get(account, _NO_RIGHTS))
            raise InvalidInput(f"There is no team {asked[:80]!r}.", hint, code="unknown_team")
        return found[0] if found else asked

    def memory_for(self, name: str | None, mem_bytes: int | None) -> int | None:
        """What the job holds. Only what is stated can be limited, so under a limit something must be."""
        chain = self.chain(name)
        mem_bytes = mem_bytes or next(filter(None, (team.default_mem_bytes for team in chain)), None)
        for team in chain:
            if (most := team.job_mem_bytes) and (mem_bytes or math.inf) > most:
                asks = f"this one asks for {format_size(mem_bytes)}" if mem_bytes else "this one states none"
                raise InvalidInput(
                    f"A job of the team {team.name} has at most {words(MEMORY, most)}, and {asks}.",
                    "Give a --mem within that.",
                    code="team_limit",
                )
            if not mem_bytes and any(
                most and most.mem_bytes is not None for most in (team.max, team.user_max)
            ):
                raise InvalidInput(
                    f"The team {team.name} has a limit on memory, and this job states none.",
                    "Give a --mem, or ask an administrator to set the team's default_mem.",
                    code="team_limit",
                )
        return mem_bytes

    def longest_s(self, name: str | None, time_s: float | None) -> float | None:
        """The limit on time for a job that states none, or only an estimate."""
        limits = [(team.job_time_s, team.name) for team in self.chain(name) if team.job_time_s]
        if not limits:
            return None
        most_s, team = min(limits)
        if time_s and time_s > most_s:
            raise InvalidInput(
                f"A job of the team {team} runs for at most {format_duration(most_s)}, "
                f"and this one asks for {format_duration(time_s)}.",
                "Give a shorter --time.",
                code="team_limit",
            )
        return most_s


def _choices(rights: Rights) -> str:
    return f"Choose from {some_of(rights.submits, 8)}." if rights.submits else "See `tycoon team`."


def _is_part(amount: Amount | None) -> bool:
    """Whether its GPUs are a percentage, which is rounded to whole cards so that jobs can use it."""
    return amount is not None and amount.gpus is None and amount.percent is not None


def _ceiling(amount: Amount | None, whole: Resources) -> Resources:
    most = _resolve(amount, whole, UNLIMITED)
    return most._replace(gpus=math.ceil(most.gpus - 1e-9)) if _is_part(amount) else most


def _resolve(amount: Amount | None, whole: Resources, unset: Resources) -> Resources:
    if amount is None:
        return unset
    rest = unset if amount.percent is None else NOTHING.plus(whole, amount.percent / 100)
    given = (amount.cpus, amount.mem_bytes, amount.gpus)
    return Resources(*(other if value is None else value for value, other in zip(given, rest, strict=True)))
