"""What a job's attempts get for its bid, and what more would cost."""

from tycoon_broker.explain.answer import EXAMPLES, MARGIN, NOTICEABLE, Answer, count
from tycoon_broker.outlooks import card_outlook
from tycoon_core.messages.advice import Outlook
from tycoon_core.messages.cards import IDLE_S
from tycoon_core.money import MICROS, format_credits
from tycoon_core.units import format_cores, format_duration

_MOST_OF_MARKET = 0.9


def on_cores(answer: Answer, outlook: Outlook) -> None:
    job, info = answer.job, answer.info
    where = ", ".join(info.hosts) if len(info.hosts) <= EXAMPLES else count(len(info.hosts), "host")
    subject = (
        f"It has {count(len(job.attempts), 'rank' if job.is_gang else 'task')}" if job.is_array else "It runs"
    )
    if info.reason == "host_unreachable" and not job.hosts.keys() & answer.life.links.keys():
        return
    if info.state == "pending":
        answer.say(f"It is starting on {where}.")
    elif info.gpus and info.paid_cores >= info.wanted_cores * NOTICEABLE:
        answer.say(f"{subject} on {where}, with all the cores that it tries to use.")
    elif not info.wanted_cores:
        answer.say(f"{subject} on {where}, asleep: it waits for input, a disk or a timer, not for a core.")
    elif info.reason in ("budget_spent", "out_of_credits", "bank_unreachable"):
        answer.say(
            f"{subject} on {where}, with {info.paid_cores:.2f} of the "
            f"{info.wanted_cores:.2f} cores that it tries to use."
        )
    elif info.paid_cores >= info.wanted_cores * NOTICEABLE:
        answer.say(
            f"{subject} on {where} with all of the {info.wanted_cores:.2f} cores that it tries to use."
        )
    else:
        answer.say(
            f"{subject} on {where}. Its bid of {format_credits(info.bid)} "
            f"credits/h buys {info.paid_cores:.2f} "
            f"of the {info.wanted_cores:.2f} cores that it tries to use; other jobs' bids buy the rest."
        )
        if info.reason is None and not (job.waits_for_host or info.goal):
            _advise_speed(answer, outlook, info.wanted_cores)
    if cores := sum(attempt.floor_cores for attempt in job.attempts.values()):
        answer.say(f"Its team's guarantee gives it {format_cores(round(cores, 2))}, whatever others bid.")
    if info.reason not in (None, "host_unreachable") and info.detail:
        answer.say(info.detail)
    young = not info.started_at or outlook.now - info.started_at < 3
    if not (young or job.is_array) and info.measured_cores < info.paid_cores * 0.75:
        answer.say(
            f"The kernel gives it only {info.measured_cores:.2f}: programs outside Tycoon may be busy there."
        )


def _advise_speed(answer: Answer, outlook: Outlook, wanted: float) -> None:
    cores = wanted if wanted < outlook.cores * NOTICEABLE else outlook.cores * _MOST_OF_MARKET
    if cores > answer.info.paid_cores * MARGIN:
        answer.advise(outlook.bid_for(cores) * MICROS, f"buy {format_cores(round(cores, 2))}")
        answer.reply.cores = cores


def on_holds(answer: Answer, outlook: Outlook) -> None:
    job, info = answer.job, answer.info
    if info.gpus and info.gpu_idle_s >= IDLE_S:
        answer.say(
            f"It has run nothing on its GPU{'s' * (info.gpus > 1)} for {format_duration(info.gpu_idle_s)}."
        )
    elif info.gpu_mem_bytes:
        answer.say(
            f"It shares its GPU: its bid buys {info.paid_gpus:.2f} of the card's time, "
            f"and it gets {info.measured_gpus:.2f}."
        )
        card = card_outlook(job, answer.life.books, outlook)
        if card and not info.goal and card.cores_for(info.bid) < _MOST_OF_MARKET:
            answer.advise(card.bid_for(_MOST_OF_MARKET) * MICROS, f"buy {_MOST_OF_MARKET} of the card")
    if info.rent:
        answer.say(
            f"It pays {format_credits(info.rent)} credits/h of rent, "
            "since another job waits for what it holds."
        )
