"""The scheduler runs in the caller's process, and each worker is a job of its own, so any can be retired.

A worker that is lost is replaced. If none is left and the last could not start or was cancelled, the cluster
closes, so that computations raise instead of waiting.
"""

import asyncio
import contextlib
import logging
import math
import os
import sys
from collections.abc import Mapping
from typing import Any, Unpack

import dask.config
from distributed import Scheduler, SchedulerPlugin, SpecCluster, Status
from distributed.deploy.spec import ProcessInterface

from tycoon.client import Client
from tycoon.dask.nodes import Briefing, PrivateScheduler, in_url, make_security
from tycoon.job import Job
from tycoon.submission import Asked, Options, Word, make_spec
from tycoon.workers import (
    MOST_BY_DEFAULT,
    check_count,
    describe_end,
    module_folders,
    new_credentials,
    own_address,
    with_briefing,
    worker_command,
)
from tycoon.workers import worker_options as checked_options
from tycoon_core.errors import Conflict, TooMany, TycoonError, Unavailable
from tycoon_core.messages.jobs import JobInfo

_WATCH_S = 0.5
_TRIES = 3
_log = logging.getLogger("tycoon")


class _WorkerJob(ProcessInterface):  # type: ignore[misc]
    """SpecCluster's handle on one worker."""

    status: Status

    def __init__(self, scheduler: str, name: int, cluster: "TycoonCluster", **_: object) -> None:
        super().__init__()
        self.scheduler, self.name, self.cluster = scheduler, name, cluster
        self.job: Job | None = None

    async def start(self) -> None:
        try:
            self.job = await asyncio.to_thread(self.cluster._submit, self.scheduler, self.name)
        except (Unavailable, TooMany) as error:
            _log.warning("A Dask worker could not be submitted, and will be again. %s", error)
        except TycoonError as error:
            self.cluster._give_up(self, f"A Dask worker was refused. {error}")
        await super().start()

    async def close(self) -> None:
        if self.job and self.status != Status.closed:
            self.status = Status.closing
            with contextlib.suppress(TycoonError):  # A worker also leaves when its scheduler does.
                await asyncio.to_thread(self.job.cancel)
        await super().close()


class _Arrivals(SchedulerPlugin):  # type: ignore[misc]
    def __init__(self) -> None:
        self.names: set[object] = set()
        self.failures_since = 0

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.names.add(scheduler.workers[worker].name)
        self.failures_since = 0


