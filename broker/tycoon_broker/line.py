"""The order in which waiting jobs are tried, in one pass.

Those within a team's guarantee come first; then jobs that hold, by their bids for each unit of size; then the
rest by bid; then the oldest. A team with an order of its own sends its jobs into the line one at a time.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from tycoon_broker.groups import Group

_IRRESISTIBLE_MICROS = 1e18


class Ask(NamedTuple):
    """What a job's next task or rank bids, and that for each unit of its size if it would hold anything.

    `guarantors` are the teams whose guarantee covers the hold, deepest first. A job that `is_owed` starts
    whatever it bids. It has waited from `since`, and would be stopped after `limit_s`.
    """

    bid_micros: float
    unit_micros: float | None = None
    team: str | None = None
    guarantors: tuple[str, ...] = ()
    is_owed: bool = False
    since: float = 0.0
    limit_s: float | None = None
    is_planned: bool = False

    @property
    def weight_micros(self) -> float:
        """The bid by which its host is chosen."""
        return _IRRESISTIBLE_MICROS if self.is_owed else self.bid_micros

    @property
    def rank(self) -> tuple[int, float]:
        """Best first. Rounded, so that equal urgencies tie whatever the sizes, and the older job wins."""
        if self.unit_micros is None:
            return 2 - self.is_owed, -self.bid_micros
        # A team's own guarantee comes before one that it shares with its siblings.
        depth = self.guarantors[0].count(".") + 1 if self.guarantors else 0
        return -depth, -float(f"{self.unit_micros:.5g}")


class Rules(Protocol):
    def begin_pass(self) -> None: ...
    def admits(self, job_id: int) -> bool: ...
    def line_of(self, job_id: int) -> str | None: ...
    def turn(self, job_id: int) -> tuple[float, int, int]: ...


class Line:
    def __init__(self, groups: Iterable[Group], ask_of: Callable[[int], Ask | None], rules: Rules) -> None:
        self._ask_of, self._rules = ask_of, rules
        self._heap: list[tuple[tuple[int, float], int, Ask, Group, str | None]] = []
        self._behind: defaultdict[str, list[Group]] = defaultdict(list)
        """For each team with an order of its own, the groups that are yet to enter, the next one last."""
        self._has_started = False
        rules.begin_pass()
        for group in groups:
            if team := rules.line_of(_first(group)):
                self._behind[team].append(group)
            else:
                self._enter(group)
        for team in self._behind:
            self._sort(team)
            self._send_next(team)

    def __iter__(self) -> Iterator[tuple[int, Ask, Group]]:
        """The jobs that their teams' limits let start. If one does, `note_start` before the next."""
        while self._heap:
            _, job_id, ask, group, team = heapq.heappop(self._heap)
            self._has_started = False
            if ask.is_owed and not self._is_still_owed(job_id, ask):
                if not self._enter(group, team) and team:
                    self._send_next(team)
                continue
            if self._rules.admits(job_id):
                yield job_id, ask, group
            if team and self._has_started:
                self._behind[team] += [group] * bool(group.jobs)
                self._sort(team)
                self._send_next(team)
            elif team:
                self._send_next(team, ask.unit_micros or 0)
            elif self._has_started and group.jobs:
                self._enter(group)

    def note_start(self) -> None:
        self._has_started = True

    def _is_still_owed(self, job_id: int, ask: Ask) -> bool:
        """Another job of its team may have taken up the guarantee since this one entered."""
        fresh = self._ask_of(job_id)
        return fresh is not None and fresh.is_owed and fresh.guarantors == ask.guarantors

    def _enter(self, group: Group, team: str | None = None, most_micros: float | None = None) -> bool:
        if (ask := self._ask_of(job_id := _first(group))) is None:
            return False
        if most_micros is not None and ask.unit_micros:
            # Or it could have a holder stopped, and then stand behind it for the room.
            ask = ask._replace(unit_micros=min(ask.unit_micros, most_micros))
        heapq.heappush(self._heap, (ask.rank, job_id, ask, group, team))
        return True

    def _sort(self, team: str) -> None:
        self._behind[team].sort(key=lambda group: self._rules.turn(_first(group)), reverse=True)

    def _send_next(self, team: str, most_micros: float | None = None) -> None:
        behind = self._behind[team]
        while behind:
            if self._rules.admits(_first(group := behind.pop())) and self._enter(group, team, most_micros):
                return


def _first(group: Group) -> int:
    return next(iter(group.jobs))
