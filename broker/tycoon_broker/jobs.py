"""A job as the broker holds it: one record, a table of tasks, and the attempts that are at hosts."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from tycoon_broker.books import Family, Hold
from tycoon_broker.each_line import Lines
from tycoon_broker.matching import Shape
from tycoon_broker.tasks import TaskTable
from tycoon_core.dependencies import Condition
from tycoon_core.messages.jobs import State, TaskCounts
from tycoon_core.messages.specs import Needs
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Rendezvous, Terms, attempt_key
from tycoon_core.ranges import parse_array
from tycoon_core.requests import Alternative, Part
from tycoon_core.selectors import parse_spread
from tycoon_core.service.tasks import Changes

StopCause = Literal["evicted", "preempted", "gang"]


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where and how often a job's tasks may run. `array` is None for a plain job."""

    require: str = ""
    prefer: str = ""
    tolerate: str = ""
    spread: str = ""
    array: str | None = None
    throttle: int | None = None
    max_failures: int | None = None
    retries: int = 0
    nodes: int = 1
    request: tuple[Alternative, ...] = ()
    """If there are any, `array`, `nodes` and the job's size and time are those of the one that is chosen."""
    fade_s: float | None = None

    def shape(self, owner: str, size: Needs | Terms, declined_by: frozenset[str] = frozenset()) -> Shape:
        label = parse_spread(self.spread).key if self.spread else ""
        owner = owner if self.tolerate else ""  # So that most shapes are shared between accounts.
        gpus = size.cards if isinstance(size, Needs) else size.gpus
        return Shape(
            size.cpus,
            size.mem_bytes,
            self.require,
            self.tolerate,
            owner,
            label,
            declined_by,
            gpus,
            size.gpu_mem_bytes,
        )

    @property
    def shortest_s(self) -> float:
        """The run time of its fastest alternative."""
        return min(way.time_s for way in self.request)

    def part_shape(self, owner: str, way: Alternative, part: Part) -> Shape:
        require = ",".join(filter(None, (part.require, way.same * part.is_bound)))
        label = parse_spread(part.spread).key if part.spread else ""
        return Shape(
            way.cpus, way.mem_bytes, require, self.tolerate, owner * bool(self.tolerate), label, gpus=way.gpus
        )

    def width(self, tasks: int, cpus: float, suited_cores: float) -> int:
        """How many tasks could run at full speed at once."""
        if self.nodes > 1:
            return self.nodes
        return max(1, min(tasks, self.throttle or tasks, math.ceil(suited_cores / cpus - 1e-6)))


class Attempt(msgspec.Struct, omit_defaults=True):
    """One try at the task in `position`. `epoch` is the host's when the attempt was sent there."""

    job: int
    serial: int
    position: int
    number: int
    host: str
    epoch: str
    status: Status
    allowance_micros: int | None = None
    stop_cause: StopCause | None = None
    line: bytes | None = None
    hold: Hold | None = None
    opening_micros: float = 0.0
    """What the whole job's bid counted for when this hold began."""
    opening_pace_micros: int = 0
    """Its pace then, unless its owner had named the rate."""
    rent_micros: int = 0
    port: int = 0
    """For a rank, once its host has answered."""
    floor_cores: float = 0.0
    counted: tuple[float, int, float] = (0.0, 0, 0.0)
    """How much CPU time and spending are in the usage reports, and up to when what it holds is."""
    followers: list[int] = []
    """The positions of the rest of its batch, until the host has said which of them ran."""
    earlier: tuple[float, int] = (0.0, 0)
    """The CPU time and spending in `status` that belong to the tasks before it in its batch."""

    @property
    def key(self) -> int:
        return attempt_key(self.job, self.serial)


