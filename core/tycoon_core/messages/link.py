"""The WebSocket between a host and the broker.

The broker states what it wants of a job and the host states what is so. Every message can be repeated,
and all that matters is said again after a reconnection.
"""

from collections.abc import Collection

import msgspec

from tycoon_core.market import Urgency, urgency_rate
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.batches import Done, Follower
from tycoon_core.messages.cards import CardOffer, CardState
from tycoon_core.messages.inputs import Feed, Window
from tycoon_core.messages.jobs import FINISHED, JobInfo, State
from tycoon_core.messages.specs import BidRequest, Goal, JobSpec
from tycoon_core.money import MAX_CREDITS, MICROS, to_credits, to_micros
from tycoon_core.signing import Signed
from tycoon_core.text import OsText

PROTOCOL = "tycoon.link.v2"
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


_PRESENT = (
    *("funded_micros", "paying_micros", "rent_micros", "wanted_cores", "paid_cores", "measured_cores"),
    *("paid_gpus", "measured_gpus", "gpu_mem_used_bytes", "mem_used_bytes"),
)
"""What an attempt has only while it runs."""
_SUMMED = (*_PRESENT, "spent_micros", "cpu_s", "work_s")
_PEAKS = ("mem_peak_bytes", "gpu_mem_peak_bytes")


