"""How much of the broker's memory each account's unfinished jobs take, so that no one account can fill it."""

from collections import Counter

import msgspec

from tycoon_broker.jobs import LiveJob
from tycoon_core.errors import Conflict
from tycoon_core.units import format_size

MAX_BYTES = 1 << 30
_RECORD_BYTES = 2048
_ITEM_BYTES = 64
"""For each word of a command and each job that is waited for, beside its text."""


class Burdens:
    def __init__(self) -> None:
        self._of_job: dict[int, int] = {}
        self._of_account: Counter[str] = Counter()

    def add(self, job: LiveJob) -> None:
        record = job.record
        self.remove(job)
        self._of_job[job.id] = size = (
            _RECORD_BYTES
            + _ITEM_BYTES * (len(record.terms.command) + len(record.after))
            + len(msgspec.msgpack.encode((record.terms.command, record.terms.cwd, record.plan)))
            + len(job.payload or b"")
            + record.terms.upload_bytes
            + (job.lines.size_bytes if job.lines else 0)
        )
        self._of_account[record.terms.owner] += size

    def remove(self, job: LiveJob) -> None:
        self._of_account[job.record.terms.owner] -= self._of_job.pop(job.id, 0)

    def check_room(self, account: str) -> None:
        if self._of_account[account] >= MAX_BYTES:
            raise Conflict(
                f"The unfinished jobs of {account} have {format_size(MAX_BYTES)} of commands, environments, "
                "scripts, lines and uploads, which is the most for one account.",
                "Wait for some to end, or submit many alike as one array.",
                code="too_many_jobs",
            )
