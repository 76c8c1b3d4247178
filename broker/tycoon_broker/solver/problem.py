"""What the planner is asked and what it answers. Times are seconds from now, and hosts are indices."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

Need = tuple[float, float, float]
"""Cores, GiB of memory and cards."""
WINDOW = 1.0
LIMIT_S = 1.0
_HORIZON_RUNS = 10


class Holder(msgspec.Struct, array_like=True):
    """A running attempt. It keeps others from its `need`, and bids for its `loose_cores`."""

    ends_s: float
    need: Need
    loose_cores: float = 0.0
    bid: float = 0.0


class Host(msgspec.Struct, array_like=True):
    name: str
    size: Need
    holders: list[Holder] = []
    labels: dict[str, str] = {}


class Part(msgspec.Struct, frozen=True, array_like=True):
    """`count` hosts of the set with the index `among`, and at most `most` for each value of `spread`."""

    count: int
    among: int
    spread: str = ""
    most: int = 0
    is_bound: bool = False


class Way(msgspec.Struct, frozen=True, array_like=True):
    """The hosts of the parts that are bound share a value of the label `same`."""

    alternative: int
    time_s: float
    need: Need
    parts: tuple[Part, ...]
    same: str = ""


class Wish(msgspec.Struct, array_like=True):
    """A waiting job. `value` is what it would pay for its run, and `most_bid` what it may bid for cores.

    Its value for being on time holds until `due_s`, and falls to nothing over `fade_s` more.
    """

    job: int
    value: float
    ways: list[Way]
    due_s: float | None = None
    fade_s: float = 0.0
    most_bid: float = 0.0
    prefer: dict[int, float] = {}


class Booking(msgspec.Struct, frozen=True, array_like=True):
    job: int
    alternative: int
    hosts: tuple[int, ...]
    start_s: float
    finish_s: float


class Problem(msgspec.Struct, dict=True):
    """`last` is the previous plan. `window` is how far ahead starts are planned, in longest run times."""

    hosts: list[Host]
    sets: list[list[int]]
    wishes: list[Wish]
    last: list[Booking] = []
    window: float = WINDOW
    limit_s: float = LIMIT_S

    @cached_property
    def horizon_s(self) -> float:
        return _HORIZON_RUNS * max(way.time_s for wish in self.wishes for way in wish.ways)

    def worth(self, wish: Wish, finish_s: float) -> float:
        """Sooner is always better, in proportion to the value, so that without deadlines bids set the order.

        Half of a deadline's value goes by the estimate. The rest goes by the slack that it leaves, since the
        truth may be anything from half to twice that.
        """
        worth = math.exp(-finish_s / self.horizon_s)
        if wish.due_s is not None and (last_s := wish.due_s + wish.fade_s) > 0:
            on_time = 1 if finish_s <= wish.due_s else max(0, last_s - finish_s) / (wish.fade_s or 1)
            slack = 0.5 + 0.5 * math.log2(max(last_s - wish.fade_s / 2, last_s / 2) / finish_s)
            worth += (on_time + min(max(slack, 0), 1)) / 2
        return wish.value * worth

    @cached_property
    def _wishes(self) -> dict[int, Wish]:
        return {wish.job: wish for wish in self.wishes}

    def total(self, bookings: Iterable[Booking]) -> float:
        return math.fsum(self.worth(self._wishes[each.job], each.finish_s) for each in bookings)

    def is_better(self, new: Sequence[Booking], old: Sequence[Booking]) -> bool:
        """Judged by the jobs whose finish differs, so that one great value does not hide the rest."""
        same = {(each.job, each.finish_s) for each in new} & {(each.job, each.finish_s) for each in old}
        gained, lost = (self.total(e for e in each if (e.job, e.finish_s) not in same) for each in (new, old))
        return gained > lost * (1 + 1e-14)


class Plan(msgspec.Struct):
    """A wish that no hosts could ever serve has no booking."""

    bookings: Sequence[Booking]
    solver_s: float = 0.0
