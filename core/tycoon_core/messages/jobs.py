"""What users say about jobs, and what they are told. A request that exists has been checked."""

from typing import Annotated, Literal

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.market import URGENCIES, Urgency
from tycoon_core.messages.accounts import Request, check_limit
from tycoon_core.money import to_micros
from tycoon_core.text import OsText, text_bytes

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]
Stream = Literal["stdout", "stderr"]
FINISHED: tuple[State, ...] = ("succeeded", "failed", "cancelled")
MAX_NAME_CHARS = 200
MAX_SCRIPT_BYTES = 4 << 20
WaitSeconds = Annotated[float, msgspec.Meta(ge=0, le=60)]


def parse_job_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise InvalidInput(f"{text[:40]!r} is not a job's id.", "`tycoon jobs` lists them.")
    return int(text)


def check_urgency(level: str) -> Urgency:
    if level not in URGENCIES:
        raise InvalidInput(f"{level!r} is not an urgency.", f"Choose one of {', '.join(URGENCIES)}.")
    return level


def _check_range(value: float | None, low: float, high: float, what: str) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InvalidInput(f"{what} must be from {low:,} to {high:,}, not {value!r}.")


def _check_bid(bid: float | None, urgency: str | None) -> None:
    if bid is not None and urgency is not None:
        raise InvalidInput("Give either a bid or an urgency, not both.")
    if bid is not None:
        to_micros(bid, "bid")
    if urgency is not None:
        check_urgency(urgency)


class BidRequest(Request):
    """Exactly one of `bid` (credits per hour) and `urgency`."""

    bid: float | None = None
    urgency: Urgency | None = None

    def __post_init__(self) -> None:
        if self.bid is None and self.urgency is None:
            raise InvalidInput("Give a bid in credits per hour, or an urgency.")
        _check_bid(self.bid, self.urgency)


class Needs(Request, kw_only=True):
    """A job's size. `time_s` counts time at full speed."""

    cpus: float = 1
    mem_bytes: int | None = None
    time_s: float | None = None
    bid: float | None = None

    def __post_init__(self) -> None:
        _check_range(self.cpus, 0.1, 4096, "The number of CPUs")
        _check_range(self.mem_bytes, 1, 1 << 50, "The memory in bytes")
        _check_range(self.time_s, 0.1, 10 * 365 * 86400, "The time limit in seconds")
        _check_bid(self.bid, None)


class JobSpec(Needs, kw_only=True):
    """A job to run. With `script`, `command` holds the script's name and then its arguments.

    Without `bid` or `urgency` the urgency is normal. Without `cwd` the job starts in its user's home.
    """

    command: list[OsText]
    script: bytes | None = None
    name: str | None = None
    cwd: OsText | None = None
    env: dict[str, OsText] = msgspec.field(default_factory=dict)
    umask: Annotated[int, msgspec.Meta(ge=0, le=0o777)] = 0o077
    urgency: Urgency | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_bid(self.bid, self.urgency)
        if self.budget is not None:
            to_micros(self.budget, "budget")
        if not self.command or not self.command[0]:
            raise InvalidInput("There is no command to run.")
        if self.name is not None and not 0 < len(self.name) <= MAX_NAME_CHARS:
            raise InvalidInput(f"A job's name has 1 to {MAX_NAME_CHARS} characters.")
        if self.script is not None and len(self.script) > MAX_SCRIPT_BYTES:
            raise InvalidInput(f"A script has at most {MAX_SCRIPT_BYTES >> 20} MiB.")
        if self.cwd is not None and not text_bytes(self.cwd).startswith(b"/"):
            raise InvalidInput(f"The working folder {self.cwd!r} is not an absolute path.")
        names = "".join(self.env)
        if "" in self.env or "=" in names or "\0" in names:
            raise InvalidInput("An environment variable's name cannot be empty, or contain = or a NUL byte.")
        for text in (*self.command, *self.env.values(), self.cwd or ""):
            if "\0" in text if isinstance(text, str) else b"\0" in text.raw:
                raise InvalidInput("An argument, a variable or the working folder contains a NUL byte.")


class JobInfo(msgspec.Struct, kw_only=True):
    """A job as it stands. Money is in credits and rates are per hour; times are Unix seconds.

    `reason` is a stable code for why the job waits, is held back or ended; `detail` says it in words.
    `wanted_cores` is what the job is trying to use, `paid_cores` what its bid buys of that, and
    `measured_cores` what the kernel lately gave. Only the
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
    """Pass the last page's `offset`. With `wait_s`, reply as soon as there is more or the job ends."""

    offset: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] = 0
    wait_s: WaitSeconds = 0


class Output(msgspec.Struct):
    stream: Stream
    data: bytes


class OutputPage(msgspec.Struct):
    """Output in the order it was read. `more`: call again at once. `finished`: there will be no more."""

    pieces: list[Output]
    offset: int
    more: bool
    finished: bool

    def continues(self, follow: bool) -> bool:
        return self.more or (follow and not self.finished)


class LogsQuery(Request):
    """Both streams unless one is named. With `follow`, the reply lasts until the job ends."""

    stream: Stream | None = None
    follow: bool = False


class HostInfo(msgspec.Struct):
    """A host. `price` is in credits per core-hour."""

    name: str
    url: str
    state: Literal["up", "down"]
    driver: str
    cores: int
    mem_bytes: int
    labels: dict[str, str]
    price: float
    jobs: int
    paid_cores: float
    measured_cores: float


class QuoteLine(msgspec.Struct):
    """What a bid would buy now on its best host, if the job kept all its CPUs busy and nothing changed."""

    urgency: Urgency | None
    bid: float
    host: str
    cores: float
    starts_now: bool
    paying: float
    duration_s: float | None
    cost: float | None


class Health(msgspec.Struct):
    service: str
    cluster: str
    version: str
