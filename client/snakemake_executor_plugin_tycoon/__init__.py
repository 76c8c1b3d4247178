"""`snakemake --executor tycoon`: each job of a workflow is a Tycoon job. Snakemake finds this by name."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import tycoon
from tycoon.submission import Options
from tycoon.workers import describe_end
from tycoon_core.messages.specs import check_urgency

_CHECK_S = 0.5
_MOST_LISTED = 10_000
_NAME_LENGTH = 200
_LOG_LINES = 40
"""Snakemake's own report of a failure takes about half of these."""
_PASSED_ON = {
    "gpu": "gpus",
    "gpus": "gpus",
    "gpu_mem": "gpu_mem",
    "require": "require",
    "prefer": "prefer",
    "tolerate": "tolerate",
    "team": "team",
}
"""From a rule's resource to the option of `submit` that takes it as it is."""


def _setting(text: str) -> Any:
    return field(default=None, metadata={"help": f"{text} A rule's resource of that name comes first."})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    # Snakemake makes its flags from these types, and does not understand `X | None`.
    urgency: Optional[str] = _setting("low, normal, high or critical.")  # noqa: UP045
    bid: Optional[float] = _setting("Credits per hour for each job, instead of an urgency.")  # noqa: UP045
    team: Optional[str] = _setting("The team to run jobs in.")  # noqa: UP045
    require: Optional[str] = _setting("A selector that hosts must match.")  # noqa: UP045


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # They may be secrets, and any user can read a command line.
    auto_deploy_default_storage_provider=False,
)


def job_options(job: JobExecutorInterface, settings: ExecutorSettings) -> Options:
    resources = {name: value for name, value in job.resources.items() if value is not None}
    options: Any = {"cpus": max(job.threads, 1), "team": settings.team, "require": settings.require}
    options |= {option: resources[name] for name, option in _PASSED_ON.items() if name in resources}
    if mem_mb := _number(resources, "mem_mb"):
        options["mem"] = round(mem_mb * 1e6)
    if minutes := _number(resources, "runtime"):
        options["time"] = minutes * 60
    if "urgency" in resources or "bid" in resources:
        options |= {"urgency": resources.get("urgency"), "bid": _number(resources, "bid")}
    else:
        options |= {"urgency": settings.urgency, "bid": settings.bid}
    wildcards = "" if job.is_group() else ",".join(map(str, job.wildcards))
    name = re.sub(r"\s+", " ", f"{job.name} {wildcards}").strip()[:_NAME_LENGTH]
    checked: Options = options | {"name": name}
    return checked


def _number(resources: dict[str, Any], name: str) -> float | None:
    try:
        return float(resources[name]) if name in resources else None
    except ValueError:
        raise tycoon.InvalidInput(f"The resource {name} must be a number, not {resources[name]!r}.") from None


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        """Checks come first, since the base class starts a thread."""
        settings = workflow.executor_settings
        try:
            if settings.urgency and settings.bid is not None:
                raise tycoon.InvalidInput("Give either --tycoon-urgency or --tycoon-bid, not both.")
            check_urgency(settings.urgency or "normal")
            self._market = tycoon.Client()
            self._market.jobs(limit=1, finished=0)
        except tycoon.TycoonError as error:
            raise WorkflowError(str(error)) from None
        self._unfinished: set[int] = set()
        super().__init__(workflow, logger)

    def run_job(self, job: JobExecutorInterface) -> None:
        try:
            options = job_options(job, self.executor_settings)
            options["env"], options["cwd"] = self.envvars(), self.workflow.workdir_init
            job_id = self._market.submit(["/bin/sh", "-c", self.format_job_exec(job)], **options).id
        except tycoon.TycoonError as error:
            self.report_job_error(SubmittedJobInfo(job), msg=f"Tycoon refused the job. {error}\n")
            return
        self._unfinished.add(job_id)
        self.logger.info(f"Job {job.jobid} is Tycoon's job {job_id}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=str(job_id)))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        # Jobs go on while the broker is away, so the workflow waits for it.
        with contextlib.suppress(tycoon.Unavailable, tycoon.TooMany):
            listed = self._market.jobs(limit=_MOST_LISTED, finished=0) if active_jobs else []
            going = {info.id for info in listed}
            for active in active_jobs:
                if self.wait and int(active.external_jobid) not in going:
                    self._check(active)
        for active in active_jobs:
            if int(active.external_jobid) in self._unfinished:
                yield active

    def _check(self, active: SubmittedJobInfo) -> None:
        if not (info := self._market.show(int(active.external_jobid))).finished:
            return
        self._unfinished.discard(info.id)
        if info.state == "succeeded":
            self.report_job_success(active)
        else:
            why = describe_end(self._market, info.id, info, _LOG_LINES)
            self.report_job_error(active, msg=f"{why}\n`tycoon logs {info.id}` shows all its output. ")

    async def sleep(self) -> None:
        """One call covers every job, so Snakemake's 10 s between checks would only slow a workflow down."""
        await asyncio.sleep(_CHECK_S)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """`active_jobs` lacks those that are being checked at this moment, so it is not used."""
        self.wait, job_ids = False, sorted(self._unfinished, reverse=True)
        try:
            for wait in (False, True):  # Snakemake goes on to remove their unfinished output.
                for job_id in job_ids:
                    self._market.cancel(job_id, wait=wait)
        except tycoon.TycoonError as error:
            self.logger.error(f"{error} Jobs may still run: tycoon cancel {' '.join(map(str, job_ids))}")
