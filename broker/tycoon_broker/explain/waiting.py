"""What a job waits for, and the bid that would start it."""

import math

from tycoon_broker.explain.answer import EXAMPLES, NOTICEABLE, Answer, count
from tycoon_broker.jobs import LiveJob
from tycoon_broker.obstacles import Survey
from tycoon_broker.views import team_limit
from tycoon_core.money import MICROS, format_credits
from tycoon_core.ranges import format_ids


def dependencies(answer: Answer) -> None:
    ends = {"ok": "succeed", "any": "end", "failed": "fail"}
    after = list(answer.job.record.after.items())
    for job_id, condition in after[:EXAMPLES]:
        answer.say(
            f"It waits for job {job_id} to {ends[condition]}; "
            f"that is {answer.life.records.live[job_id].state}."
        )
    if len(after) > EXAMPLES:
        answer.say(f"It waits for {count(len(after) - EXAMPLES, 'other job')} too.")
    answer.say("No bid would start it sooner.")


def for_plan(answer: Answer) -> None:
    job, info, life = answer.job, answer.info, answer.life
    answer.say(info.detail or "")
    for at, words in enumerate(info.alternatives if len(info.alternatives) > 1 or info.plan else ()):
        answer.say(f"  {'planned' if at == info.alternative else 'or':<7} {words}")
    answer.reply.lines += (f"When it was submitted, it could not use {note}" for note in info.unusable)
    if not (info.plan and job.course and info.reason == "planned"):
        return
    hosts, start_at = set(info.plan.hosts), info.plan.start_at
    running = sorted(
        {s.job for name in hosts & life.books.hosts.keys() for s in life.books.hosts[name].stakes.values()}
    )
    ahead = [
        other.id
        for other in life.requests.values()
        if other.course and other.course.start_at < start_at and not hosts.isdisjoint(other.course.hosts)
    ]
    for ids, what in ((running, "Running there now"), (ahead, "Planned there before it")):
        if ids:
            answer.say(f"{what}: job{'s' * (len(ids) > 1)} {format_ids(ids)}.")
    least_s = job.record.plan.shortest_s
    if info.plan.meets_deadline is False and (job.due_at or 0) < life.clock() + least_s:
        answer.say("No bid would meet it, since even its fastest alternative is too slow. It still runs.")
    elif ahead:
        answer.say(f"A higher bid can move it up the plan: tycoon bid {job.id} RATE|LEVEL")
    elif job.course.among and start_at <= life.clock():
        _advise_start(answer, Survey(life, job))


def for_host(answer: Answer) -> None:
    job, info, books = answer.job, answer.info, answer.life.books
    pending = job.tasks.count("pending")
    if job.throttled:
        answer.say(f"{count(pending, 'task')} to go; its throttle lets {info.throttle} run at once.")
        return
    if limit := team_limit(answer.life, job):
        answer.say(f"{count(pending, 'task')} to go. {limit.detail}" if job.attempts else limit.detail)
        _team_order(
            answer,
            "Its bid decides only which of the team's waiting jobs goes first."
            * (limit.code == "team_limit"),
        )
        return
    survey = Survey(answer.life, job)
    answer.reply.obstacles = survey.obstacles
    lead = f"{count(pending, 'task')} to go, with no room now." if job.attempts else info.detail
    answer.say(f"{lead} Of {count(len(books.hosts), 'host')}:" if books.hosts else "No host has joined.")
    for each in survey.obstacles:
        more = ", ..." * (each.hosts > len(each.examples))
        answer.say(f"  {each.hosts:,} {each.detail} ({', '.join(each.examples)}{more})")
    if not job.unallowed_micros:
        answer.say("It has no budget left to bid with.")
    elif not answer.life.bids.weigh(job)[1]:
        _advise_start(answer, survey)
    _team_order(answer)


def _team_order(answer: Answer, by_bid: str = "") -> None:
    if name := answer.life.quotas.line_of(answer.job.id):
        fair = answer.life.quotas.teams.by_name[name].order == "fair"
        first = "the user who has least, then by " * fair
        answer.say(f"In the team {name} jobs go by {first}urgency, then oldest first; no rate changes that.")
    elif by_bid:
        answer.say(by_bid)


def _advise_start(answer: Answer, survey: Survey) -> None:
    job, portion = answer.job, answer.life.bids.next_portion(answer.job)
    what, (host, least_micros) = "another task" if job.attempts else "it", survey.cheapest()
    if portion and least_micros < math.inf:
        answer.advise(least_micros / portion, f"start {what}{'' if job.is_gang else f' on {host}'}")
    elif portion and survey.ahead:
        first = survey.ahead[0]
        answer.say(
            f"Job{'s' * (len(survey.ahead) > 1)} "
            f"{format_ids(each.job for each in survey.ahead)} must start first."
        )
        answer.advise((first.ask.unit_micros or 0) * job.shape.size / portion, "put it first in line")
    elif answer.life.queue.waits_for_room(job.id):
        answer.say(
            "It is first in line. Holders pay its bid as rent, "
            "and make way only if they are preemptible or have spent their budget."
        )
        if leaving := [each.id for each in answer.life.watched.values() if _makes_way(each, survey)]:
            answer.say(f"Making way now: job{'s' * (len(leaving) > 1)} {format_ids(leaving)}.")
    else:
        answer.say(f"No bid would start {what} now.")
    counted = answer.life.bids.weigh(job)[0]
    if job.shape.holds and counted < job.record.terms.rate_micros * NOTICEABLE:
        answer.say(
            f"Its bid counts as {format_credits(counted / MICROS)} credits/h, "
            "which is what its account could keep up. A shorter --time counts for more."
        )


def _makes_way(holder: LiveJob, survey: Survey) -> bool:
    attempts = holder.attempts.values()
    return any(attempt.stop_cause == "preempted" and attempt.host in survey.suited for attempt in attempts)
