"""What `down` does about jobs. It minds only this machine's: other hosts' jobs run on without their head."""

import contextlib
import time

from tycoon import Client
from tycoon.home import Home
from tycoon_cli.cluster import lifecycle, processes, readiness
from tycoon_cli.cluster.settings import Settings
from tycoon_cli.cluster.wishes import Wishes
from tycoon_core import routes
from tycoon_core.errors import Conflict, TycoonError, Unavailable
from tycoon_core.messages.accounts import MAX_PAGE
from tycoon_core.messages.hosts import HostChange, HostInfo
from tycoon_core.tokens import BROKER

_EVICTION_S = 60
_POLL_S = 0.05
_CHOICES = "Use --force to stop them, or --keep-jobs to leave them running."


def clear(home: Home, local: Settings, *, force: bool) -> int:
    """See that no job runs here, or refuse. Return how many were stopped for that."""
    if local.standby:
        return 0
    try:  # Only a whole cluster knows its jobs and can clear up after them.
        lifecycle.up(home, Wishes())
        with readiness.inquiry(home, local) as inquiry:
            hosts = inquiry.hosts()
    except TycoonError as error:
        if local.joined:
            _stop_if_idle(home, error)
            return 0
        hint = "`tycoon down --keep-jobs` stops the services regardless."
        raise Unavailable(f"Cannot tell whether jobs are running. {error.detail}", hint) from None
    if force and not (local.joined or local.listen) and len(hosts) == 1:
        return cancel_jobs(home, local)
    here = next((host for host in hosts if host.name == local.host), None)
    if here is None or not here.jobs:
        return 0
    if not force:
        ids = [] if local.joined else _running_here(home, local)
        raise Conflict(f"Jobs are still running: {_listed(ids) or f'{here.jobs} on {here.name}'}.", _CHOICES)
    _vacate(home, local, here)
    return here.jobs


def cancel_jobs(home: Home, local: Settings) -> int:
    """Cancel every unfinished job, the waiting ones first so that none starts in a freed place."""
    cancelled = 0
    with Client(home=home.path, account=local.admin) as client:
        while jobs := client.jobs(everyone=True, limit=MAX_PAGE, finished=0):
            for job in sorted(jobs, key=lambda job: bool(job.hosts)):
                client.cancel(job.id, wait=False)
            if stuck := [job.id for job in jobs if not client.cancel(job.id).finished]:
                raise Unavailable(f"Job {stuck[0]} has not stopped yet.", "Try again, or use --keep-jobs.")
            cancelled += len(jobs)
    return cancelled


def _running_here(home: Home, local: Settings) -> list[int]:
    with Client(home=home.path, account=local.admin) as client:
        jobs = client.jobs(everyone=True, limit=MAX_PAGE, finished=0)
    return [job.id for job in jobs if local.host in job.hosts]


def _listed(ids: list[int]) -> str:
    return ", ".join(map(str, ids[:10])) + " and more" * (len(ids) > 10)


def _vacate(home: Home, local: Settings, here: HostInfo) -> None:
    """The host drains until its agent has stopped, so that no waiting job starts in a freed place."""
    with readiness.inquiry(home, local) as inquiry:
        inquiry.call(BROKER, routes.CHANGE_HOST, HostChange(draining=True, evict=True), name=here.name)
        try:
            deadline = time.monotonic() + _EVICTION_S
            while any(host.jobs for host in inquiry.hosts() if host.name == here.name):
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"The jobs on {here.name} have not stopped yet.", "Try again, or use --keep-jobs."
                    )
                time.sleep(_POLL_S)
            with processes.exclusively(home):
                lifecycle.stop(home, ["agent"])
        finally:
            if not here.draining:
                inquiry.call(BROKER, routes.CHANGE_HOST, HostChange(draining=False), name=here.name)


def _stop_if_idle(home: Home, trouble: TycoonError) -> None:
    """Without its broker, a host has only its agent's state to go by, and that is locked while it runs."""
    from tycoon_hostagent.parts import jobs_left  # Slow to import, and seldom needed.

    lifecycle.down(home)
    if ids := jobs_left(home.path / "agent"):
        with contextlib.suppress(TycoonError):
            lifecycle.up(home, Wishes())
        raise Conflict(
            f"Jobs are still running: {_listed(ids)}. Only the broker can stop them. {trouble.detail}",
            "Use --keep-jobs to leave them running.",
        )
