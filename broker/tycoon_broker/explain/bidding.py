"""How the broker arrives at a bid that the job's owner did not name."""

from tycoon.bidding import MeetDeadline
from tycoon_broker.explain.answer import NOTICEABLE, Answer
from tycoon_core.messages.advice import Outlook
from tycoon_core.money import format_credits
from tycoon_core.units import format_cores, format_duration


def for_urgency(answer: Answer) -> None:
    paces, size = answer.life.bids.paces, answer.life.books.size
    wants = answer.life.bids.appetite(answer.job)
    if paces.units(wants) < paces.units(wants._replace(urgency=None)) * NOTICEABLE:
        answer.say(f"It shares one bid with its account's other {wants.urgency} jobs.")
    if (kept := paces.habits.for_urgency(wants.owner, size)) < NOTICEABLE:
        answer.say(f"Its account has lately claimed more than normal urgency, so it bids {kept:.0%} as much.")
    if (kept := paces.habits.for_work(wants.owner, wants.work, size)) < NOTICEABLE:
        answer.say(
            f"It is longer or larger than its account's usual job, or has no --time, "
            f"so it bids {kept:.0%} as much."
        )


def for_goal(answer: Answer, outlook: Outlook) -> None:
    info, goal = answer.info, answer.info.goal
    assert goal
    at_limit = info.bid >= (info.max_bid or 0)
    limit = " The bid is at its limit." if at_limit else ""
    if goal.deadline is None:
        price = "" if goal.max_price is None else f" at up to {format_credits(goal.max_price)} a core-hour"
        if goal.max_price is not None and outlook.cores_at(goal.max_price) < (goal.share or 0):
            limit = (
                f" At that price the others leave {outlook.cores_at(goal.max_price):.2f}; raise --max-price."
            )
        answer.say(f"The broker bids to hold {format_cores(goal.share or 0)}{price}.{limit}")
        return
    time_s = goal.deadline - outlook.now
    if time_s <= 0:
        effort = "its normal pace" if MeetDeadline(goal.deadline).has_given_up(outlook) else "for full speed"
        answer.say(f"Its deadline passed {format_duration(-time_s)} ago, so the broker bids {effort}.")
        return
    due = f"Its deadline is in {format_duration(time_s)}"
    if outlook.estimate_s is None:
        answer.say(f"{due}, but the broker can only guess its work: give --time, or report progress.{limit}")
        return
    work_s = max(0, outlook.estimate_s - outlook.done_s)
    due += f", with about {format_duration(work_s)} of work left at full speed"
    speed = outlook.cores_for(info.max_bid or 0) / outlook.usable_cores
    if work_s > time_s:
        answer.say(f"{due}, so it cannot be met.")
    elif work_s > time_s * speed:
        answer.say(f"{due}. At its limit of {format_credits(info.max_bid or 0)} credits/h it would be late.")
    else:
        answer.say(f"{due}. The broker buys just the speed that this needs, which costs least.")
