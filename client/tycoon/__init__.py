"""Run jobs on a Tycoon cluster, and change what they bid while they run."""

from tycoon.client import AsyncClient, Client
from tycoon.job import AsyncJob, Job
from tycoon.progress import report_progress
from tycoon_core import __version__
from tycoon_core.errors import (
    Conflict,
    Forbidden,
    InsufficientFunds,
    InvalidInput,
    NotFound,
    TooLarge,
    TycoonError,
    Unauthenticated,
    Unavailable,
)
from tycoon_core.messages.jobs import JobInfo

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Conflict",
    "Forbidden",
    "InsufficientFunds",
    "InvalidInput",
    "Job",
    "JobInfo",
    "NotFound",
    "TooLarge",
    "TycoonError",
    "Unauthenticated",
    "Unavailable",
    "__version__",
    "report_progress",
]
