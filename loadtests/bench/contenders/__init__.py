"""The systems that are measured. Each is imported only in its own trial, by a Python that has it."""

import contextlib
import importlib
import os

CORES = len(os.sched_getaffinity(0))
TITLES = {"tycoon": "Tycoon", "slurm": "Slurm", "ray": "Ray", "dask": "Dask", "hyperqueue": "HyperQueue"}


class Missing(Exception):
    """Why a contender cannot be measured here."""


class Contender(contextlib.ExitStack):
    """A cluster of one host with all its cores.

    A *starter* takes a command, starts it on one core, and returns a function that waits for its end.
    """

    version = ""
    rounds, busy_rounds, command_rounds = 100, 30, 20
    gap_s = 0.05
    """Between starts. HyperQueue holds back a job that comes within 30 ms of the last."""
    array_tasks = 10_000
    idle_s = 5
    start_first = None
    """For a system whose urgent jobs wait for a free core: the starter with the highest priority."""

    def starters(self):
        return {"library": self.start}

    def start_hog(self, argv):
        return self.start(argv)

    def urgent_starters(self, hogs):
        """Those whose jobs start beside the hogs."""
        return {}

    def add_sleepers(self, count):
        """How many jobs now sleep on the host. Where each would hold a core, none."""
        return 0

    def processes(self):
        """Of the system itself: all in the namespace but its first and this one."""
        return {int(pid) for pid in os.listdir("/proc") if pid.isdigit()} - {1, os.getpid()}


def load(name):
    try:
        module = importlib.import_module(f".on_{name}", __name__)
    except ModuleNotFoundError as error:
        if error.name not in ("ray", "distributed", "hyperqueue"):
            raise
        raise Missing("it is not installed") from None
    return getattr(module, TITLES[name])()
