"""The broker's rounds over all its jobs, as steps between which anything may happen.

A live broker takes them in slices, so that they delay no request. A simulated one takes them at once.
"""

from collections import deque
from collections.abc import Callable, Iterator

from tycoon_broker import gangs
from tycoon_broker.guarantees import Guarantees
from tycoon_broker.landlord import Landlord
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.roster import Roster
from tycoon_core.messages import link
from tycoon_core.messages.terms import Terms


class Upkeep:
    def __init__(self, life: Lifecycle, roster: Roster) -> None:
        self._life, self._bids, self._roster = life, life.bids, roster
        self._landlord, self._guarantees = Landlord(life), Guarantees(life)

    def follow_standings(self) -> Iterator[None]:
        """Bring the paces of running jobs, and the places of waiting ones, up to date with the balances."""
        life = self._life
        yield from self._bids.repace_placed(life.placed, life.clock())
        yield from life.queue.review(self._bids.next_ask, life.clock)
        life.schedule()

    def tick(self) -> Iterator[None]:
        """Even out gangs, give up on silent hosts, steer towards goals, set floors and rents, and preempt."""
        life = self._life
        life.leaps.note(life.clock(), life.timer())
        self._guarantees.on_tick()
        yield from self._tend_gangs()
        if self._roster.sweep():
            life.schedule()
        has_changed = (yield from self._bids.steer_all(life.clock)) | (yield from self._landlord.tend())
        # A long queue does not get a pass for each report of a new price.
        if has_changed or (life.queue.is_long and life.queue.minds_prices):
            life.schedule()

    def _tend_gangs(self) -> Iterator[None]:
        for job in list(self._life.watched.values()):
            if job.is_gang and (rank := gangs.unanswered(job, self._life.timer())):
                detail = f"{rank.host} did not say within {gangs.ANSWER_S} s whether it could run the job."
                self._roster.on_declined(rank.host, link.Declined(rank.key, detail))
            elif job.is_gang and job.attempts:
                self._bids.repace(job, prices_moved=True)
            yield


def count_usage(life: Lifecycle, is_wanted: Callable[[Terms], bool] = bool) -> Iterator[None]:
    """Add what running jobs have used since it was last counted."""
    for job in list(life.placed.values()):
        if is_wanted(job.record.terms):
            life.attempts.count_usage([job])
        yield


def at_once(steps: Iterator[None]) -> None:
    deque(steps, maxlen=0)
