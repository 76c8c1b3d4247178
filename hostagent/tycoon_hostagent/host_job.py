"""One attempt on this host, as the agent follows it."""

from copy import copy
from dataclasses import dataclass, field
from typing import Self

from tycoon_core.messages.batches import CLIPPED
from tycoon_core.messages.inputs import PATIENCE_S
from tycoon_core.messages.link import Report
from tycoon_core.service.tasks import Changes
from tycoon_hostagent.auction import Bidder
from tycoon_hostagent.holdings import Tally
from tycoon_hostagent.keeper.protocol import Fate, Fed
from tycoon_hostagent.state import JobState, Outcome


@dataclass(eq=False, slots=True)
class HostJob:
    key: int
    state: JobState
    bidder: Bidder
    trusted_until: float = 0.0
    """Until then the bid counts without a voucher."""
    watched: tuple[float, int] = (0.0, 0)
    """When demand was last sampled, and the CPU time by then."""
    measured: bool = False
    fate: Fate | None = None
    lost: bool = False
    """No keeper knows the job, so its exit will never be heard of."""
    writes: int = 0
    grace_s: float | None = None
    tally: Tally = field(default_factory=Tally)
    card_paying_micros: float = 0.0
    changes: Changes = field(default_factory=Changes)
    refusal: str | None = None
    """Says that the kernel has refused it a process."""
    unwanted: bool = False
    """The broker has asked for its end, so that waits for nothing."""
    is_fetching: bool = False
    """Its upload is on the way, and no keeper has heard of it."""
    fed_at: float = 0.0
    patience_s: float = PATIENCE_S
    """How long after `fed_at` its input counts as cut off."""

    @classmethod
    def of(cls, state: JobState) -> Self:
        terms = state.terms
        return cls(terms.key, state, Bidder(terms.cpus, demand=terms.cpus, array=terms.array))

    def report(self) -> Report:
        """A copy, since it may wait to be sent, and its status must be of the same moment as `done`."""
        state = self.state
        return Report(self.key, state.terms.bid, copy(state.status), None if state.followers else state.done)

    @property
    def over(self) -> bool:
        return self.lost or bool(self.fate and self.fate.exit)

    @property
    def drained(self) -> bool:
        return self.lost or bool(self.fate and self.fate.drained)

    @property
    def fed(self) -> Fed | None:
        return self.fate.fed if self.fate else None

    @property
    def stalled(self) -> bool:
        return self.fate is not None and self.fate.stalled and not self.drained

    def explain(self, detail: str | None) -> str | None:
        """`detail`, and the caps that the job has met."""
        clipped = self.fate and self.fate.clipped
        if not (clipped or self.refusal):
            return detail
        return " ".join(filter(None, (detail, self.refusal, CLIPPED if clipped else None)))

    @property
    def bid_micros(self) -> float:
        return self.state.terms.rate_micros * self.state.terms.portion

    @property
    def is_asleep(self) -> bool:
        """As of the last look at its demand."""
        return self.measured and not self.bidder.demand

    def has_lapsed(self, silent_s: float) -> bool:
        """Whether the broker has been silent for longer than its bid holds."""
        return (lease_s := self.state.terms.lease_s) is not None and silent_s > lease_s

    @property
    def is_holder(self) -> bool:
        return bool(self.state.terms.mem_bytes or self.state.terms.cards)

    def blame(self, outcome: Outcome | None) -> None:
        """As `stop`, but also for a job that the kernel has killed already."""
        if outcome and self.state.stop is None:
            self.state.stop = outcome
            self.changes.notify()

    def stop(self, outcome: Outcome) -> None:
        if not self.over:
            self.blame(outcome)
