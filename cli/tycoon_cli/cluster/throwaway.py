"""A cluster in a temporary home that lasts as long as its user.

A caretaker process in a session of its own starts it, and removes it once its standard input closes. So it
goes away however its user ends, even by SIGKILL, and no signal to the user can cut the removal short.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import msgspec

from tycoon.home import Home
from tycoon_cli.cluster import lifecycle, shutdown
from tycoon_cli.cluster.wishes import Wishes
from tycoon_core.errors import Problem, TycoonError, Unavailable, error_from

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def cluster(cpus: int) -> Iterator[Home]:
    """On leaving, its jobs, processes, cgroups and files are gone."""
    caretaker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(cpus)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert caretaker.stdin
    assert caretaker.stdout
    try:
        if not (line := caretaker.stdout.readline()):
            raise Unavailable("The throwaway cluster did not start.", "See `tycoon doctor`.")
        answer = msgspec.json.decode(line, type=str | Problem)
        if isinstance(answer, Problem):
            raise error_from(answer)
        yield Home(answer)
    finally:
        caretaker.stdin.close()
        while caretaker.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):
                caretaker.wait()
        caretaker.stdout.close()
    if caretaker.returncode:
        raise Unavailable("The throwaway cluster was not removed in good order.")


def _answer(answer: str | Problem) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, msgspec.json.encode(answer) + b"\n")


def _take_care(cpus: int) -> None:
    nothing = os.open(os.devnull, os.O_RDONLY)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os.dup2(nothing, 0))  # The read below then sees an end of file.
    with tempfile.TemporaryDirectory(prefix="tycoon-throwaway-") as folder:
        home = Home(folder)
        try:
            lifecycle.up(home, Wishes(port=0, cpus=cpus))
        except TycoonError as error:
            _answer(Unavailable(error.detail, "See `tycoon doctor`.", code=error.code).problem())
            return
        try:
            _answer(folder)
            os.read(0, 1)
            # If a service has died, it takes a whole cluster again to find and stop the jobs.
            shutdown.cancel_jobs(home, lifecycle.up(home, Wishes()))
        finally:
            lifecycle.down(home)


if __name__ == "__main__":
    _take_care(int(sys.argv[1]))
