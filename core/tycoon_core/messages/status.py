"""What is so of a job, how that adds up over its attempts, and what a user is shown of it."""

from collections.abc import Collection

import msgspec

from tycoon_core.messages.accounts import Member
from tycoon_core.messages.jobs import FINISHED, JobInfo, State
from tycoon_core.messages.terms import Terms
from tycoon_core.money import to_credits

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
