"""The order in which waiting jobs are tried, in one pass.

Those within a team's guarantee come first; then jobs that hold, by their bids for each unit of size; then the
rest by bid; then the oldest. A team with an order of its own sends its jobs into the line one at a time.

Groups that differ only in their bidder form a lane. In a long queue, once a few of a lane have found no host,
the rest stand back and are not tried, so a pass takes no longer for more of them.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from tycoon_broker.groups import Group, Verdicts
from tycoon_broker.prospects import IRRESISTIBLE_MICROS
from tycoon_broker.ranking import Ranking

Place = tuple[tuple[int, float], int]
"""A job's rank and its id."""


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
        return IRRESISTIBLE_MICROS if self.is_owed else self.bid_micros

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


class Lane:
    """Groups in `front` are tried in every pass. The `back` is in order of their places when last seen."""

    def __init__(self, verdicts: Verdicts) -> None:
        self.verdicts = verdicts
        self.front: dict[Group, None] = {}
        self.back = Ranking[Group, tuple[Place, Group]]()

    def bring_forward(self, group: Group) -> None:
        self.back.discard(group)
        self.front[group] = None

    def send_back(self, group: Group, place: Place) -> None:
        self.front.pop(group, None)
        self.back.put(group, (place, group))

    def remove(self, group: Group) -> None:
        self.front.pop(group, None)
        self.back.discard(group)


class _Entry(NamedTuple):
    """Without an ask, it keeps the place of the first at the back of its lane."""

    place: Place
    ask: Ask | None
    group: Group
    lane: Lane
    team: str | None = None


class Line:
    def __init__(
        self, lanes: Iterable[Lane], ask_of: Callable[[int], Ask | None], rules: Rules, depth: float
    ) -> None:
        """`depth` groups of a lane may find no host before the rest stand back."""
        self._ask_of, self._rules, self._depth = ask_of, rules, depth
        self._heap: list[_Entry] = []
        self._behind: defaultdict[str, list[tuple[Group, Lane]]] = defaultdict(list)
        """For each team with an order of its own, the groups that are yet to enter, the next one last."""
        self._has_started = False
        self._failures = Counter[Lane]()
        rules.begin_pass()
        for lane in lanes:
            for group in lane.front:
                if team := rules.line_of(group.first):
                    self._behind[team].append((group, lane))
                else:
                    self._enter(group, lane)
            self._keep_place(lane)
        for team in self._behind:
            self._sort(team)
            self._send_next(team)

    def __iter__(self) -> Iterator[tuple[int, Ask, Group]]:
        """The jobs that their teams' limits let start. If one does, `note_start` before the next."""
        while self._heap:
            place, ask, group, lane, team = heapq.heappop(self._heap)
            self._has_started, job_id = False, place[1]
            if ask is None:
                self._call_forward(group, lane)
            elif ask.is_owed and not self._is_still_owed(job_id, ask):
                if not self._enter(group, lane, team) and team:
                    self._send_next(team)
            else:
                if is_admitted := self._rules.admits(job_id):
                    yield job_id, ask, group
                if team:
                    self._go_on_in_team(team, ask, group, lane)
                elif self._has_started and group.jobs:
                    self._enter(group, lane)
                elif is_admitted and not self._has_started:
                    self._failures[lane] += 1
                    if self._failures[lane] > self._depth:
                        lane.send_back(group, place)

    def note_start(self) -> None:
        self._has_started = True

    def _keep_place(self, lane: Lane) -> None:
        for place, group in lane.back.ordered[:1]:
            heapq.heappush(self._heap, _Entry(place, None, group, lane))

    def _call_forward(self, group: Group, lane: Lane) -> None:
        if self._failures[lane] < self._depth:
            lane.bring_forward(group)
            self._enter(group, lane)
            self._keep_place(lane)

    def _is_still_owed(self, job_id: int, ask: Ask) -> bool:
        """Another job of its team may have taken up the guarantee since this one entered."""
        fresh = self._ask_of(job_id)
        return fresh is not None and fresh.is_owed and fresh.guarantors == ask.guarantors

    def _enter(
        self, group: Group, lane: Lane, team: str | None = None, most_micros: float | None = None
    ) -> bool:
        if (ask := self._ask_of(job_id := group.first)) is None:
            return False
        if most_micros is not None and ask.unit_micros:
            # Or it could have a holder stopped, and then stand behind it for the room.
            ask = ask._replace(unit_micros=min(ask.unit_micros, most_micros))
        heapq.heappush(self._heap, _Entry((ask.rank, job_id), ask, group, lane, team))
        return True

    def _go_on_in_team(self, team: str, ask: Ask, group: Group, lane: Lane) -> None:
        if self._has_started:
            self._behind[team] += [(group, lane)] * bool(group.jobs)
            self._sort(team)
        self._send_next(team, None if self._has_started else ask.unit_micros or 0)

    def _sort(self, team: str) -> None:
        self._behind[team].sort(key=lambda waiting: self._rules.turn(waiting[0].first), reverse=True)

    def _send_next(self, team: str, most_micros: float | None = None) -> None:
        behind = self._behind[team]
        while behind:
            group, lane = behind.pop()
            if self._rules.admits(group.first) and self._enter(group, lane, team, most_micros):
                return
