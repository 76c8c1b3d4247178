"""Why a job waits or is slow, in plain words, and the bid that would change that."""

from tycoon_broker.explain import bidding, running, setbacks, waiting
from tycoon_broker.explain.answer import Answer
from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.roster import Roster
from tycoon_core.messages.advice import Explanation
from tycoon_core.messages.jobs import JobInfo


def explain(life: Lifecycle, roster: Roster, job: LiveJob, info: JobInfo) -> Explanation:
    answer = Answer(life, job, info)
    if job.finished:
        answer.say(f"It has ended: {info.state}. {info.detail or ''}".rstrip())
        return answer.reply
    setbacks.past_failures(answer)
    if job.record.after:
        waiting.dependencies(answer)
        return answer.reply
    outlook = life.bids.outlook(job, info, life.clock())
    setbacks.silent_hosts(answer, roster)
    if job.attempts:
        running.on_cores(answer, outlook)
        running.on_holds(answer, outlook)
    if job.id in life.requests:
        waiting.for_plan(answer)
    elif job.waits_for_host:
        waiting.for_host(answer)
    if info.goal and job.id not in life.requests:
        bidding.for_goal(answer, outlook)
    if job.record.terms.bid.urgency and answer.reply.bid:
        bidding.for_urgency(answer)
    if info.reason == "budget_spent":
        if job.shape.holds:
            answer.say("With no budget it is preemptible: any job that waits for what it holds restarts it.")
        answer.say(f"To raise its budget: tycoon bid {job.id} --budget CREDITS")
    return answer.reply
