"""Hosts and their cards as users are shown them."""

from collections import defaultdict
from typing import Literal

from tycoon_broker.books import HostBook
from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.roster import Roster
from tycoon_core.messages.cards import CardHolder, CardInfo, CardOffer, CardState
from tycoon_core.messages.events import Holder
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.money import to_credits


def state_of(book: HostBook) -> Literal["up", "draining", "down"]:
    return "down" if not book.up else "draining" if book.rules.draining else "up"


def host_view(roster: Roster, book: HostBook, now: float) -> HostInfo:
    attempts = roster.attempts_at(book.name)
    statuses = [attempt.status for _, attempt in attempts]
    silent_s = roster.silent_for_s(book.name)
    return HostInfo(
        name=book.name,
        url=book.offer.url,
        state=state_of(book),
        driver=book.offer.driver,
        cores=book.offer.cores,
        mem_bytes=book.offer.mem_bytes,
        labels=book.shown_labels,
        price=to_credits(book.price_micros),
        jobs=len(statuses),
        paid_cores=round(sum(status.paid_cores for status in statuses), 4),
        measured_cores=round(sum(status.measured_cores for status in statuses), 4),
        bids=to_credits(sum(stake.bid_micros for stake in book.stakes.values() if stake.wanted_cores)),
        draining=book.rules.draining,
        given_labels=sorted(book.given),
        dedicated=book.dedicated or None,
        allowed=book.allowed,
        silent_since=None if silent_s is None else now - silent_s,
        mem_held_bytes=sum(stake.hold.mem_bytes for stake in book.stakes.values() if stake.hold),
        cards=[_card_view(card, book.card_states.get(card.uuid), attempts) for card in book.offer.cards],
        trouble=book.trouble if book.up else None,
    )


def holders(roster: Roster, host: str) -> list[Holder]:
    statuses = defaultdict(list)
    for job, attempt in roster.attempts_at(host):
        statuses[job].append(attempt.status)
    return [
        Holder(
            job=job.id,
            name=job.record.terms.name,
            owner=job.record.terms.owner,
            tasks=len(tasks),
            paid_cores=round(sum(task.paid_cores for task in tasks), 4),
            measured_cores=round(sum(task.measured_cores for task in tasks), 4),
            paying=to_credits(sum(task.paying_micros for task in tasks)),
        )
        for job, tasks in statuses.items()
    ]


def _card_view(card: CardOffer, seen: CardState | None, attempts: list[tuple[LiveJob, Attempt]]) -> CardInfo:
    seen = seen or CardState(card.uuid)
    holders = [
        CardHolder(
            job=job.id,
            task=job.task_id(attempt.position),
            name=job.record.terms.name,
            owner=job.record.terms.owner,
            gpu_mem_bytes=attempt.hold.gpu_mem_bytes,
            paid=round(attempt.status.paid_gpus / len(attempt.hold.cards), 4),
            measured=round(attempt.status.measured_gpus / len(attempt.hold.cards), 4),
            idle_s=round(attempt.status.gpu_idle_s, 1),
            paying=to_credits(attempt.status.paying_micros),
        )
        for job, attempt in attempts
        if attempt.hold and card.uuid in attempt.hold.cards
    ]
    info = CardInfo(
        uuid=card.uuid,
        index=card.index,
        name=card.name,
        mem_bytes=card.mem_bytes,
        state="free",
        busy=seen.busy,
        used_bytes=seen.used_bytes,
        price=to_credits(seen.price_micros),
        holders=holders,
        strangers=list(seen.strangers),
        fault=seen.fault,
    )
    if seen.fault or seen.strangers:
        info.state = "fault" if seen.fault else "outside_use"
    elif holders:
        info.state = "shared" if holders[0].gpu_mem_bytes else "held"
    return info
