"""An array's progress bar, on stderr: redrawn on a terminal, and a line for each tenth anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from tycoon import JobInfo
from tycoon_cli import outcomes
from tycoon_core.units import format_duration

_BAR_CHARS = 20


@contextlib.contextmanager
def bar(first: JobInfo) -> Iterator[Callable[[JobInfo], None] | None]:
    """What to call with each newer state of the job; None for a job that is not an array."""
    if first.array is None or first.tasks is None:
        yield None
        return
    live, began, ended_before, tenth = sys.stderr.isatty(), time.monotonic(), first.tasks.ended, -1

    def draw(job: JobInfo) -> None:
        nonlocal tenth
        assert job.tasks
        tasks = job.tasks
        filled = ("#" * (_BAR_CHARS * tasks.ended // tasks.total)).ljust(_BAR_CHARS, "-")
        line = f"Job {job.id} [{filled}] {outcomes.task_words(tasks)}"
        if job.reason and not job.finished:
            line += f" ({outcomes.reason_words(job)})"
        elif ended_before < tasks.ended < tasks.total:
            each_s = (time.monotonic() - began) / (tasks.ended - ended_before)
            line += f", about {format_duration(round((tasks.total - tasks.ended) * each_s))} left"
        if live:
            columns = os.get_terminal_size(2).columns or 80
            print(f"\r{line[: columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
        elif tenth != (tenth := tasks.ended * 10 // tasks.total):
            print(line, file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        if live:
            print(file=sys.stderr)
