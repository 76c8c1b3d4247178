"""A job of several ranks, one on each host, that start together and end together.

All ranks are placed in one step, so a waiting gang holds nothing and two cannot deadlock. No rank is sent
until every host has answered that it can run one; until then the whole placement can be taken back.
"""

from collections.abc import Mapping
from urllib.parse import urlsplit

from tycoon_broker.books import Books
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Rendezvous

ANSWER_S = 60


def is_gathering(job: LiveJob) -> bool:
    return job.is_gang and bool(job.attempts) and job.record.rendezvous is None


def cannot_gather(job: LiveJob, links: Mapping[str, object]) -> bool:
    return is_gathering(job) and (
        job.record.terms.cancel
        or len(job.attempts) < job.tasks.total
        or any(attempt.stop_cause or attempt.host not in links for attempt in job.attempts.values())
    )


def unanswered(job: LiveJob, timer_s: float) -> Attempt | None:
    """A rank whose host has kept the others waiting for too long, by a timer that never jumps."""
    if is_gathering(job) and timer_s - job.probed_s > ANSWER_S:
        return next((attempt for attempt in job.attempts.values() if not attempt.port), None)
    return None


def rendezvous(job: LiveJob, books: Books) -> Rendezvous | None:
    """Where the ranks meet, once every host has answered."""
    ranks = [job.attempts[rank] for rank in range(job.tasks.total)]
    if not all(attempt.port for attempt in ranks):
        return None
    address = urlsplit(books.hosts[ranks[0].host].offer.url).hostname or ""
    return Rendezvous(address, ranks[0].port, [attempt.host for attempt in ranks])


def note_failure(job: LiveJob, attempt: Attempt) -> None:
    """Keep the earliest. The peers of a rank that dies often fail too, and may be heard of first."""
    earlier, status = job.record.last_failure, attempt.status
    if earlier is None or (status.ended_at or 0) < (earlier[1].ended_at or 0):
        job.record.last_failure = (attempt.position, status)


def outcome(job: LiveJob) -> Status:
    """For a gang whose ranks have all ended, one of them in failure."""
    assert job.record.last_failure
    rank, cause = job.record.last_failure
    detail = f"Rank {rank} failed first, and the rest were stopped. {cause.detail}"
    return Status(state="failed", reason=cause.reason, detail=detail, exit_code=cause.exit_code)
