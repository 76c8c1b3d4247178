"""What other bids would buy a job that has been submitted."""

from tycoon_broker import outlooks
from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core import market
from tycoon_core.messages.advice import Outlook
from tycoon_core.messages.events import Preview
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import MAX_CREDITS, MICROS, to_credits


def previews(life: Lifecycle, job: LiveJob, info: JobInfo, bid: float | None) -> list[Preview]:
    """For each urgency, and then for `bid`."""
    outlook = life.bids.outlook(job, info, life.clock())
    on_card = outlooks.card_outlook(job, life.books, outlook)

    def preview(urgency: market.Urgency | None, rate: float) -> Preview:
        cores, paying = _bought(outlook, rate)
        gpus, for_card = _bought(on_card, rate) if on_card else (None, 0)
        paying = max(info.rent, min(rate, paying + for_card + info.rent))
        return Preview(urgency, rate, cores, gpus, round(paying, 6))

    pace_micros = outlook.pace * MICROS
    lines = [
        preview(urgency, min(to_credits(market.urgency_rate(pace_micros, urgency)), MAX_CREDITS))
        for urgency in market.URGENCIES
    ]
    return lines if bid is None else [*lines, preview(None, bid)]


def _bought(outlook: Outlook, bid: float) -> tuple[float, float]:
    """The share, and its cost an hour."""
    if not outlook.cores:
        return 0, 0
    caps = [*outlook.rival_cores, min(outlook.usable_cores, outlook.cores)]
    price, shares = market.clear(outlook.cores, [*outlook.rival_bids, bid], caps)
    return round(shares[-1], 4), price * shares[-1]
