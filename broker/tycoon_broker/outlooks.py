"""The market as one job faces it, and the strategy that its goal stands for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tycoon.bidding import HoldShare, MeetDeadline, Strategy
from tycoon_broker.books import Books, HostBook
from tycoon_broker.jobs import LiveJob
from tycoon_broker.rooms import Room
from tycoon_core.messages.advice import Outlook
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.messages.specs import Goal
from tycoon_core.money import MICROS

_SAMPLE = 64
_HURRY_SPEED = 0.5
"""A job that would need this speed stops waiting its turn for a hold, and bids its limit."""
_HOPE = 2
"""An estimate may be this many times too long."""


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


def card_outlook(job: LiveJob, books: Books, outlook: Outlook) -> Outlook | None:
    """The market for the time of the card that a plain job shares, as if that were one core."""
    attempt = job.attempts.get(0)
    if job.is_array or not (attempt and attempt.hold and attempt.hold.gpu_mem_bytes):
        return None
    room = Room(books.hosts[attempt.host], leaving={attempt.key})
    if not (card := next((card for card in room.cards if card.offer.uuid in attempt.hold.cards), None)):
        return None
    rivals = [bid / MICROS for bid in card.bids]
    return msgspec.structs.replace(outlook, cores=1, rival_bids=rivals, rival_cores=card.caps, usable_cores=1)


def bid_for_holds(job: LiveJob, books: Books, outlook: Outlook) -> float:
    """What a goal needs beyond cores: a place in the queue for memory and cards, or time on a shared card."""
    goal = job.record.terms.bid.goal
    assert goal
    if goal.deadline is None:
        return outlook.pace
    agent = MeetDeadline(goal.deadline)
    if on_card := card_outlook(job, books, outlook):
        return agent.bid(on_card)
    if job.waits_for_host or job.record.terms.gpu_mem_bytes:
        return (
            math.inf
            if _must_hurry(agent.speed_needed(outlook), agent.has_given_up(outlook))
            else outlook.pace
        )
    return outlook.pace * job.record.terms.preemptible


def bid_for_request(job: LiveJob, now: float) -> float:
    """The same for a waiting request, whose plan says what it needs. It does not relent once it hurries."""
    terms, plan = job.record.terms, job.record.plan
    if job.due_at and terms.bid.goal and terms.bid.goal.deadline:
        left_s, least_s = job.due_at - now, plan.shortest_s
        needs_s = job.course.finish_at - now if job.course else least_s
        speed = math.inf if job.hurries or left_s <= 0 else needs_s / left_s
        job.hurries = _must_hurry(speed, (left_s + (plan.fade_s or 0)) * _HOPE < least_s)
    return math.inf if job.hurries else terms.pace_micros / MICROS


def _must_hurry(speed_needed: float, is_hopeless: bool) -> bool:
    return speed_needed >= _HURRY_SPEED and not is_hopeless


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