class TycoonCluster(SpecCluster):  # type: ignore[misc]
    """`options` are those of `Client.submit`, for each worker. `worker_options` go to `distributed.Worker`.

    `python` is the interpreter on the hosts, and `address` the one at which they reach this machine. Dask's
    dashboard asks for no password, so there is none unless `dashboard_address` is given.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        python: Word | None = None,
        address: str | None = None,
        client: Client | None = None,
        dashboard_address: str | None = None,
        worker_options: Mapping[str, Any] | None = None,
        asynchronous: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self.status = Status.closed  # Until the options have passed, there is nothing to warn of or close.
        check_count("n_workers", n_workers, 0)
        self._options = checked_options(options, "dask")
        self._command = worker_command(python, "tycoon.dask")
        spec = make_spec(self._command, self._options)
        self._market, self._owns_client = client or Client(), client is None
        asked: Any = {key: value for key, value in self._options.items() if key in Asked.__annotations__}
        self._market.quote(**asked)  # It refuses what no host could meet, where the caller sees it.
        self._dask_options = {
            "nthreads": math.ceil(spec.cpus),
            "memory_limit": spec.mem_bytes or "auto",
            **(worker_options or {}),
        }
        self._credentials, self._arrivals = new_credentials(), _Arrivals()
        self._watcher: asyncio.Task[None] | None = None
        self.failure: str | None = None
        """Why the latest worker that was given up could not run."""
        host, security = address or own_address(self._market), make_security(self._credentials)
        scheduler = {
            "protocol": "tls://",
            "host": in_url(host),
            "port": 0,
            "security": security,
            "dashboard_address": dashboard_address,
            "plugins": [self._arrivals],
        }
        # `scale` and `adapt` read a worker's size from its options.
        size = {"nthreads": self._dask_options["nthreads"]} | (
            {"memory": spec.mem_bytes} if spec.mem_bytes else {}
        )
        worker = {"cls": _WorkerJob, "options": {"cluster": self, **size}}
        super().__init__(
            scheduler={"cls": Scheduler if dashboard_address else PrivateScheduler, "options": scheduler},
            worker=worker,
            workers=dict.fromkeys(range(n_workers), worker),
            security=security,
            asynchronous=asynchronous,
            silence_logs=logging.WARNING,
        )

    @property
    def jobs(self) -> list[Job]:
        """The workers' jobs, whether they run or wait."""
        return [worker.job for worker in list(self.workers.values()) if worker.job]

    def set_bid(self, bid: float | str) -> None:
        """A rate in credits per hour or an urgency, for each worker that there is or will be."""
        for job in self.jobs:
            with contextlib.suppress(Conflict):  # It has just ended.
                job.set_bid(bid)
        self._options["urgency"], self._options["bid"] = (bid, None) if isinstance(bid, str) else (None, bid)

    def adapt(self, *args: Any, **limits: Any) -> Any:
        """Dask's own, but without a maximum it stops at 64 workers: each is a job that bids."""
        if len(args) < 3 and not limits.keys() & {"maximum", "maximum_cores", "maximum_memory"}:
            limits["maximum"] = max(MOST_BY_DEFAULT, limits.get("minimum", 0))
        return super().adapt(*args, **limits)

    def _new_worker_name(self, worker_number: int) -> int:
        """No name is used twice, so that a new worker is not taken for one that has gone."""
        self._i = worker_number + 1
        return worker_number

    def _submit(self, scheduler: str, name: int) -> Job:
        briefing = Briefing(scheduler, self._credentials, {**self._dask_options, "name": name})
        env = {
            "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "1"),  # A shuffle needs workers to hash alike.
            "PYTHONPATH": os.pathsep.join(_own_folders(self._options)),
        }
        return self._market.submit(self._command, **with_briefing(self._options, briefing, env))

    async def _start(self) -> None:
        await super()._start()
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        await super()._close()
        if self._owns_client:
            self._market.close()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            present = {worker.name for worker in self.scheduler.workers.values()}
            for name, worker in list(self.workers.items()):
                if name not in present:
                    with contextlib.suppress(Unavailable, TooMany):
                        await self._look_for(worker)

    async def _look_for(self, worker: _WorkerJob) -> None:
        info = await asyncio.to_thread(worker.job.show) if worker.job else None
        if worker.name not in self.worker_spec or (info and not _is_over(info)):
            return
        if info and (info.state == "cancelled" or worker.name not in self._arrivals.names):
            why = await asyncio.to_thread(describe_end, self._market, info.id, info)
            self._give_up(worker, f"The Dask worker in job {info.id} ended and is not replaced. {why}")
            return
        if info and info.state == "failed":
            _log.warning("The Dask worker in job %s was lost (%s), and is replaced.", info.id, info.reason)
        del self.worker_spec[worker.name]
        self.worker_spec.update(self.new_worker_spec())
        self.loop.add_callback(self._correct_state)

    def _give_up(self, worker: _WorkerJob, why: str) -> None:
        if not self.worker_spec.pop(worker.name, None):
            return
        self.failure = why
        self._arrivals.failures_since += 1
        # An adaptive cluster asks for new workers as fast as they fail, so it never runs out of them.
        is_futile = self._adaptive and self._arrivals.failures_since > _TRIES * len(self.worker_spec)
        is_over = not self.worker_spec or (is_futile and not self.scheduler.workers)
        _log.error("%s%s", why, "\nNo worker is left, so the cluster closes." if is_over else "")
        self.loop.add_callback(self._close if is_over else self._correct_state)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """SpecCluster would cancel a lost worker's job after a while, though a preempted one comes back."""
        super(SpecCluster, self)._update_worker_status(op, msg)


def _is_over(info: JobInfo) -> bool:
    return info.finished or (info.state == "running" and info.reason == "host_unreachable")


def _own_folders(options: Options) -> list[str]:
    """For modules that are not installed. The workers' Python may be another, with a library of its own."""
    libraries = tuple(f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix))
    return [folder for folder in module_folders(options) if not folder.startswith(libraries)]
