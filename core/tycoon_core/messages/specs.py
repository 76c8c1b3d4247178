"""What users say about jobs: needs, bids and programs. A request that exists has been checked."""

from typing import Annotated

import msgspec

from tycoon_core.dependencies import parse_dependencies
from tycoon_core.each_line import check_command
from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.file_patterns import check_pattern
from tycoon_core.market import URGENCIES, USEFUL_CORES, Urgency
from tycoon_core.messages.accounts import Request
from tycoon_core.messages.hosts import parse_tolerations
from tycoon_core.messages.inputs import MAX_ARCHIVE_BYTES, MAX_STDIN_BYTES, Feed, Window
from tycoon_core.money import to_micros
from tycoon_core.ranges import MAX_TASKS, parse_array
from tycoon_core.requests import MAX_NODES, RANGES, Alternative, Node, alternatives
from tycoon_core.selectors import parse_preferences, parse_selector, parse_spread
from tycoon_core.text import OsText, has_nul, text_bytes

MAX_NAME_CHARS = 200
MAX_SCRIPT_BYTES = 4 << 20
MAX_PROGRAM_BYTES = 8 << 20
MAX_RETRIES = 100


def check_urgency(level: str) -> Urgency:
    if level not in URGENCIES:
        raise InvalidInput(f"{level!r} is not an urgency.", f"Choose one of {', '.join(URGENCIES)}.")
    return level


def _check_range(value: float | None, low: float, high: float, what: str) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not low <= value <= high:
        raise InvalidInput(f"{what} must be from {low:,} to {high:,}, not {value!r}.")


def _array_with_request() -> InvalidInput:
    return InvalidInput("An array cannot have a request.", "To favour fast hosts, use --prefer.")


def _check_bid(bid: float | None, urgency: str | None) -> None:
    if bid is not None and urgency is not None:
        raise InvalidInput("Give either a bid or an urgency, not both.")
    if bid is not None:
        to_micros(bid, "bid")
    if urgency is not None:
        check_urgency(urgency)


