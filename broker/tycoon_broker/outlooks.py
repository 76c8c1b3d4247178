"""The market as one job faces it, and the strategy that its goal stands for."""

from collections.abc import Sequence
from typing import NamedTuple

from tycoon.bidding import HoldShare, MeetDeadline, Strategy
from tycoon_broker.books import HostBook
from tycoon_broker.jobs import LiveJob
from tycoon_core.messages.advice import Outlook
from tycoon_core.messages.jobs import Goal, JobInfo
from tycoon_core.money import MICROS

_SAMPLE = 64


class Pool(NamedTuple):
    """Hosts as one market, in micro-credits."""

    cores: float
    bids: list[float]
    caps: list[float]


def pool(books: Sequence[HostBook], job: int | None = None) -> Pool:
    """Of many hosts, an evenly spaced sample stands for all."""
    sample = books[:: -(-len(books) // _SAMPLE) or 1]
    cores = sum(book.offer.cores for book in books)
    scale = cores / (sum(book.offer.cores for book in sample) or 1)
    rivals = [pair for book in sample for pair in zip(*book.rivals(job), strict=True)]
    return Pool(cores, [bid * scale for bid, _ in rivals], [cap * scale for _, cap in rivals])


def strategy(goal: Goal) -> Strategy:
    if goal.deadline is not None:
        return MeetDeadline(goal.deadline)
    return HoldShare(goal.share or 0, goal.max_price)


def outlook(
    job: LiveJob, info: JobInfo, books: Sequence[HostBook], width: int, pace: int, now: float
) -> Outlook:
    """`books` are the hosts that the job is at or, for an array or a waiting job, could go to."""
    if not job.is_array and books:
        books = [min(books, key=lambda book: (book.entry_micros, book.price_micros, -book.offer.cores))]
    market = pool(books, job.id)
    usable, done_s, estimate_s = _array_work(job, width) if job.is_array else _work(job)
    return Outlook(
        now=now,
        job=info,
        cores=market.cores,
        rival_bids=[bid / MICROS for bid in market.bids],
        rival_cores=market.caps,
        usable_cores=usable,
        done_s=done_s,
        estimate_s=estimate_s,
        pace=pace / MICROS,
    )


def _work(job: LiveJob) -> tuple[float, float, float | None]:
    terms, attempt = job.record.terms, job.attempts.get(0)
    if attempt is None or attempt.status.state == "pending":
        return terms.cpus, 0.0, terms.time_s
    status = attempt.status
    return max(status.wanted_cores, min(terms.cpus, 1)), status.work_s, status.estimate_s or terms.time_s


def _array_work(job: LiveJob, width: int) -> tuple[float, float, float | None]:
    """Tasks that have succeeded tell how long the rest will take better than `time` does."""
    record, running = job.record, [attempt.status for attempt in job.attempts.values()]
    succeeded, pending = job.tasks.count("succeeded"), job.tasks.count("pending")
    each_s = record.succeeded_work_s / succeeded if succeeded else record.terms.time_s
    usable = record.terms.cpus * width
    done_s = (record.status.work_s + sum(status.work_s for status in running)) / width
    if not each_s:
        return usable, done_s, None
    # A task that has overrun is expected to go on for as long again as the overrun.
    lefts_s = [abs((status.estimate_s or each_s) - status.work_s) for status in running]
    left_s = max([(pending * each_s + sum(lefts_s)) / width, *lefts_s])
    # The last task to start runs on after the others, however many cores there are.
    return usable, done_s, done_s + left_s + (each_s if pending and width > 1 else 0)
