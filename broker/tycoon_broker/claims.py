"""The room that is set aside for a waiting job, and which lower bidders may use it meanwhile.

A job may if it should end before the room could be complete anyway. A holder with no time limit is expected
to go on for as long again. Every claim is met in the end: a job with a limit adds nothing to the wait that is
expected, and one without must be expected to take longer, the longer the claim has stood.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tycoon_broker.books import HostBook
from tycoon_broker.line import Ask
from tycoon_broker.matching import Shape
from tycoon_broker.rooms import must_leave
from tycoon_core.money import HOUR_S

_SHORTEST_UNTIMED_S = 2 * HOUR_S
_UNTIMED_PER_WAIT = 0.5


class Claim(NamedTuple):
    """Of the holders that it waits for, the last limit ends at `ends_at`, and the oldest that has no limit
    began at `oldest_at`. The job has waited from `since`. Between two that are planned, the plan has decided.
    """

    shape: Shape
    since: float
    is_planned: bool
    ends_at: float = -math.inf
    oldest_at: float = math.inf

    def lets_pass(self, ask: Ask, now: float) -> bool:
        if self.is_planned and ask.is_planned:
            return True
        if (limit_s := ask.limit_s) is None:
            return max(_SHORTEST_UNTIMED_S, (now - self.since) * _UNTIMED_PER_WAIT) <= now - self.oldest_at
        return limit_s <= max(self.ends_at - now, now - self.oldest_at)


def in_the_way(claims: Iterable[Claim], ask: Ask, now: float) -> list[Shape]:
    return [claim.shape for claim in claims if not claim.lets_pass(ask, now)]


def stake_out(shape: Shape, ask: Ask, books: Iterable[HostBook], behind: Sequence[Claim]) -> Claim:
    """A gang waits for the slowest of its hosts, and any job for the claims that it stands `behind`."""
    waits = [*(_wait(book, shape) for book in books), *((each.ends_at, each.oldest_at) for each in behind)]
    return Claim(
        shape,
        ask.since,
        ask.is_planned,
        max(ends_at for ends_at, _ in waits),
        min(oldest for _, oldest in waits),
    )


def _wait(book: HostBook, shape: Shape) -> tuple[float, float]:
    """A preemptible holder may be gone at any moment."""
    if (key := (Claim, shape.held)) not in book.holds_memo:
        gone = {key for key, stake in book.stakes.items() if stake.is_preemptible}
        holders = must_leave(book, shape, gone) or ()
        book.holds_memo[key] = (
            max((stake.ends_at for stake in holders if stake.ends_at < math.inf), default=-math.inf),
            min((stake.began_at for stake in holders if stake.ends_at == math.inf), default=math.inf),
        )
    wait: tuple[float, float] = book.holds_memo[key]
    return wait