class Status(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What is so of a job. Rates are per hour."""

    state: State = "pending"
    reason: str | None = None
    detail: str | None = None
    exit_code: int | None = None
    pid: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    spent_micros: int = 0
    cpu_s: float = 0.0
    funded_micros: float = 0.0
    """The bid in the auction: less than the owner's when credits or budget have run out."""
    wanted_cores: float = 0.0
    paid_cores: float = 0.0
    measured_cores: float = 0.0
    paying_micros: float = 0.0
    work_s: float = 0.0
    """Time at full speed."""
    progress: float | None = None
    estimate_s: float | None = None
    """The work in all, going by the progress that the job has reported."""
    output_bytes: int | None = None
    """The size of its log, once it has ended."""
    rent_micros: float = 0.0
    paid_gpus: float = 0.0
    measured_gpus: float = 0.0
    gpu_idle_s: float = 0.0
    gpu_mem_used_bytes: int = 0
    gpu_mem_peak_bytes: int = 0
    mem_used_bytes: int = 0
    mem_peak_bytes: int = 0

    @property
    def finished(self) -> bool:
        return self.state in FINISHED

    def finish(self, state: State, reason: str | None, detail: str | None, now: float) -> None:
        self.state, self.reason, self.detail, self.ended_at = state, reason, detail, now
        for field in (*_PRESENT, "gpu_idle_s"):
            setattr(self, field, 0)


def add_up(past: Status, present: Collection[Status]) -> Status:
    """A job's status, from the totals of its ended attempts and the attempts that are under way."""
    total = msgspec.structs.replace(past)
    for status in present:
        for field in _SUMMED:
            if value := getattr(status, field):
                setattr(total, field, getattr(total, field) + value)
        for field in _PEAKS:
            setattr(total, field, max(getattr(total, field), getattr(status, field)))
    total.gpu_idle_s = min((status.gpu_idle_s for status in present), default=0)
    if len(notes := {(status.reason, status.detail) for status in present}) == 1:
        total.reason, total.detail = notes.pop()
    return total


def absorb(past: Status, ended: Status) -> Status:
    """A job's totals, with one more attempt among those that have ended."""
    return msgspec.structs.replace(add_up(past, [ended]), reason=None, detail=None)


def job_info(terms: Terms, status: Status, host: str | None, viewer: Member) -> JobInfo:
    private = viewer.name == terms.owner or viewer.role == "admin"
    goal = terms.bid.goal
    return JobInfo(
        id=terms.id,
        name=terms.name,
        owner=terms.owner,
        state=status.state,
        reason=status.reason,
        detail=status.detail if private else None,
        exit_code=status.exit_code,
        host=host,
        pid=status.pid,
        cpus=terms.cpus,
        mem_bytes=terms.mem_bytes,
        time_s=terms.time_s,
        urgency=None if goal else terms.bid.urgency,
        bid=to_credits(max(terms.rate_micros, status.rent_micros)),
        budget=None if terms.budget_micros is None else to_credits(terms.budget_micros),
        spent=to_credits(status.spent_micros),
        paying=to_credits(status.paying_micros),
        wanted_cores=round(status.wanted_cores, 4),
        paid_cores=round(status.paid_cores, 4),
        measured_cores=round(status.measured_cores, 4),
        cpu_s=round(status.cpu_s, 3),
        submitted_at=terms.submitted_at,
        started_at=status.started_at,
        ended_at=status.ended_at,
        command=terms.command if private else None,
        cwd=terms.cwd if private else None,
        goal=goal,
        max_bid=to_credits(terms.bid.rate(terms.pace_micros)) if goal else None,
        progress=status.progress,
        time_is_estimate=terms.time_is_estimate,
        gpus=terms.gpus,
        gpu_mem_bytes=terms.gpu_mem_bytes,
        preemptible=terms.preemptible,
        cards=terms.cards,
        paid_gpus=round(status.paid_gpus, 4),
        measured_gpus=round(status.measured_gpus, 4),
        gpu_idle_s=round(status.gpu_idle_s, 1),
        gpu_mem_used_bytes=status.gpu_mem_used_bytes,
        gpu_mem_peak_bytes=status.gpu_mem_peak_bytes,
        mem_used_bytes=status.mem_used_bytes,
        mem_peak_bytes=status.mem_peak_bytes,
        rent=to_credits(status.rent_micros),
        team=terms.team,
        team_time_s=terms.longest_s,
    )


class Offer(msgspec.Struct, frozen=True):
    """What a host sells. `epoch` changes when it may have forgotten jobs: at a reboot, or with new state."""

    epoch: str
    url: str
    driver: str
    cores: int
    mem_bytes: int
    labels: dict[str, str]
    detected: dict[str, str] = {}
    dedicated: str = ""
    allowed: list[str] = []
    cards: list[CardOffer] = []
    runs_batches: bool = False


class Report(msgspec.Struct, omit_defaults=True):
    """With followers, `status` is that of the task after those `done`, but its totals are the whole batch's.

    `done` is None while the host does not know how far the batch has got.
    """

    key: int
    bid: Bid
    status: Status
    done: list[Done] | None = []


class Condition(msgspec.Struct, tag=True):
    """Sent when it changes. `arrears_micros` is the rent that each broke account owes here.

    `lacking_bytes` is the part of the memory on sale that is taken up by files that jobs have left behind.
    With `trouble`, such as "short of disk space", the host takes no new job.
    """

    cards: list[CardState] = []
    arrears_micros: dict[str, int] = {}
    lacking_bytes: int = 0
    trouble: str | None = None


class Hello(msgspec.Struct, tag=True):
    """A host's first message, with every attempt it knows."""

    offer: Offer
    reports: list[Report]
    condition: Condition = msgspec.field(default_factory=Condition)


class Reports(msgspec.Struct, tag=True):
    price_micros: float
    reports: list[Report]


class Declined(msgspec.Struct, tag=True):
    """The host cannot run this account's jobs. It has started nothing and keeps nothing.

    `for_now`: `detail` is the host's trouble, whatever the job. A Condition says when it is over.
    """

    key: int
    detail: str
    for_now: bool = False


class Ready(msgspec.Struct, tag=True):
    """The answer to a Probe, with a port that is free at the host."""

    key: int
    port: int


class FundsWanted(msgspec.Struct, tag=True):
    """Sent again until answered, always with the id that the voucher must carry."""

    account: str
    voucher: str


class Clock(msgspec.Struct, tag=True):
    """The cluster's time, by which a host judges expiries whatever its own clock says."""

    now: float


class Members(msgspec.Struct, tag=True):
    members: list[Member]


class HostAddresses(msgspec.Struct, tag=True):
    """Every host's URL, so that any one of them can tell a user where the others are, and the heads'."""

    urls: dict[str, str]
    heads: str = ""


class Payload(msgspec.Struct, omit_defaults=True):
    """What is needed only to launch a job. It may hold secrets, so it is kept no longer than that."""

    script: bytes | None
    env: dict[str, OsText]
    umask: int
    output: OsText | None = None
    error: OsText | None = None
    append: bool = False
    slurm: bool = False
    stdin: bytes | None = None
    window: Window | None = None


class Assign(msgspec.Struct, tag=True):
    """`payload` is an encoded Payload.

    `solvent`: the account can pay, so the bid counts for the moment that its first voucher takes.
    """

    terms: Terms
    payload: msgspec.Raw
    solvent: bool
    line: bytes | None = None
    followers: list[Follower] = []


class Amend(msgspec.Struct, tag=True):
    """New terms for all of a job's attempts at the host."""

    id: int
    bid: Bid
    pace_micros: int
    steered_micros: int
    portion: float


class Allow(msgspec.Struct, tag=True):
    """An attempt's allowance from its job's budget, in all. It only ever grows."""

    key: int
    budget_micros: int


class Stop(msgspec.Struct, tag=True):
    """`grace_s` is the time from SIGTERM to SIGKILL, if not the usual."""

    key: int
    grace_s: float | None = None


class Rent(msgspec.Struct, tag=True):
    """What an attempt pays an hour for keeping another job waiting. It lapses with the link."""

    key: int
    rate_micros: int


class Guarantee(msgspec.Struct, tag=True):
    """The cores that an attempt gets of its team's, whatever others bid. It lapses with the link."""

    key: int
    cores: float


class Probe(msgspec.Struct, tag=True):
    """Could the host start a rank for this account? It answers Ready or Declined, and keeps nothing."""

    key: int
    owner: str


class Funds(msgspec.Struct, tag=True):
    """The answer to FundsWanted. Without a voucher, the host asks again later."""

    account: str
    id: str
    voucher: Signed | None
    bank_answered: bool


class Forget(msgspec.Struct, tag=True):
    """The attempt's end is on the broker's disk, so the host need not remember it."""

    key: int


FromHost = Hello | Reports | Condition | Ready | Declined | FundsWanted
FromBroker = (
    Clock
    | Members
    | HostAddresses
    | Assign
    | Amend
    | Allow
    | Stop
    | Rent
    | Guarantee
    | Probe
    | Funds
    | Forget
)
