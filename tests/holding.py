"""For tests of holds in a `Lab`."""

from tycoon_core.money import MICROS


def server(lab, name="a", cards=4):
    return lab.connect(name, cores=64, mem_gib=100, gpus=[80] * cards)


def cards_of(job):
    return [card for attempt in job.attempts.values() for card in attempt.hold.cards]


def rent_of(lab, job):
    lab.tick(0.5)
    return sum(attempt.rent_micros for attempt in job.attempts.values()) / MICROS


def settle(lab, seconds):
    """Let time pass, with hosts that report and obey."""
    for _ in range(round(seconds / 2)):
        lab.run()
        lab.tick(2)
        lab.broker.on_standings()
        lab.answer()
