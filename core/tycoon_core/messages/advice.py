"""What the broker tells of the market: quotes, outlooks for bidding agents, and why a job is held back."""

import msgspec

from tycoon_core import market
from tycoon_core.market import Urgency
from tycoon_core.messages.jobs import JobInfo, PlanInfo


class QuoteLine(msgspec.Struct):
    """What a bid would buy now, if the job kept all its CPUs busy and nothing changed.

    `host` is where it would go; an array spreads from there. `limit` is the team's that keeps it waiting.
    """

    urgency: Urgency | None
    bid: float
    host: str
    cores: float
    starts_now: bool
    paying: float
    duration_s: float | None
    cost: float | None
    finish_at: float | None = None
    gpus: float = 0.0
    limit: str | None = None
    plan: PlanInfo | None = None
    meets_deadline: bool | None = None


class Outlook(msgspec.Struct, kw_only=True):
    """The market that a job faces: `cores` for sale, and each rival's bid and the cores that it wants.

    That is the job's host; while it waits, the cheapest one that suits it; for an array, all those as one.
    The job can use `usable_cores`. With them it has done `done_s` seconds of work, of about `estimate_s`.
    `pace` is what it would bid at normal urgency.
    """

    now: float
    job: JobInfo
    cores: float
    rival_bids: list[float]
    rival_cores: list[float]
    usable_cores: float
    done_s: float
    estimate_s: float | None
    pace: float

    def bid_for(self, cores: float) -> float:
        """The least bid that buys this many cores; infinite if none does."""
        return market.bid_for(self.cores, self.rival_bids, self.rival_cores, cores)

    def cores_for(self, bid: float) -> float:
        """What a bid buys."""
        if not self.cores:
            return 0.0
        bids, caps = [*self.rival_bids, bid], [*self.rival_cores, self.usable_cores]
        return market.clear(self.cores, bids, caps).cores[-1]

    def cores_at(self, price: float) -> float:
        """What the rivals leave at this price per core-hour."""
        rivals = zip(self.rival_bids, self.rival_cores, strict=True)
        taken = sum(cap if bid >= cap * price else bid / price for bid, cap in rivals if bid)
        return max(0.0, self.cores - taken)


class Obstacle(msgspec.Struct):
    """One cause that keeps a job off some hosts. `examples` names a few of them.

    `code` is `cpus`, `mem`, `gpus`, `require`, `dedicated`, `declined`, `spread_label`, `down`, `draining`,
    `spread`, `full`, `mem_held`, `gpus_held`, `claimed` or `ready`. A host counts under every requirement
    that it fails.
    """

    code: str
    detail: str
    hosts: int
    examples: list[str]


class Explanation(msgspec.Struct, kw_only=True):
    """What holds a job back, in `lines` of plain words.

    `bid` is the hourly rate that would start it or, if it runs, buy it `cores`; `urgency` is the lowest
    that bids that much.
    """

    job: JobInfo
    lines: list[str]
    hosts: int
    obstacles: list[Obstacle] = []
    bid: float | None = None
    urgency: Urgency | None = None
    cores: float | None = None


class SchedulerCounts(msgspec.Struct):
    """The scheduler's work since the broker started, in pairs of a group and a host.

    `matched`: capabilities were compared. `examined`: the host's auction was predicted. The two `skipped`
    counts are hosts that had changed, yet were passed over for a known mismatch, or because the change could
    not help. `groups` and `waiting_jobs` are as of now. `plans` counts the planner's cycles, of which the
    last took `plan_s`, and `solver_s` of that in the integer program.
    """

    passes: int = 0
    matched: int = 0
    examined: int = 0
    skipped_mismatch: int = 0
    skipped_blocked: int = 0
    placed: int = 0
    groups: int = 0
    waiting_jobs: int = 0
    plans: int = 0
    plan_s: float = 0.0
    solver_s: float = 0.0
