"""Run jobs on a Tycoon cluster, and change what they bid while they run."""

from typing import TYPE_CHECKING

from tycoon.client import AsyncClient, Client
from tycoon.job import AsyncJob, Job
from tycoon.job_file import read_job
from tycoon.progress import report_progress
from tycoon.requests import AllOf, Hosts, OneOf
from tycoon_core import __version__
from tycoon_core.errors import (
    Conflict,
    Forbidden,
    InsufficientFunds,
    InvalidInput,
    NotFound,
    TooLarge,
    TooMany,
    TycoonError,
    Unauthenticated,
    Unavailable,
)
from tycoon_core.messages.jobs import JobInfo

if TYPE_CHECKING:
    from tycoon.futures.errors import NoWorkers, RemoteError, WorkerLost
    from tycoon.futures.executor import Executor
else:

    def __getattr__(name):
        """Most programs, and every command, do without the executor and the time that it takes to import."""
        if name not in __all__:
            raise AttributeError(f"module 'tycoon' has no attribute {name!r}")
        from tycoon.futures import errors, executor

        return getattr(executor if name == "Executor" else errors, name)


__all__ = [
    "AllOf",
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Conflict",
    "Executor",
    "Forbidden",
    "Hosts",
    "InsufficientFunds",
    "InvalidInput",
    "Job",
    "JobInfo",
    "NoWorkers",
    "NotFound",
    "OneOf",
    "RemoteError",
    "TooLarge",
    "TooMany",
    "TycoonError",
    "Unauthenticated",
    "Unavailable",
    "WorkerLost",
    "__version__",
    "read_job",
    "report_progress",
]
