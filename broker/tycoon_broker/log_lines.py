"""The broker's lines in its log: two for a job however many tasks it has, and hosts' comings and goings."""

import logging

from tycoon_broker.jobs import JobRecord
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Terms
from tycoon_core.money import to_credits
from tycoon_core.service import logs


def job_submitted(record: JobRecord, tasks: int) -> None:
    terms = record.terms
    logs.event(
        "job_submitted",
        f"Job {terms.id} was submitted by {terms.owner}.",
        job=terms.id,
        name=terms.name,
        owner=terms.owner,
        team=terms.team or None,
        tasks=tasks,
        cpus=terms.cpus,
        gpus=terms.gpus,
    )


def job_ended(terms: Terms, host: str | None, status: Status) -> None:
    """Without the status's `detail`, which may quote the command."""
    logs.event(
        "job_ended",
        f"Job {terms.id} has ended: {status.state}.",
        job=terms.id,
        owner=terms.owner,
        state=status.state,
        reason=status.reason,
        exit_code=status.exit_code,
        host=host,
        spent=to_credits(status.spent_micros),
    )


def host_up(host: str) -> None:
    logs.event("host_up", f"{host} is up.", host=host)


def host_down(host: str) -> None:
    logs.event("host_down", f"The link to {host} is down.", logging.WARNING, host=host)


def host_forgotten(host: str) -> None:
    logs.event("host_forgotten", f"{host} is no longer listed.", logging.WARNING, host=host)
