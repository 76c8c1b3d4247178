"""What `tycoon top` knows of the market, and where its user is. Nothing here does I/O."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from tycoon_core.messages.events import Event, Holder, Overview, Preview
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.messages.jobs import NEAR_END, JobInfo

View = Literal["jobs", "hosts", "teams"]
VIEWS: tuple[View, ...] = get_args(View)
_ENDED_KEPT = 20


class Host(NamedTuple):
    info: HostInfo
    holders: list[Holder]


@dataclass
class Detail:
    """Of one job. `log` is the end of the output of the `task`'s `attempt`, as far as `offset`."""

    job: int
    why: list[str] = field(default_factory=list)
    previews: list[Preview] = field(default_factory=list)
    task: int | None = None
    attempt: int = 0
    offset: int = NEAR_END
    log: bytes = b""
    log_note: str = ""


class Board:
    def __init__(self, account: str, *, everyone: bool) -> None:
        self.account, self.everyone = account, everyone
        self.jobs: dict[int, JobInfo] = {}
        self.hosts: dict[str, Host] = {}
        self.overview: Overview | None = None
        self.detail = Detail(0)
        self.view: View = "jobs"
        self.scrolled = 0
        """Lines, in the views without a selection."""
        self.trouble = self.note = ""
        self._selected: int | None = None
        self._ended: deque[int] = deque()
        self._listed: list[JobInfo] | None = None

    def apply(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.kind == "reset":
                self.jobs, self.hosts, self._listed = {}, {}, None
            elif event.job:
                self.put(event.job)
            elif event.host:
                self.hosts[event.host.name] = Host(event.host, event.holders)
            elif event.name:
                self.hosts.pop(event.name, None)

    def put(self, job: JobInfo) -> None:
        self.jobs[job.id], self._listed = job, None
        if job.finished and job.id not in self._ended:
            self._ended.append(job.id)
        if len(self._ended) > _ENDED_KEPT:
            # The selected job stays, or the next key would act on another.
            oldest = next(each for each in self._ended if each != self._selected)
            self._ended.remove(oldest)
            if oldest in self.jobs and self.jobs[oldest].finished:
                del self.jobs[oldest]

    def listed(self) -> list[JobInfo]:
        """Running jobs, then waiting ones, then those that have ended."""
        if self._listed is None:
            self._listed = sorted(
                self.jobs.values(), key=lambda job: (job.finished, job.state == "pending", job.id)
            )
        return self._listed

    def selected(self) -> JobInfo | None:
        """It stays with its job as the list changes."""
        if self._selected not in self.jobs and self.jobs:
            self._selected = self.listed()[0].id
        return self.jobs.get(self._selected or 0)

    def place(self) -> int:
        """Of the selected job in the list."""
        selected = self.selected()
        return next((at for at, job in enumerate(self.listed()) if job is selected), 0)

    def move(self, lines: int) -> None:
        if self.view != "jobs":
            self.scrolled = max(0, self.scrolled + lines)
        elif listed := self.listed():
            self._selected = listed[max(0, min(self.place() + lines, len(listed) - 1))].id

    def turn(self, views: int) -> None:
        self.view, self.scrolled = VIEWS[(VIEWS.index(self.view) + views) % len(VIEWS)], 0
