"""Everything a client can do with jobs, written once as steps. See `tycoon.session`."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Unpack

import msgspec

from tycoon import amounts, submission
from tycoon.account_operations import checked_key
from tycoon.retries import OUTAGE_S
from tycoon.session import Pause, Steps
from tycoon.team_operations import TeamOperations
from tycoon_core import routes
from tycoon_core.errors import Conflict, InvalidInput, Unavailable
from tycoon_core.market import urgency_rate
from tycoon_core.messages.accounts import MAX_PAGE
from tycoon_core.messages.advice import Explanation, Outlook
from tycoon_core.messages.events import ChangesQuery, EventPage
from tycoon_core.messages.inputs import Input, Intake
from tycoon_core.messages.jobs import (
    STATES,
    JobInfo,
    JobQuery,
    JobsQuery,
    OutputPage,
    OutputQuery,
    State,
    Stream,
    TaskInfo,
    TasksQuery,
)
from tycoon_core.messages.specs import BidRequest
from tycoon_core.money import MAX_CREDITS, MICROS
from tycoon_core.ranges import format_ids
from tycoon_core.tokens import BROKER

if TYPE_CHECKING:
    from tycoon.bidding import Strategy

_LONG_POLL_S = 30
_WATCH_S = 0.25
_GATHER_S = 0.1
_CANCEL_WAIT_S = 15
_BID_TIMEOUT_S = 4


class Operations(TeamOperations):
    def submit(
        self, command: Sequence[submission.Word] = (), **options: Unpack[submission.Options]
    ) -> Steps[JobInfo]:
        submission.check_options(options, submission.Options)
        spec, key = submission.make_spec(command, options), checked_key(options.get("idempotency_key"))
        return self._noting_hosts(self.session.call(BROKER, routes.SUBMIT, spec, key=key), is_new=True)

    def _noting_hosts(self, call: Steps[JobInfo], *, is_new: bool = False) -> Steps[JobInfo]:
        info = yield from call
        yield from self.direct.learn(info, is_new=is_new)
        return info

    def show(self, job_id: int) -> Steps[JobInfo]:
        """A job as it stands now."""
        return self._noting_hosts(self.session.call(BROKER, routes.JOB, id=job_id))

    def jobs(self, *, everyone: bool = False, limit: int = 1000, finished: int = 20) -> Steps[list[JobInfo]]:
        """Up to `limit` unfinished jobs and the last `finished` that ended, by id."""
        return self.session.call(BROKER, routes.JOBS, JobsQuery(everyone, limit, finished))

    def tasks(
        self, job_id: int, state: State | None = None, *, limit: int | None = None
    ) -> Steps[list[TaskInfo]]:
        """An array's tasks in order: all, unless a `state` or a `limit` is given."""
        if state not in (None, *STATES):
            raise InvalidInput(f"{state!r} is not a state.", f"Choose one of {', '.join(STATES)}.")
        found: list[TaskInfo] = []
        while True:
            wanted = MAX_PAGE if limit is None else min(MAX_PAGE, limit - len(found))
            query = TasksQuery(state, found[-1].task if found else None, wanted)
            found += (page := (yield from self.session.call(BROKER, routes.TASKS, query, id=job_id)))
            if len(page) < wanted or len(found) == limit:
                return found

    def why(self, job_id: int) -> Steps[Explanation]:
        """What holds a job back or slows it, and the bid that would change that."""
        return self.session.call(BROKER, routes.WHY, id=job_id)

    def set_bid(
        self,
        job_id: int,
        bid: float | str | None = None,
        *,
        budget: float | None = None,
        **aim: Unpack[submission.Aim],
    ) -> Steps[JobInfo]:
        """Bid a rate in credits per hour, or an urgency. It is in force when this returns.

        With a `deadline` or a `share` the broker steers the bid, and `bid` is its upper limit. `budget`
        raises the job's budget. If the broker is down, a plain bid goes straight to the job's hosts.
        """
        submission.check_options(aim, submission.Aim)
        request = submission.make_bid_request(bid, budget, aim)
        try:
            return (
                yield from self.session.call(BROKER, routes.BID, request, timeout_s=_BID_TIMEOUT_S, id=job_id)
            )
        except Unavailable:
            if request.is_plain and (info := (yield from self.direct.bid(job_id, request))):
                return info
            raise

    def outlook(self, job_id: int) -> Steps[Outlook]:
        """The market that a job faces, and how far it has got: what a strategy decides from."""
        return self.session.call(BROKER, routes.OUTLOOK, id=job_id)

    def steer(
        self,
        job_id: int,
        strategy: "Strategy",
        *,
        every: amounts.Duration = 1,
        max_bid: float | None = None,
    ) -> Steps[JobInfo]:
        """Bid by a strategy every so often, until the job ends. If this stops, the last bid stays.

        It bids at most `max_bid`, by default the rate of critical urgency, so a strategy may answer infinity.
        """
        if not 0 < (every_s := amounts.seconds(every)) <= 2 * _LONG_POLL_S:
            raise InvalidInput(f"A strategy runs every 60 seconds or more often, not every {every_s!r}.")
        outlook = yield from self.outlook(job_id)
        while not outlook.job.finished:
            wish = amounts.plain(strategy.bid(outlook))
            if not isinstance(wish, int | float):
                raise InvalidInput(f"A strategy must return credits per hour, not {wish!r}.")
            critical = min(urgency_rate(outlook.pace * MICROS, "critical") / MICROS, MAX_CREDITS)
            request = BidRequest(bid=round(min(wish, critical if max_bid is None else max_bid), 6))
            try:
                if request.bid != outlook.job.bid or outlook.job.urgency or outlook.job.goal:
                    yield from self.session.call(BROKER, routes.BID, request, patience_s=OUTAGE_S, id=job_id)
            except Conflict:  # It has just ended.
                pass
            yield from self.session.call(
                BROKER, routes.JOB, JobQuery(every_s), patience_s=OUTAGE_S, id=job_id
            )
            outlook = yield from self.session.call(BROKER, routes.OUTLOOK, patience_s=OUTAGE_S, id=job_id)
        return outlook.job

    def wait(
        self,
        job_id: int,
        timeout: amounts.Duration | None = None,
        *,
        until: Literal["started", "finished"] = "finished",
        watch: Callable[[JobInfo], object] | None = None,
    ) -> Steps[JobInfo]:
        """Wait for a job to end (or to start). After `timeout` seconds, raise TimeoutError.

        `watch` is called with the job's state a few times a second, and at the end.
        """
        timeout = None if timeout is None else amounts.seconds(timeout)
        if timeout is not None and not timeout >= 0:
            raise InvalidInput(f"A timeout is 0 seconds or more, not {timeout!r}.")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # Asking without waiting first tells a cluster that is down from one that restarts during the wait.
        info = yield from self.show(job_id)
        while True:
            if watch:
                watch(info)
            if JobQuery(until=until).reached(info.state):
                return info
            if (left_s := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Job {job_id} is still {info.state}.")
            query = JobQuery(min(left_s, _WATCH_S if watch else _LONG_POLL_S), until)
            info = yield from self._noting_hosts(
                self.session.call(BROKER, routes.JOB, query, patience_s=min(left_s, OUTAGE_S), id=job_id)
            )

    def cancel(self, job_id: int, *, wait: bool = True) -> Steps[JobInfo]:
        """Stop a job and all its processes. If its host is unreachable, that happens on the host's return."""
        info = yield from self.session.call(BROKER, routes.CANCEL, id=job_id)
        if wait and not info.finished and info.reason != "host_unreachable":
            info = yield from self.session.call(BROKER, routes.JOB, JobQuery(_CANCEL_WAIT_S), id=job_id)
        return info

    def rerun(self, job_id: int) -> Steps[JobInfo]:
        """Run again those of an array's tasks that failed, were cancelled or never ran. It keeps its id."""
        return self.session.call(BROKER, routes.RERUN, id=job_id)

    def send_input(self, job_id: int, piece: Input) -> Steps[Intake]:
        """One piece of a job's standard input. `Job.stdin` does the counting and the waiting."""
        patience_s = OUTAGE_S if piece.wait_s else 0
        return self.session.call(BROKER, routes.INPUT, piece, patience_s=patience_s, id=job_id)

    def output_page(
        self, job_id: int, first: OutputQuery, after: OutputPage | None
    ) -> Steps[OutputPage | None]:
        """The page that follows `after`, or None at the end."""
        if (query := after.next_query(first, _LONG_POLL_S) if after else first) is None:
            if after and after.missing:
                tasks = f"task{'s' * (len(after.missing) > 1)} {format_ids(after.missing)}"
                hint = f"`tycoon tasks {job_id}` shows where each ran."
                raise Unavailable(
                    f"The output of {tasks} is on a host that is away.", hint, code="output_missing"
                )
            return None
        patience_s = OUTAGE_S if after and first.follow else 0
        page = yield from self.session.call(BROKER, routes.OUTPUT, query, patience_s=patience_s, id=job_id)
        page.missing = (after.missing if after else []) + page.missing
        return page

    def event_page(
        self, first: ChangesQuery, after: EventPage | None, follow: bool
    ) -> Steps[EventPage | None]:
        """The page that follows `after`, or None at the end."""
        if after is None:
            return (yield from self.session.call(BROKER, routes.CHANGES, first))
        if not (after.more or follow):
            return None
        if not after.more:
            yield Pause(_GATHER_S)
        query = msgspec.structs.replace(first, cursor=after.cursor, wait_s=_LONG_POLL_S * follow)
        return (yield from self.session.call(BROKER, routes.CHANGES, query, patience_s=OUTAGE_S * follow))

    def logs(
        self,
        job_id: int,
        stream: Stream | None = None,
        *,
        task: int | None = None,
        attempt: int | None = None,
    ) -> Steps[str]:
        """A job's output so far as text: both streams, an array's tasks in order, and the latest attempt."""
        if stream not in (None, "stdout", "stderr"):
            raise InvalidInput(f"The stream is 'stdout' or 'stderr', not {stream!r}.")
        data, page, first = bytearray(), None, OutputQuery(task=task, attempt=attempt)
        while page := (yield from self.output_page(job_id, first, page)):
            data += b"".join(piece.data for piece in page.pieces if stream in (None, piece.stream))
        return data.decode(errors="replace")