class Goal(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the broker steers a bid towards: a deadline, or a share in cores up to a price per core-hour."""

    deadline: float | None = None
    share: float | None = None
    max_price: float | None = None


def _goal(deadline: float | None, share: float | None, max_price: float | None) -> Goal | None:
    _check_range(deadline, 0, 1 << 34, "The deadline in Unix seconds")
    _check_range(share, USEFUL_CORES, 1_000_000, "The share in cores")
    if deadline is not None and share is not None:
        raise InvalidInput("Give either a deadline or a share to hold, not both.")
    if max_price is not None:
        to_micros(max_price, "price limit")
        if share is None:
            raise InvalidInput("A price limit goes with a share to hold.", "To limit a bid, give a rate.")
    return None if deadline is None and share is None else Goal(deadline, share, max_price)


class BidRequest(Request):
    """One of `bid` (credits per hour) and `urgency`; or a goal, to which either is the upper limit.

    A goal is a `deadline` in Unix seconds, or a `share` in cores with an optional `max_price` per core-hour.
    A goal that replaces another keeps the limits that are not given anew. `budget` raises the job's budget.
    """

    bid: float | None = None
    urgency: Urgency | None = None
    deadline: float | None = None
    share: float | None = None
    max_price: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        if self.budget is None and not self.changes_bid:
            raise InvalidInput("Give a bid in credits per hour, an urgency, a deadline, a share or a budget.")
        _check_bid(self.bid, self.urgency)
        to_micros(self.budget or 0, "budget")

    @property
    def changes_bid(self) -> bool:
        return self.goal is not None or self.bid is not None or self.urgency is not None

    @property
    def is_plain(self) -> bool:
        """A host can take it without the broker."""
        return self.goal is None and self.budget is None

    @property
    def goal(self) -> Goal | None:
        return _goal(self.deadline, self.share, self.max_price)


class Needs(Request, kw_only=True):
    """A job's size, and the hosts that it can use. In an array, the size is that of each task.

    `time_s` counts time at full speed. `require` is a selector; `prefer` holds selectors, each with an
    optional `WEIGHT:`, between semicolons; `tolerate` names dedications, between commas. `array` is a range
    of task ids, and `throttle` the most tasks to run at once. `gpus` are whole cards, unless `gpu_mem_bytes`
    asks to share one. With `nodes`, the size is that of each rank. Without `team` the job goes to its owner's
    default team, if there is one.
    """

    cpus: float = 1
    mem_bytes: int | None = None
    time_s: float | None = None
    bid: float | None = None
    require: str = ""
    prefer: str = ""
    tolerate: str = ""
    array: str | None = None
    throttle: int | None = None
    gpus: int = 0
    gpu_mem_bytes: int | None = None
    nodes: int = 1
    preemptible: bool = False
    team: str | None = None

    def __post_init__(self) -> None:
        self._check_holds()
        if self.team is not None and not (isinstance(self.team, str) and 0 < len(self.team) <= 300):
            raise InvalidInput(f"{self.team!r:.80} is not a team's name.", "`tycoon team` lists them.")
        _check_range(self.cpus, *RANGES["cpus"], "The number of CPUs")
        _check_range(self.mem_bytes, *RANGES["mem_bytes"], "The memory in bytes")
        _check_range(self.time_s, *RANGES["time_s"], "The time limit in seconds")
        _check_range(self.throttle, 1, MAX_TASKS, "The throttle")
        _check_bid(self.bid, None)
        if self.require or self.prefer or self.tolerate:
            parse_selector(self.require)
            parse_preferences(self.prefer)
            parse_tolerations(self.tolerate)
        in_range = None if self.array is None else parse_array(self.array).throttle
        if in_range and self.throttle not in (None, in_range):
            raise InvalidInput(f"The range says {in_range} at a time, and the throttle {self.throttle}.")

    def _check_holds(self) -> None:
        if not isinstance(self.gpus, int):
            raise InvalidInput(
                f"The number of GPUs must be a whole number, not {self.gpus!r}.",
                "To share a card, state the memory that the job needs there, as in --gpu-mem 10G.",
            )
        _check_range(self.gpus, *RANGES["gpus"], "The number of GPUs")
        _check_range(self.gpu_mem_bytes, 1 << 20, 1 << 50, "The GPU memory in bytes")
        _check_range(self.nodes, 1, MAX_NODES, "The number of nodes")
        if self.gpu_mem_bytes and self.gpus > 1:
            raise InvalidInput(
                "A job that states its GPU memory shares one card, so it cannot have several.",
                "For several whole cards of some size, use --require 'gpu.mem>=40G'.",
            )
        if self.nodes > 1 and (self.array is not None or self.throttle):
            raise InvalidInput("A job is either an array or a gang of several nodes, not both.")

    @property
    def cards(self) -> int:
        return self.gpus or int(self.gpu_mem_bytes is not None)


class Wants(Needs, kw_only=True):
    """Needs, with a `request` that lists the ways in which they could be met, and a time to be done by.

    The job's size, `nodes`, `time_s` and `spread` hold where the request gives none. Its value for being on
    time ends at the `deadline`, or falls to nothing over `fade_s` from then, or else from now.
    """

    request: Node | None = None
    deadline: float | None = None
    fade_s: float | None = None
    spread: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        _goal(self.deadline, None, None)
        _check_range(self.fade_s, *RANGES["time_s"], "The fade in seconds")
        if self.spread:
            parse_spread(self.spread)
        if self.request is None:
            if self.fade_s:
                raise InvalidInput("Only a job with a request has a value that fades.", "See --on.")
            return
        if self.array is not None:
            raise _array_with_request()
        if self.gpu_mem_bytes:
            raise InvalidInput("A job that shares a GPU has no run time to plan with.", "Use --gpus.")
        self.alternatives()

    def alternatives(self) -> list[Alternative]:
        assert self.request
        shared = {
            key: getattr(self, key) for key in ("require", "time_s", "spread", "cpus", "mem_bytes", "gpus")
        }
        return alternatives(self.request, Node(hosts=self.nodes, **shared))


class JobSpec(Wants, kw_only=True):
    """A job to run. With `script`, `command` holds the script's name and then its arguments.

    Without `bid` or `urgency` the urgency is normal; `deadline`, `share` and `max_price` are as in a
    BidRequest. Without `cwd` the job starts in its user's home. `lines` makes a task of each line, numbered
    from 1, and `array` then picks among them. `after` holds job ids, each with an optional `any:` or
    `failed:` before it. `spread` is `LABEL` or `LABEL=N`. `output` and `error` name files on the host
    that get the job's output instead of its log, and with `append` are not emptied first. With `slurm` the
    host sets SLURM_JOB_ID and the like.

    Each attempt reads a copy of `stdin`. With `feed` the input is sent while the job runs, into a pipe or a
    terminal of the size `window`. `upload` is a gzipped tar file that becomes the working folder.
    """

    command: list[OsText]
    script: bytes | None = None
    name: str | None = None
    cwd: OsText | None = None
    env: dict[str, OsText] = msgspec.field(default_factory=dict)
    umask: Annotated[int, msgspec.Meta(ge=0, le=0o777)] = 0o077
    urgency: Urgency | None = None
    budget: float | None = None
    share: float | None = None
    max_price: float | None = None
    lines: OsText | None = None
    max_failures: int | None = None
    retries: int = 0
    after: list[int | str] = msgspec.field(default_factory=list)
    output: OsText | None = None
    error: OsText | None = None
    append: bool = False
    slurm: bool = False
    stdin: bytes | None = None
    feed: Feed | None = None
    window: Window | None = None
    upload: bytes | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_bid(self.bid, self.urgency)
        _goal(self.deadline, self.share, self.max_price)
        if self.budget is not None:
            to_micros(self.budget, "budget")
        if self.name is not None and not 0 < len(self.name) <= MAX_NAME_CHARS:
            raise InvalidInput(f"A job's name has 1 to {MAX_NAME_CHARS} characters.")
        self._check_program()
        self._check_tasks()
        self.check_inputs()

    @property
    def goal(self) -> Goal | None:
        return _goal(self.deadline, self.share, self.max_price)

    @property
    def runs_once(self) -> bool:
        """As one process, which can therefore read an input that is not kept."""
        is_gang = any(way.nodes > 1 for way in self.alternatives()) if self.request else self.nodes > 1
        is_array = self.array is not None or self.lines is not None
        return not (is_gang or is_array or self.retries or self.preemptible)

    def check_inputs(self) -> None:
        if self.feed and self.stdin is not None:
            raise InvalidInput("A job's input is sent either with it or while it runs, not both.")
        if self.feed in ("pipe", "pty") and not self.runs_once:
            raise InvalidInput(
                f"Only a job that runs once can have a {'terminal' if self.feed == 'pty' else 'pipe'}, "
                "not an array, a gang, or a job that is preemptible or has retries."
            )
        if self.feed == "pty" and (self.output or self.error):
            raise InvalidInput("A job with a terminal writes to that, so it cannot have output files.")
        if len(self.stdin or b"") > MAX_STDIN_BYTES:
            raise TooLarge(
                f"An input that is copied to each task or retry has at most {MAX_STDIN_BYTES >> 20} MiB.",
                "Have the job read it from a file, or leave it out with --no-stdin.",
            )
        if self.upload is not None and self.cwd is not None:
            raise InvalidInput("An uploaded folder is the working folder, so the job cannot name another.")
        if self.upload is not None and not self.upload.startswith(b"\x1f\x8b"):
            raise InvalidInput("An upload must be a gzipped tar file.")
        if len(self.upload or b"") > MAX_ARCHIVE_BYTES:
            raise TooLarge(f"An upload has at most {MAX_ARCHIVE_BYTES >> 20} MiB once it is compressed.")

    def _check_program(self) -> None:
        if not self.command or not self.command[0]:
            raise InvalidInput("There is no command to run.")
        if self.script is not None and len(self.script) > MAX_SCRIPT_BYTES:
            raise InvalidInput(f"A script has at most {MAX_SCRIPT_BYTES >> 20} MiB.")
        if self.cwd is not None and not text_bytes(self.cwd).startswith(b"/"):
            raise InvalidInput(f"The working folder {self.cwd!r} is not an absolute path.")
        for pattern in (self.output, self.error):
            if pattern is not None:
                check_pattern(text_bytes(pattern).decode(errors="replace"))
        names = "".join(self.env)
        if "" in self.env or "=" in names or "\0" in names:
            raise InvalidInput("An environment variable's name cannot be empty, or contain = or a NUL byte.")
        if has_nul([*self.command, *self.env.values(), self.cwd or ""]):
            raise InvalidInput("An argument, a variable or the working folder contains a NUL byte.")
        if len(msgspec.msgpack.encode((self.command, self.script, self.env, self.cwd))) > MAX_PROGRAM_BYTES:
            raise TooLarge(f"A command, script and environment have at most {MAX_PROGRAM_BYTES >> 20} MiB.")

    def _check_tasks(self) -> None:
        _check_range(self.retries, 0, MAX_RETRIES, "The number of retries")
        _check_range(self.max_failures, 1, MAX_TASKS, "The number of failures to stop at")
        if self.after:
            parse_dependencies(self.after)
        if self.request and self.lines is not None:
            raise _array_with_request()
        if self.request and self.share is not None:
            raise InvalidInput("A job that holds a share of cores has no run time to plan with.")
        if self.nodes > 1 and (self.lines is not None or self.max_failures):
            raise InvalidInput("A job is either an array or a gang of several nodes, not both.")
        if self.lines is not None:
            check_command(self.command)
        elif self.array is None and (self.throttle or self.max_failures):
            raise InvalidInput("Only an array has a throttle or a limit on failures.", "Give it a range.")
