"""Everything a client can do, written once as steps. See `tycoon.session`."""

import time
from collections.abc import Sequence
from typing import Literal, Unpack

from tycoon import submission
from tycoon.account_operations import AccountOperations, checked_key
from tycoon.session import Steps
from tycoon_core import routes
from tycoon_core.errors import InvalidInput, NotFound, Unavailable
from tycoon_core.messages.jobs import (
    HostInfo,
    JobInfo,
    JobQuery,
    JobsQuery,
    OutputPage,
    OutputQuery,
    QuoteLine,
    Stream,
)
from tycoon_core.tokens import BANK, BROKER

_LONG_POLL_S = 30
_OUTAGE_S = 600
"""How long a wait that is under way outlasts a broker that is down."""
_CANCEL_WAIT_S = 15
_BID_TIMEOUT_S = 4


class Operations(AccountOperations):
    def submit(
        self, command: Sequence[submission.Word] = (), **options: Unpack[submission.Options]
    ) -> Steps[JobInfo]:
        submission.check_options(options, submission.Options)
        spec = submission.make_spec(command, options)
        return self.session.call(BROKER, routes.SUBMIT, spec, key=checked_key(options.get("idempotency_key")))

    def show(self, job_id: int) -> Steps[JobInfo]:
        """A job as it stands now."""
        return self.session.call(BROKER, routes.JOB, id=job_id)

    def jobs(self, *, everyone: bool = False, limit: int = 1000, finished: int = 20) -> Steps[list[JobInfo]]:
        """Up to `limit` unfinished jobs and the last `finished` that ended, by id."""
        return self.session.call(BROKER, routes.JOBS, JobsQuery(everyone, limit, finished))

    def set_bid(self, job_id: int, bid: float | str) -> Steps[JobInfo]:
        """Bid a rate in credits per hour, or an urgency. It is in force when this returns.

        If the broker is down, the bid goes straight to the job's host.
        """
        request = submission.make_bid_request(bid)
        try:
            return (
                yield from self.session.call(BROKER, routes.BID, request, timeout_s=_BID_TIMEOUT_S, id=job_id)
            )
        except Unavailable:
            for host in self.session.urls.keys() - {BANK, BROKER}:
                try:
                    return (yield from self.session.call(host, routes.BID, request, id=job_id))
                except (NotFound, Unavailable):
                    continue
            raise

    def wait(
        self,
        job_id: int,
        timeout: submission.Duration | None = None,
        *,
        until: Literal["started", "finished"] = "finished",
    ) -> Steps[JobInfo]:
        """Wait for a job to end (or to start). After `timeout` seconds, raise TimeoutError."""
        timeout = None if timeout is None else submission.seconds(timeout)
        if timeout is not None and not timeout >= 0:
            raise InvalidInput(f"A timeout is 0 seconds or more, not {timeout!r}.")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # Asking without waiting first tells a cluster that is down from one that restarts during the wait.
        info = yield from self.show(job_id)
        while not JobQuery(until=until).reached(info.state):
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise TimeoutError(f"Job {job_id} is still {info.state}.")
            query = JobQuery(min(left_s, _LONG_POLL_S), until)
            info = yield from self.session.call(
                BROKER, routes.JOB, query, patience_s=min(left_s, _OUTAGE_S), id=job_id
            )
        return info

    def cancel(self, job_id: int, *, wait: bool = True) -> Steps[JobInfo]:
        """Stop a job and all its processes. If its host is unreachable, that happens on the host's return."""
        info = yield from self.session.call(BROKER, routes.CANCEL, id=job_id)
        if wait and not info.finished and info.reason != "host_unreachable":
            info = yield from self.session.call(BROKER, routes.JOB, JobQuery(_CANCEL_WAIT_S), id=job_id)
        return info

    def output_page(self, job_id: int, after: OutputPage | None, follow: bool) -> Steps[OutputPage | None]:
        """The page that follows `after`, or None at the end."""
        if after is None:
            query, patience_s = OutputQuery(), 0
        elif after.continues(follow):
            query, patience_s = OutputQuery(after.offset, _LONG_POLL_S * follow), _OUTAGE_S * follow
        else:
            return None
        return (yield from self.session.call(BROKER, routes.OUTPUT, query, patience_s=patience_s, id=job_id))

    def logs(self, job_id: int, stream: Stream | None = None) -> Steps[str]:
        """A job's output so far as text: both streams, unless one is named."""
        if stream not in (None, "stdout", "stderr"):
            raise InvalidInput(f"The stream is 'stdout' or 'stderr', not {stream!r}.")
        data, page = bytearray(), None
        while page := (yield from self.output_page(job_id, page, follow=False)):
            data += b"".join(piece.data for piece in page.pieces if stream in (None, piece.stream))
        return data.decode(errors="replace")

    def hosts(self) -> Steps[list[HostInfo]]:
        """Every host, with its price."""
        return self.session.call(BROKER, routes.HOSTS)

    def quote(self, **size: Unpack[submission.Size]) -> Steps[list[QuoteLine]]:
        """What each urgency, and `bid` if given, would buy a job of this size now."""
        submission.check_options(size, submission.Size)
        return self.session.call(BROKER, routes.QUOTE, submission.make_needs(size))
