"""Work whose size is known: a bar on the status line, and without one a note for each tenth."""

import contextlib
import time
from collections.abc import Callable, Iterator

from tycoon import JobInfo
from tycoon_cli import display, outcomes, status_line
from tycoon_core.text import printable
from tycoon_core.units import format_duration

_BAR_CHARS = 20


@contextlib.contextmanager
def reporting() -> Iterator[Callable[[float, str], None]]:
    """What to call with the part that is done, and a line that says so. The last line stays."""
    tenth, unnoted = -1, ""

    def report(part: float, line: str) -> None:
        nonlocal tenth, unnoted
        if status_line.say(printable(line)):
            unnoted = line
        elif tenth != (tenth := int(part * 10)):
            display.note(line)

    try:
        yield report
    finally:
        if unnoted:
            display.note(unnoted)


def bar(part: float) -> str:
    return f"[{'#' * int(_BAR_CHARS * part):-<{_BAR_CHARS}}]"


@contextlib.contextmanager
def of_job(first: JobInfo) -> Iterator[Callable[[JobInfo], None] | None]:
    """What to call with each newer state of an array; None for any other job."""
    if first.array is None or first.tasks is None:
        status_line.say(f"Waiting for job {first.id}")
        yield None
        return
    began, ended_before = time.monotonic(), first.tasks.ended

    def draw(job: JobInfo) -> None:
        assert job.tasks
        tasks, part = job.tasks, job.tasks.ended / job.tasks.total
        line = f"Job {job.id} {bar(part)} {outcomes.task_words(tasks)}"
        if job.reason and not job.finished:
            line += f" ({outcomes.reason_words(job)})"
        elif ended_before < tasks.ended < tasks.total:
            each_s = (time.monotonic() - began) / (tasks.ended - ended_before)
            line += f", about {format_duration(round((tasks.total - tasks.ended) * each_s))} left"
        report(part, line)

    with reporting() as report:
        yield draw
