"""Run jobs on a Tycoon cluster, and change what they bid while they run."""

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

__all__ = [
    "AllOf",
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Conflict",
    "Forbidden",
    "Hosts",
    "InsufficientFunds",
    "InvalidInput",
    "Job",
    "JobInfo",
    "NotFound",
    "OneOf",
    "TooLarge",
    "TooMany",
    "TycoonError",
    "Unauthenticated",
    "Unavailable",
    "__version__",
    "read_job",
    "report_progress",
]
