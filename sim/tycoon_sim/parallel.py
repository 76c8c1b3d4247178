"""Runs replays in processes of their own. None outlives the call, however that ends."""

import contextlib
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

from tycoon_core.errors import Problem, TycoonError, error_from

Result = TypeVar("Result")
Progress = Callable[[int], None]
_REPORT_EVERY_S = 0.1


def run_all(
    tasks: Sequence[Callable[[Progress], Result]], processes: int, progress: Progress
) -> list[Result]:
    """Each task reports a count as it goes, and `progress` is told the sum."""
    context = multiprocessing.get_context("fork")
    waiting, counts = deque(enumerate(tasks)), [0] * len(tasks)
    results: dict[int, Result] = {}
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                at, task = waiting.popleft()
                reader, writer = context.Pipe(duplex=False)
                child = context.Process(target=_work, args=(task, writer, [reader, *running]), daemon=True)
                # The child keeps Ctrl-C blocked, so only this process hears it, and by then knows the child.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                try:
                    child.start()
                    running[reader] = at, child
                finally:
                    writer.close()
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for reader in cast(list[Connection], wait([*running])):
                at, process = running[reader]
                counts[at], done = _receive(reader, process)
                if done:
                    [results[at]] = done
                    process.join()
                    del running[reader]
                    reader.close()
            progress(sum(counts))
    finally:
        for reader, (_, process) in running.items():
            process.kill()
            process.join()
            reader.close()
    return [results[at] for at in range(len(tasks))]


def _receive(reader: Connection, process: BaseProcess) -> tuple[int, list[Any]]:
    """The count so far, and a list that holds the result once there is one."""
    try:
        message: Problem | tuple[int, list[Any]] = reader.recv()
    except EOFError:
        process.join()
        killed = process.exitcode == -signal.SIGKILL
        raise TycoonError(
            f"A replay {'was killed' if killed else 'failed'} before it ended.",
            "If memory ran out, use fewer --processes or --jobs." if killed else "",
        ) from None
    if isinstance(message, Problem):
        raise error_from(message)
    return message


def _work(task: Callable[[Progress], object], writer: Connection, readers: Sequence[Connection]) -> None:
    # With no reader left here, the next report fails once the parent is gone, and that ends the replay.
    for reader in readers:
        reader.close()
    latest, due = 0, 0.0

    def report(count: int) -> None:
        nonlocal latest, due
        latest = count
        if (now := time.monotonic()) >= due:
            due = now + _REPORT_EVERY_S
            writer.send((count, []))

    with contextlib.suppress(BrokenPipeError):
        try:
            result = task(report)
            writer.send((latest, [result]))
        except TycoonError as error:
            writer.send(error.problem())
