"""What has gone wrong for a job: attempts that failed, and hosts that have fallen silent."""

from tycoon_broker import endings
from tycoon_broker.explain.answer import Answer
from tycoon_broker.roster import Roster
from tycoon_core.units import format_duration


def past_failures(answer: Answer) -> None:
    job, failure = answer.job, answer.job.record.last_failure
    if failure and failure[1].reason == "preempted":
        answer.say("It has had to make way for a higher bid, which uses up none of its retries.")
    elif failure and job.is_gang:
        answer.say(f"Rank {failure[0]} failed, which stops them all. {failure[1].detail}")
    elif job.tasks.count("failed") and failure:
        answer.say(endings.failures(job))
    elif failure and not job.is_array:
        tries = job.record.plan.retries + 1
        answer.say(f"{job.tasks.failures(0)} of its {tries} attempts failed. {failure[1].detail}")
    elif failure:
        answer.say(f"Task {failure[0]} failed and is tried again. {failure[1].detail}")
    if job.halted and not job.record.terms.cancel:
        answer.say("It has reached its limit on failures, so it starts no more tasks.")


def silent_hosts(answer: Answer, roster: Roster) -> None:
    for name, presence in answer.job.hosts.items():
        if (silent_s := roster.silent_for_s(name)) is not None:
            attempt = next(iter(presence.attempts.values()))
            left = format_duration(max(0, roster.patience_s(answer.job, attempt) - silent_s))
            then = "is tried again elsewhere" if answer.job.may_retry(attempt) else "is given up"
            answer.say(
                f"{name} has been silent for {format_duration(silent_s)}. "
                f"What runs there {then} in {left}, "
                f"or when an administrator runs `tycoon drain {name} --force`."
            )
