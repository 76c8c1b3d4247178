"""What a future raises when its function gave no outcome that could be passed on."""

from concurrent.futures import BrokenExecutor

from tycoon_core.errors import TycoonError


class WorkerLost(TycoonError):
    """The call's worker ended, for the reason in `code`. The executor goes on with other workers."""

    code = "worker_lost"


class NoWorkers(TycoonError, BrokenExecutor):
    """The workers were cancelled or cannot start, so the executor takes no more calls."""

    code = "no_workers"


class RemoteError(TycoonError):
    """Stands in for an exception that could not be brought back from the worker."""

    code = "remote_error"


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""
