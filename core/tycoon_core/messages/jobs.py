"""What users ask about jobs, and what they are told."""

from typing import Annotated, Literal, get_args

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.market import Urgency
from tycoon_core.messages.accounts import Request, check_limit
from tycoon_core.messages.specs import Goal
from tycoon_core.text import OsText

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]
Stream = Literal["stdout", "stderr"]
STATES: tuple[State, ...] = get_args(State)
FINISHED: tuple[State, ...] = ("succeeded", "failed", "cancelled")
NEAR_END = -1
WaitSeconds = Annotated[float, msgspec.Meta(ge=0, le=60)]


def parse_job_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise InvalidInput(f"{text[:40]!r} is not a job's id.", "`tycoon jobs` lists them.")
    return int(text)


class TaskCounts(msgspec.Struct):
    """An array's tasks by state. A task that will be tried again is pending."""

    total: int
    pending: int
    running: int
    succeeded: int
    failed: int
    cancelled: int

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.cancelled


class PlanInfo(msgspec.Struct):
    """Where and when a waiting request is expected to run, and what that would cost at today's prices."""

    alternative: str
    hosts: list[str]
    start_at: float
    finish_at: float
    cost: float
    meets_deadline: bool | None = None


class JobInfo(msgspec.Struct, kw_only=True):
    """A job as it stands. Money is in credits and rates are per hour; times are Unix seconds.

    `reason` is a stable code for why the job waits, is held back or ended; `detail` says it in words.
    `wanted_cores` is what the job is trying to use, `paid_cores` what its bid buys of that, and
    `measured_cores` what the kernel lately gave. An array has `tasks`, and its figures are totals; `hosts` is
    where it runs now. With a `goal`, `bid` is what the broker bids now and `max_bid` its limit. `rent` is the
    part of `paying` that is for keeping others waiting, and `team_time_s` its team's limit on time. A request
    has `alternatives`, notes on those that were `unusable` at submission, the index of the `alternative` that
    it runs or is planned in, and while it waits a `plan`. Only the
    owner and administrators see `command`, `cwd` and `detail`.
    """

    id: int
    name: str
    owner: str
    state: State
    reason: str | None = None
    detail: str | None = None
    exit_code: int | None = None
    host: str | None = None
    pid: int | None = None
    cpus: float
    mem_bytes: int | None = None
    time_s: float | None = None
    urgency: Urgency | None = None
    bid: float
    budget: float | None = None
    spent: float = 0.0
    paying: float = 0.0
    wanted_cores: float = 0.0
    paid_cores: float = 0.0
    measured_cores: float = 0.0
    cpu_s: float = 0.0
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    command: list[OsText] | None = None
    cwd: OsText | None = None
    hosts: list[str] = []
    attempt: int = 0
    retries: int = 0
    array: str | None = None
    tasks: TaskCounts | None = None
    throttle: int | None = None
    max_failures: int | None = None
    after: list[str] = []
    require: str = ""
    prefer: str = ""
    tolerate: str = ""
    spread: str = ""
    goal: Goal | None = None
    max_bid: float | None = None
    progress: float | None = None
    time_is_estimate: bool = False
    gpus: int = 0
    gpu_mem_bytes: int | None = None
    nodes: int = 1
    preemptible: bool = False
    cards: list[str] = []
    paid_gpus: float = 0.0
    measured_gpus: float = 0.0
    gpu_idle_s: float = 0.0
    gpu_mem_used_bytes: int = 0
    gpu_mem_peak_bytes: int = 0
    mem_used_bytes: int = 0
    mem_peak_bytes: int = 0
    rent: float = 0.0
    team: str | None = None
    team_time_s: float | None = None
    alternatives: list[str] = []
    unusable: list[str] = []
    alternative: int | None = None
    plan: PlanInfo | None = None

    @property
    def finished(self) -> bool:
        return self.state in FINISHED


class JobQuery(Request):
    """With `wait_s`, reply as soon as the job has got as far as `until`, or when the time is up."""

    wait_s: WaitSeconds = 0
    until: Literal["started", "finished"] = "finished"

    def reached(self, state: State) -> bool:
        return state in FINISHED or (state == "running" and self.until == "started")


class JobsQuery(Request):
    """Up to `limit` unfinished jobs, running ones first, and the last `finished` that ended."""

    everyone: bool = False
    limit: int = 1000
    finished: int = 20

    def __post_init__(self) -> None:
        check_limit(self.limit)
        if self.finished:
            check_limit(self.finished)


class OutputQuery(Request):
    """Pass the last page's `offset` and `cursor`. With `wait_s`, reply once there is more or the job ends.

    Without `task`, an array's tasks come in order; without `attempt`, each one's latest. With `follow`, every
    attempt comes in turn, and a page never moves past one that may write more. An `offset` of -1 skips to
    about the last 128 KiB of the first attempt.
    """

    offset: Annotated[int, msgspec.Meta(ge=NEAR_END, le=1 << 62)] = 0
    wait_s: WaitSeconds = 0
    cursor: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,9}\.[0-9]{1,5})?$")] = ""
    task: int | None = None
    attempt: Annotated[int, msgspec.Meta(ge=1)] | None = None
    follow: bool = False


class Output(msgspec.Struct, omit_defaults=True):
    """`is_gap`: the host has dropped output here, and `data` is its notice."""

    stream: Stream
    data: bytes
    is_gap: bool = False


MOST_ENDED_LOGS = 512


class EndedLogsQuery(Request):
    """Of one job, each as its task and its number."""

    attempts: Annotated[list[tuple[int | None, int]], msgspec.Meta(max_length=MOST_ENDED_LOGS)]


class OutputPage(msgspec.Struct):
    """Output in the order it was read. `more`: call again at once. `finished`: there will be no more.

    `missing` names the tasks that this page has passed over, since their hosts are away.
    """

    pieces: list[Output]
    offset: int
    more: bool
    finished: bool
    cursor: str = ""
    missing: list[int] = []

    def next_query(self, query: OutputQuery, wait_s: float) -> OutputQuery | None:
        """What to ask after `query` brought this page, or None at the end."""
        if not (self.more or (query.follow and not self.finished)):
            return None
        return msgspec.structs.replace(
            query, offset=self.offset, cursor=self.cursor, wait_s=wait_s * query.follow
        )


class LogsQuery(Request):
    """Both streams unless one is named. With `follow`, the reply lasts until the job ends."""

    stream: Stream | None = None
    follow: bool = False
    task: int | None = None
    attempt: Annotated[int, msgspec.Meta(ge=1)] | None = None


class TasksQuery(Request):
    """Up to `limit` tasks in the array's order, of one `state` if given, and after the task `after`."""

    state: State | None = None
    after: int | None = None
    limit: int = 1000

    def __post_init__(self) -> None:
        check_limit(self.limit)


class TaskInfo(msgspec.Struct, kw_only=True):
    """One task of an array, as of its latest attempt."""

    task: int
    state: State
    attempt: int = 0
    reason: str | None = None
    detail: str | None = None
    exit_code: int | None = None
    host: str | None = None
    pid: int | None = None
    line: OsText | None = None
    spent: float = 0.0
    cpu_s: float = 0.0
    started_at: float | None = None
    ended_at: float | None = None


class Health(msgspec.Struct):
    service: str
    cluster: str
    version: str
