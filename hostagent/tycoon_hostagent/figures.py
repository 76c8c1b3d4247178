"""A host's figures for Prometheus: what it sells, at what price, and how well the shares are kept."""

from collections.abc import Iterator

from tycoon_core.money import to_credits
from tycoon_core.service.metrics import Figure
from tycoon_hostagent.jobs import Jobs
from tycoon_hostagent.parts import Parts


def figures(parts: Parts, jobs: Jobs) -> Iterator[Figure]:
    statuses, offer = [job.state.status for job in jobs.roll.unfinished()], parts.offer
    tasks = {state: sum(each.state == state for each in statuses) for state in ("pending", "running")}
    shortfall = max((each.paid_cores - each.measured_cores for each in statuses), default=0)
    paying = to_credits(sum(each.paying_micros for each in statuses))
    yield Figure("host_tasks", "Tasks at this host", tasks, ("state",))
    yield Figure("host_cores", "Cores on sale", offer.cores)
    yield Figure(
        "host_wanted_cores", "Cores that jobs try to use", sum(each.wanted_cores for each in statuses)
    )
    yield Figure("host_paid_cores", "Cores that bids buy", sum(each.paid_cores for each in statuses))
    yield Figure("host_measured_cores", "Cores that jobs get", sum(each.measured_cores for each in statuses))
    yield Figure(
        "host_shortfall_cores", "The most that one task gets less than it pays for", max(0, shortfall)
    )
    yield Figure("host_price_credits_per_core_hour", "The price of CPU", to_credits(jobs.floor.price_micros))
    yield Figure("host_paying_credits_per_hour", "What its jobs pay", paying)
    yield Figure("host_memory_bytes", "Memory on sale", offer.mem_bytes)
    yield Figure(
        "host_memory_used_bytes", "Memory that jobs use", sum(each.mem_used_bytes for each in statuses)
    )
    indexes = {card.uuid: card.index for card in offer.cards}
    cards = {indexes[card.uuid]: card for card in parts.holdings.gpus.states() if card.uuid in indexes}
    for name, meaning, values in (
        ("busy_ratio", "The part of the time that it runs kernels", (each.busy for each in cards.values())),
        ("memory_used_bytes", "Its memory in use", (each.used_bytes for each in cards.values())),
        (
            "price_credits_per_hour",
            "The price of its shared time",
            (to_credits(each.price_micros) for each in cards.values()),
        ),
        (
            "off_sale",
            "Whether it has a fault or outside use",
            (bool(each.fault or each.strangers) for each in cards.values()),
        ),
    ):
        yield Figure(f"gpu_{name}", meaning, dict(zip(cards, values, strict=True)), ("gpu",))
