"""An explanation as it is being written, and the advice of a bid."""

import math

from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.market import URGENCIES, urgency_rate
from tycoon_core.messages.advice import Explanation
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import MAX_CREDITS, MICROS, format_credits

EXAMPLES = 3
NOTICEABLE = 0.95
MARGIN = 1.02
"""Paces and demands drift, so the bid that is advised is a little above the least."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class Answer:
    def __init__(self, life: Lifecycle, job: LiveJob, info: JobInfo) -> None:
        self.life, self.job, self.info = life, job, info
        self.reply = Explanation(job=info, lines=[], hosts=len(life.books.hosts))
        self.say = self.reply.lines.append

    def advise(self, least_micros: float, effect: str) -> None:
        micros = max(least_micros * MARGIN, 1)
        if micros > MAX_CREDITS * MICROS:
            return
        step = 10 ** max(0, math.floor(math.log10(micros)) - 2)
        micros = math.ceil(micros / step) * step
        bids, reply = self.life.bids, self.reply
        wants = bids.appetite(self.job)
        paces = {level: bids.paces.of(wants._replace(urgency=level)) for level in URGENCIES}
        reply.bid = micros / MICROS
        reply.urgency = next(
            (level for level, pace in paces.items() if urgency_rate(pace, level) >= least_micros), None
        )
        level = f", as would the urgency {reply.urgency}" if reply.urgency else ""
        rate = f"{reply.bid:f}".rstrip("0").rstrip(".")
        command = "." if self.info.goal else f": tycoon bid {self.job.id} {rate}"
        self.say(f"A bid of {format_credits(reply.bid)} credits/h would {effect}{level}{command}")
        if self.life.bids.standing(self.info.owner).balance_micros < micros / 60:
            self.say("Its account could not pay that for a minute.")
