"""What `tycoon demo` draws: a live board on a terminal, and one board for each scene anywhere else."""

import contextlib
import time
from collections.abc import Callable, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tycoon_core.messages.accounts import AuditReport, Statement
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import format_credits
from tycoon_core.units import format_cores

_FRAME_S = 0.1
_COLOURS = ("cyan", "magenta", "yellow")
_WIDEST_BAR = 30
_BESIDE_BARS = 42
"""The width of the board's other columns."""


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_interactive else None

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style)

    def introduce(self, host: HostInfo) -> None:
        self.say(f"The host sells {format_cores(host.cores)} ({host.driver}). Bids are in credits per hour.")
        self.say("PAID is the share that a bid buys; MEASURED is what the kernel gave.\n")

    def live(self) -> contextlib.AbstractContextManager[object]:
        return self._live or contextlib.nullcontext()

    def show(self, caption: str, seconds: float, look: Callable[[], tuple[HostInfo, list[JobInfo]]]) -> None:
        """Announce a scene, and follow the market for as long as it lasts."""
        self.say(caption, "bold")
        if self._live is None:
            time.sleep(seconds)
            self._console.print(self._board(*look()))
            return
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._live.update(self._board(*look()), refresh=True)
            time.sleep(_FRAME_S)

    def _board(self, host: HostInfo, jobs: Sequence[JobInfo]) -> RenderableType:
        width = max(1, min(_WIDEST_BAR, (self._console.width - _BESIDE_BARS) // 2))
        table = _table(
            *(Column("ACCOUNT"), _number("BID", 5)),
            *(_number("PAID"), Column(width=width), _number("MEASURED"), Column(width=width)),
            _number("SPENT", 6),
        )
        for job, colour in zip(jobs, _COLOURS, strict=False):
            cells: list[RenderableType] = [Text(job.owner, colour), f"{job.bid:,.0f}"]
            for cores in (job.paid_cores, job.measured_cores):
                bar = ProgressBar(host.cores, cores, width, complete_style=colour, finished_style=colour)
                cells += [f"{min(1, cores / host.cores):.0%}", bar]
            table.add_row(*cells, f"{job.spent:.3f}")
        price = f"{host.price:,.0f} credits per core-hour" if host.price else "free"
        return Group("", table, f"Price: {price}", "")

    def bill(self, ends: Sequence[tuple[JobInfo, Statement]]) -> None:
        self.say("The jobs are cancelled. The bill, from the bank's statements:\n", "bold")
        table = _table(
            Column("ACCOUNT"), *map(_number, ("CPU SECONDS", "OPENING", "INCOME", "JOB", "BALANCE"))
        )
        for (job, statement), colour in zip(ends, _COLOURS, strict=True):
            sums = [
                sum(line.credits for line in statement.lines if line.kind == kind)
                for kind in ("opening", "income", "job")
            ]
            amounts = (f"{credits:,.3f}" for credits in (*sums, statement.account.balance))
            table.add_row(Text(job.owner, colour), f"{job.cpu_s:.1f}", *amounts)
        self._console.print(table, "")

    def audit(self, report: AuditReport) -> None:
        treasury = format_credits(report.treasury)
        self.say(f"The audit replayed {report.entries} journal entries. The treasury has {treasury} credits.")
        for problem in report.problems:
            self.say(problem, "red")
        self.say("The books balance." if report.ok else "The audit failed.", "green" if report.ok else "red")


def _table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _number(header: str, width: int | None = None) -> Column:
    return Column(header, justify="right", min_width=width, no_wrap=True)
