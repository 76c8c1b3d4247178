"""What the broker wants of a job. The broker and the hosts store it, and tell it to each other."""

import msgspec

from tycoon_core.market import Urgency, urgency_rate
from tycoon_core.messages.inputs import Feed
from tycoon_core.messages.specs import BidRequest, Goal, JobSpec
from tycoon_core.money import MAX_CREDITS, MICROS, to_micros
from tycoon_core.text import OsText

_JOB_BITS = 32


def attempt_key(job: int, serial: int) -> int:
    """Names one attempt at one task. `serial` counts the attempts that its job had sent out before."""
    return serial << _JOB_BITS | job


def job_of(key: int) -> int:
    return key & ((1 << _JOB_BITS) - 1)


class Bid(msgspec.Struct, frozen=True):
    """The owner's choice: an urgency, or else a rate. It can be made at the broker or at the host.

    With a goal it is the most that the broker may bid towards that.
    `revision` is the cluster's time in microseconds, so the later choice wins wherever it was made.
    """

    revision: int
    urgency: Urgency | None
    rate_micros: int = 0
    goal: Goal | None = None

    def rate(self, pace_micros: int) -> int:
        if self.urgency is None:
            return self.rate_micros
        return min(urgency_rate(pace_micros, self.urgency), MAX_CREDITS * MICROS)


def make_bid(request: BidRequest | JobSpec, now: float, previous: Bid | None = None) -> Bid:
    revision = max(int(now * 1e6), previous.revision + 1 if previous else 0)
    goal = request.goal
    if goal and previous and previous.goal:
        if goal.share is not None and goal.max_price is None:
            goal = Goal(share=goal.share, max_price=previous.goal.max_price)
        if request.bid is None and request.urgency is None:
            return Bid(revision, previous.urgency, previous.rate_micros, goal)
    if request.bid is None:
        return Bid(revision, request.urgency or ("critical" if goal else "normal"), 0, goal)
    return Bid(revision, None, to_micros(request.bid, "bid"), goal)


class Rendezvous(msgspec.Struct, frozen=True):
    """Where a gang's ranks meet: rank 0's address and a port that is free there. `hosts` is by rank."""

    address: str
    port: int
    hosts: list[str]


class Terms(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the broker wants of a job, or of one attempt at one of its tasks.

    An attempt bids `portion` of its job's bid, and its budget is its allowance from the job's.
    """

    id: int
    name: str
    owner: str
    command: list[OsText]
    cwd: OsText | None
    cpus: float
    mem_bytes: int | None
    time_s: float | None
    budget_micros: int | None
    submitted_at: float
    bid: Bid
    pace_micros: int
    cancel: bool = False
    steered_micros: int = 0
    portion: float = 1.0
    task: int | None = None
    attempt: int = 1
    serial: int = 0
    time_is_estimate: bool = False
    gpus: int = 0
    gpu_mem_bytes: int | None = None
    preemptible: bool = False
    cards: list[str] = []
    rendezvous: Rendezvous | None = None
    team: str | None = None
    longest_s: float | None = None
    """Its team's limit on time."""
    lease_s: float | None = None
    """It bids nothing once the broker has been silent this long, as its bid may then be in use elsewhere."""
    feed: Feed | None = None
    upload_bytes: int = 0
    """The size of the archive that becomes `cwd`. A host fetches it from the broker."""

    @property
    def key(self) -> int:
        return attempt_key(self.id, self.serial)

    @property
    def array(self) -> int | None:
        """The job's id, if this is one of several tasks."""
        return None if self.task is None else self.id

    @property
    def rate_micros(self) -> int:
        """The whole job's bid."""
        most = self.bid.rate(self.pace_micros)
        return min(most, self.steered_micros) if self.bid.goal else most

    @property
    def limit_s(self) -> float | None:
        """Under a deadline the time is an estimate, and a wrong one must not kill the job."""
        return self.longest_s if self.time_is_estimate else self.time_s or self.longest_s

    def adopt(self, bid: Bid) -> bool:
        """Take a bid made elsewhere, if it is the later one."""
        if bid.revision <= self.bid.revision:
            return False
        self.bid = bid
        return True