class JobRecord(msgspec.Struct, omit_defaults=True):
    """`status` holds the totals of the attempts that have ended, and at last the job's outcome.

    `host` is that of a plain job's latest attempt. `declined` holds the hosts that refused, and why.
    """

    terms: Terms
    status: Status
    host: str | None = None
    declined: dict[str, str] = {}
    plan: Plan = Plan()
    after: dict[int, Condition] = {}
    """The jobs that it waits for and that have not yet ended as it needs."""
    launches: int = 0
    row: bytes = b""
    """A plain job's task table. An array's is stored apart."""
    counts: TaskCounts | None = None
    """Set when an array ends."""
    last_failure: tuple[int, Status] | None = None
    """The task and the status of the latest attempt that failed."""
    succeeded_work_s: float = 0.0
    written_off_micros: int = 0
    """Allowances of attempts that were lost, which their hosts may yet have spent."""
    rendezvous: Rendezvous | None = None
    """Set from when a gang's ranks may be sent until the last has ended."""
    rounds: int = 0
    """How often a gang has been started, and below, how often that has ended in failure."""
    gang_failures: int = 0
    alternative: int | None = None
    unusable: list[str] = []
    """Notes on the alternatives that could not be used when it was submitted."""


class Course(NamedTuple):
    """A waiting request's place in the plan. It is in the line only while there are hosts to be `among`."""

    alternative: int
    hosts: tuple[str, ...]
    start_at: float
    finish_at: float
    among: frozenset[str] | None = None


@dataclass(slots=True)
class Presence:
    """A job at one host: its attempts there, and the part of its bid that each one bids."""

    portion: float
    attempts: dict[int, Attempt] = field(default_factory=dict)
    revision: int = 0
    """The latest bid that the host has confirmed."""


@dataclass(eq=False, slots=True)
class LiveJob:
    record: JobRecord
    tasks: TaskTable
    payload: bytes | None = None
    """Encoded, which takes a fraction of the memory; None once no attempt can need it."""
    lines: Lines | None = None
    attempts: dict[int, Attempt] = field(default_factory=dict)
    """By position."""
    hosts: dict[str, Presence] = field(default_factory=dict)
    allowed_micros: int = 0
    placed_at: float = 0.0
    probed_s: float = 0.0
    """When a gang's hosts were asked, by the roster's timer."""
    changes: Changes = field(default_factory=Changes)
    course: Course | None = None
    hurries: bool = False
    """A waiting request that has once been short of time goes on bidding its limit."""
    batch_size: int = 0
    """How many followers the next attempt may have."""
    _shape: Shape | None = None

    @property
    def id(self) -> int:
        return self.record.terms.id

    @property
    def is_array(self) -> bool:
        """Also true of a gang, whose ranks are kept as tasks."""
        return self.record.plan.array is not None

    @property
    def is_gang(self) -> bool:
        return self.record.plan.nodes > 1

    @property
    def may_repeat(self) -> bool:
        """Whether it can have more than one attempt."""
        terms = self.record.terms
        may_lose_hold = self.shape.holds and (terms.preemptible or terms.budget_micros is not None)
        return self.is_array or self.record.plan.retries > 0 or may_lose_hold

    @property
    def finished(self) -> bool:
        return self.record.status.finished

    @property
    def state(self) -> State:
        if self.finished:
            return self.record.status.state
        if self.is_array:
            return "running" if self.attempts and self.record.status.started_at else "pending"
        return self.attempts[0].status.state if self.attempts else "pending"

    @property
    def halted(self) -> bool:
        """It starts no more tasks."""
        most = self.record.plan.max_failures
        return self.record.terms.cancel or (most is not None and self.tasks.count("failed") >= most)

    @property
    def waits_for_host(self) -> bool:
        if self.is_gang and self.attempts:
            return False
        return bool(self.tasks.startable) and not (self.finished or self.halted or self.record.after)

    @property
    def throttled(self) -> bool:
        return len(self.attempts) >= (self.record.plan.throttle or math.inf)

    @property
    def shape(self) -> Shape:
        record, shape = self.record, self._shape
        if shape is None or record.declined or shape.declined_by or shape.mem_bytes != record.terms.mem_bytes:
            shape = self._shape = record.plan.shape(
                record.terms.owner, record.terms, frozenset(record.declined)
            )
            if self.course:
                shape = self._shape = shape._replace(among=self.course.among)
        return shape

    def part_shapes(self, way: Alternative) -> list[Shape]:
        record, declined_by = self.record, frozenset(self.record.declined)
        shapes = (record.plan.part_shape(record.terms.owner, way, part) for part in way.parts)
        return [shape._replace(declined_by=declined_by) for shape in shapes]

    @property
    def due_at(self) -> float | None:
        """When a request's value begins to fall for being late."""
        terms, fades = self.record.terms, self.record.plan.fade_s
        return (terms.bid.goal and terms.bid.goal.deadline) or (terms.submitted_at if fades else None)

    def follow(self, course: Course | None) -> None:
        self.course, self._shape = course, None
        if course:
            self.take(course.alternative)

    def take(self, alternative: int) -> None:
        """Only while it has no attempt."""
        record, terms, way = self.record, self.record.terms, self.record.plan.request[alternative]
        terms.cpus, terms.mem_bytes, terms.gpus, terms.time_s = way.cpus, way.mem_bytes, way.gpus, way.time_s
        record.alternative, self._shape = alternative, None
        if way.nodes != record.plan.nodes:
            record.plan = msgspec.structs.replace(record.plan, nodes=way.nodes, array=ranks(way.nodes))
            self.tasks = TaskTable(way.nodes)

    @property
    def family(self) -> Family | None:
        """An array spreads its own tasks. Plain jobs spread among their owner's jobs of the same name."""
        terms, spread = self.record.terms, self.record.plan.spread
        members = terms.id if self.is_array else (terms.owner, terms.name)
        return Family(members, parse_spread(spread).key) if spread else None

    @property
    def unallowed_micros(self) -> float:
        """The part of the budget that no attempt has spent or may spend."""
        record = self.record
        if record.terms.budget_micros is None:
            return math.inf
        used = record.status.spent_micros + record.written_off_micros + self.allowed_micros
        return max(0, record.terms.budget_micros - used)

    def task_id(self, position: int) -> int | None:
        array = self.record.plan.array
        return None if array is None else parse_array(array)[position]

    def line(self, position: int) -> bytes | None:
        return self.lines[self.task_id(position) or 0] if self.lines else None

    def may_retry(self, attempt: Attempt) -> bool:
        failures = self.record.gang_failures if self.is_gang else self.tasks.failures(attempt.position)
        return not self.halted and failures < self.record.plan.retries

    @property
    def has_spent_budget(self) -> bool:
        attempts = self.attempts.values()
        return not self.unallowed_micros and all(
            a.status.spent_micros == a.allowance_micros for a in attempts
        )

    @property
    def is_preemptible(self) -> bool:
        return self.record.terms.preemptible or self.has_spent_budget

    def add(self, attempt: Attempt) -> None:
        self.attempts[attempt.position] = attempt
        presence = self.hosts.setdefault(attempt.host, Presence(portion=0.0 if self.is_array else 1.0))
        presence.attempts[attempt.key] = attempt
        self.allowed_micros += attempt.allowance_micros or 0
        self.tasks.reserve(attempt.followers)

    def exchange(self, attempt: Attempt, successor: Attempt) -> None:
        """Both have the same key."""
        del self.attempts[attempt.position]
        self.attempts[successor.position] = self.hosts[attempt.host].attempts[attempt.key] = successor

    def remove(self, attempt: Attempt) -> None:
        del self.attempts[attempt.position], self.hosts[attempt.host].attempts[attempt.key]
        if not self.hosts[attempt.host].attempts:
            del self.hosts[attempt.host]
        self.allowed_micros -= attempt.allowance_micros or 0


def rank_shape(way: Alternative) -> Shape:
    """The size of each rank, whatever its host."""
    return Shape(way.cpus, way.mem_bytes, gpus=way.gpus)


def ranks(nodes: int) -> str | None:
    return f"0-{nodes - 1}" if nodes > 1 else None


def task_table(record: JobRecord, rows: bytes | None = None) -> TaskTable:
    if record.plan.array is None:
        tasks = TaskTable(1, record.row)
        if record.host and not record.row:  # It ended before jobs had task tables.
            tasks.end(tasks.start(), record.status.state, retries=0)
        return tasks
    return TaskTable(len(parse_array(record.plan.array)), rows or b"")
