"""Why a job waits or is slow, in plain words, and the bid that would change that."""

import math

from tycoon.bidding import MeetDeadline
from tycoon_broker import endings
from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.obstacles import Survey
from tycoon_broker.outlooks import card_outlook
from tycoon_broker.roster import Roster
from tycoon_broker.views import team_limit
from tycoon_core.market import URGENCIES, urgency_rate
from tycoon_core.messages.advice import Explanation, Outlook
from tycoon_core.messages.cards import IDLE_S
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import MAX_CREDITS, MICROS, format_credits
from tycoon_core.ranges import format_ids
from tycoon_core.units import format_cores, format_duration

_EXAMPLES = 3
_MOST_OF_MARKET = 0.9
_NOTICEABLE = 0.95
_MARGIN = 1.02
"""Paces and demands drift, so the bid that is advised is a little above the least."""


def explain(life: Lifecycle, roster: Roster, job: LiveJob, info: JobInfo) -> Explanation:
    return _Explainer(life, roster, job, info).explain()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _makes_way(holder: LiveJob, survey: Survey) -> bool:
    attempts = holder.attempts.values()
    return any(attempt.stop_cause == "preempted" and attempt.host in survey.suited for attempt in attempts)


class _Explainer:
    def __init__(self, life: Lifecycle, roster: Roster, job: LiveJob, info: JobInfo) -> None:
        self._life, self._roster, self._job, self._info = life, roster, job, info
        self._answer = Explanation(job=info, lines=[], hosts=len(life.books.hosts))
        self._say = self._answer.lines.append

    def explain(self) -> Explanation:
        job, info = self._job, self._info
        if job.finished:
            self._say(f"It has ended: {info.state}. {info.detail or ''}".rstrip())
            return self._answer
        self._past_failures()
        if job.record.after:
            self._dependencies()
            return self._answer
        outlook = self._life.bids.outlook(job, info, self._life.clock())
        self._silent_hosts()
        if job.attempts:
            self._running(outlook)
            self._holds(outlook)
        if job.id in self._life.requests:
            self._planned()
        elif job.waits_for_host:
            self._waiting()
        if info.goal and job.id not in self._life.requests:
            self._goal(outlook)
        if job.record.terms.bid.urgency and self._answer.bid:
            self._pace()
        if info.reason == "budget_spent":
            if job.shape.holds:
                self._say(
                    "With no budget it is preemptible: any job that waits for what it holds restarts it."
                )
            self._say(f"To raise its budget: tycoon bid {job.id} --budget CREDITS")
        return self._answer

    def _past_failures(self) -> None:
        job, failure = self._job, self._job.record.last_failure
        if failure and failure[1].reason == "preempted":
            self._say("It has had to make way for a higher bid, which uses up none of its retries.")
        elif failure and job.is_gang:
            self._say(f"Rank {failure[0]} failed, which stops them all. {failure[1].detail}")
        elif job.tasks.count("failed") and failure:
            self._say(endings.failures(job))
        elif failure and not job.is_array:
            tries = job.record.plan.retries + 1
            self._say(f"{job.tasks.failures(0)} of its {tries} attempts failed. {failure[1].detail}")
        elif failure:
            self._say(f"Task {failure[0]} failed and is tried again. {failure[1].detail}")
        if job.halted and not job.record.terms.cancel:
            self._say("It has reached its limit on failures, so it starts no more tasks.")

    def _dependencies(self) -> None:
        ends = {"ok": "succeed", "any": "end", "failed": "fail"}
        after = list(self._job.record.after.items())
        for job_id, condition in after[:_EXAMPLES]:
            self._say(
                f"It waits for job {job_id} to {ends[condition]}; "
                f"that is {self._life.records.live[job_id].state}."
            )
        if len(after) > _EXAMPLES:
            self._say(f"It waits for {_count(len(after) - _EXAMPLES, 'other job')} too.")
        self._say("No bid would start it sooner.")

    def _silent_hosts(self) -> None:
        for name, presence in self._job.hosts.items():
            if (silent_s := self._roster.silent_for_s(name)) is not None:
                attempt = next(iter(presence.attempts.values()))
                left = format_duration(max(0, self._roster.patience_s(self._job, attempt) - silent_s))
                then = "is tried again elsewhere" if self._job.may_retry(attempt) else "is given up"
                self._say(
                    f"{name} has been silent for {format_duration(silent_s)}. "
                    f"What runs there {then} in {left}, "
                    f"or when an administrator runs `tycoon drain {name} --force`."
                )

    def _running(self, outlook: Outlook) -> None:
        job, info = self._job, self._info
        where = ", ".join(info.hosts) if len(info.hosts) <= _EXAMPLES else _count(len(info.hosts), "host")
        subject = (
            f"It has {_count(len(job.attempts), 'rank' if job.is_gang else 'task')}"
            if job.is_array
            else "It runs"
        )
        if info.reason == "host_unreachable" and not job.hosts.keys() & self._life.links.keys():
            return
        if info.state == "pending":
            self._say(f"It is starting on {where}.")
        elif info.gpus and info.paid_cores >= info.wanted_cores * _NOTICEABLE:
            self._say(f"{subject} on {where}, with all the cores that it tries to use.")
        elif not info.wanted_cores:
            self._say(f"{subject} on {where}, asleep: it waits for input, a disk or a timer, not for a core.")
        elif info.reason in ("budget_spent", "out_of_credits", "bank_unreachable"):
            self._say(
                f"{subject} on {where}, with {info.paid_cores:.2f} of the "
                f"{info.wanted_cores:.2f} cores that it tries to use."
            )
        elif info.paid_cores >= info.wanted_cores * _NOTICEABLE:
            self._say(
                f"{subject} on {where} with all of the {info.wanted_cores:.2f} cores that it tries to use."
            )
        else:
            self._say(
                f"{subject} on {where}. Its bid of {format_credits(info.bid)} "
                f"credits/h buys {info.paid_cores:.2f} "
                f"of the {info.wanted_cores:.2f} cores that it tries to use; other jobs' bids buy the rest."
            )
            if info.reason is None and not (job.waits_for_host or info.goal):
                self._advise_speed(outlook, info.wanted_cores)
        if cores := sum(attempt.floor_cores for attempt in job.attempts.values()):
            self._say(f"Its team's guarantee gives it {format_cores(round(cores, 2))}, whatever others bid.")
        if info.reason not in (None, "host_unreachable") and info.detail:
            self._say(info.detail)
        young = not info.started_at or outlook.now - info.started_at < 3
        if not (young or job.is_array) and info.measured_cores < info.paid_cores * 0.75:
            self._say(
                f"The kernel gives it only {info.measured_cores:.2f}: "
                "programs outside Tycoon may be busy there."
            )

    def _advise_speed(self, outlook: Outlook, wanted: float) -> None:
        cores = wanted if wanted < outlook.cores * _NOTICEABLE else outlook.cores * _MOST_OF_MARKET
        if cores > self._info.paid_cores * _MARGIN:
            self._advise(outlook.bid_for(cores) * MICROS, f"buy {format_cores(round(cores, 2))}")
            self._answer.cores = cores

    def _planned(self) -> None:
        job, info, life = self._job, self._info, self._life
        self._say(info.detail or "")
        for at, words in enumerate(info.alternatives if len(info.alternatives) > 1 or info.plan else ()):
            self._say(f"  {'planned' if at == info.alternative else 'or':<7} {words}")
        self._answer.lines += (f"When it was submitted, it could not use {note}" for note in info.unusable)
        if not (info.plan and job.course and info.reason == "planned"):
            return
        hosts, start_at = set(info.plan.hosts), info.plan.start_at
        running = sorted(
            {
                s.job
                for name in hosts & life.books.hosts.keys()
                for s in life.books.hosts[name].stakes.values()
            }
        )
        ahead = [
            other.id
            for other in life.requests.values()
            if other.course and other.course.start_at < start_at and not hosts.isdisjoint(other.course.hosts)
        ]
        for ids, what in ((running, "Running there now"), (ahead, "Planned there before it")):
            if ids:
                self._say(f"{what}: job{'s' * (len(ids) > 1)} {format_ids(ids)}.")
        least_s = job.record.plan.shortest_s
        if info.plan.meets_deadline is False and (job.due_at or 0) < life.clock() + least_s:
            self._say("No bid would meet it, since even its fastest alternative is too slow. It still runs.")
        elif ahead:
            self._say(f"A higher bid can move it up the plan: tycoon bid {job.id} RATE|LEVEL")
        elif job.course.among and start_at <= life.clock():
            self._advise_start(Survey(life, job))

    def _waiting(self) -> None:
        job, info, books = self._job, self._info, self._life.books
        pending = job.tasks.count("pending")
        if job.throttled:
            self._say(f"{_count(pending, 'task')} to go; its throttle lets {info.throttle} run at once.")
            return
        if limit := team_limit(self._life, job):
            self._say(f"{_count(pending, 'task')} to go. {limit.detail}" if job.attempts else limit.detail)
            self._team_order(
                "Its bid decides only which of the team's waiting jobs goes first."
                * (limit.code == "team_limit")
            )
            return
        survey = Survey(self._life, job)
        self._answer.obstacles = survey.obstacles
        lead = f"{_count(pending, 'task')} to go, with no room now." if job.attempts else info.detail
        self._say(f"{lead} Of {_count(len(books.hosts), 'host')}:" if books.hosts else "No host has joined.")
        for each in survey.obstacles:
            more = ", ..." * (each.hosts > len(each.examples))
            self._say(f"  {each.hosts:,} {each.detail} ({', '.join(each.examples)}{more})")
        if not job.unallowed_micros:
            self._say("It has no budget left to bid with.")
        elif not self._life.bids.weigh(job)[1]:
            self._advise_start(survey)
        self._team_order()

    def _team_order(self, by_bid: str = "") -> None:
        if name := self._life.quotas.line_of(self._job.id):
            fair = self._life.quotas.teams.by_name[name].order == "fair"
            first = "the user who has least, then by " * fair
            self._say(
                f"In the team {name} jobs go by {first}urgency, then oldest first; no rate changes that."
            )
        elif by_bid:
            self._say(by_bid)

    def _advise_start(self, survey: Survey) -> None:
        job, portion = self._job, self._life.bids.next_portion(self._job)
        what, (host, least_micros) = "another task" if job.attempts else "it", survey.cheapest()
        if portion and least_micros < math.inf:
            self._advise(least_micros / portion, f"start {what}{'' if job.is_gang else f' on {host}'}")
        elif portion and survey.ahead:
            first = survey.ahead[0]
            self._say(
                f"Job{'s' * (len(survey.ahead) > 1)} "
                f"{format_ids(each.job for each in survey.ahead)} must start first."
            )
            self._advise((first.ask.unit_micros or 0) * job.shape.size / portion, "put it first in line")
        elif self._life.queue.waits_for_room(job.id):
            self._say(
                "It is first in line. Holders pay its bid as rent, "
                "and make way only if they are preemptible or have spent their budget."
            )
            if leaving := [each.id for each in self._life.watched.values() if _makes_way(each, survey)]:
                self._say(f"Making way now: job{'s' * (len(leaving) > 1)} {format_ids(leaving)}.")
        else:
            self._say(f"No bid would start {what} now.")
        counted = self._life.bids.weigh(job)[0]
        if job.shape.holds and counted < job.record.terms.rate_micros * _NOTICEABLE:
            self._say(
                f"Its bid counts as {format_credits(counted / MICROS)} credits/h, "
                "which is what its account could keep up. A shorter --time counts for more."
            )

    def _holds(self, outlook: Outlook) -> None:
        job, info = self._job, self._info
        if info.gpus and info.gpu_idle_s >= IDLE_S:
            self._say(
                f"It has run nothing on its GPU{'s' * (info.gpus > 1)} "
                f"for {format_duration(info.gpu_idle_s)}."
            )
        elif info.gpu_mem_bytes:
            self._say(
                f"It shares its GPU: its bid buys {info.paid_gpus:.2f} of the card's time, "
                f"and it gets {info.measured_gpus:.2f}."
            )
            card = card_outlook(job, self._life.books, outlook)
            if card and not info.goal and card.cores_for(info.bid) < _MOST_OF_MARKET:
                self._advise(card.bid_for(_MOST_OF_MARKET) * MICROS, f"buy {_MOST_OF_MARKET} of the card")
        if info.rent:
            self._say(
                f"It pays {format_credits(info.rent)} credits/h of rent, "
                "since another job waits for what it holds."
            )

    def _advise(self, least_micros: float, effect: str) -> None:
        micros = max(least_micros * _MARGIN, 1)
        if micros > MAX_CREDITS * MICROS:
            return
        step = 10 ** max(0, math.floor(math.log10(micros)) - 2)
        micros = math.ceil(micros / step) * step
        bids, answer = self._life.bids, self._answer
        wants = bids.appetite(self._job)
        paces = {level: bids.paces.of(wants._replace(urgency=level)) for level in URGENCIES}
        answer.bid = micros / MICROS
        answer.urgency = next(
            (level for level, pace in paces.items() if urgency_rate(pace, level) >= least_micros), None
        )
        level = f", as would the urgency {answer.urgency}" if answer.urgency else ""
        rate = f"{answer.bid:f}".rstrip("0").rstrip(".")
        command = "." if self._info.goal else f": tycoon bid {self._job.id} {rate}"
        self._say(f"A bid of {format_credits(answer.bid)} credits/h would {effect}{level}{command}")
        if self._life.bids.standing(self._info.owner).balance_micros < micros / 60:
            self._say("Its account could not pay that for a minute.")

    def _pace(self) -> None:
        paces, size = self._life.bids.paces, self._life.books.size
        wants = self._life.bids.appetite(self._job)
        if paces.units(wants) < paces.units(wants._replace(urgency=None)) * _NOTICEABLE:
            self._say(f"It shares one bid with its account's other {wants.urgency} jobs.")
        if (kept := paces.habits.for_urgency(wants.owner, size)) < _NOTICEABLE:
            self._say(
                f"Its account has lately claimed more than normal urgency, so it bids {kept:.0%} as much."
            )
        if (kept := paces.habits.for_work(wants.owner, wants.work, size)) < _NOTICEABLE:
            self._say(
                f"It is longer or larger than its account's usual job, or has no --time, "
                f"so it bids {kept:.0%} as much."
            )

    def _goal(self, outlook: Outlook) -> None:
        info, goal = self._info, self._info.goal
        assert goal
        at_limit = info.bid >= (info.max_bid or 0)
        limit = " The bid is at its limit." if at_limit else ""
        if goal.deadline is None:
            price = (
                "" if goal.max_price is None else f" at up to {format_credits(goal.max_price)} a core-hour"
            )
            if goal.max_price is not None and outlook.cores_at(goal.max_price) < (goal.share or 0):
                limit = (
                    f" At that price the others leave {outlook.cores_at(goal.max_price):.2f}; "
                    "raise --max-price."
                )
            self._say(f"The broker bids to hold {format_cores(goal.share or 0)}{price}.{limit}")
            return
        time_s = goal.deadline - outlook.now
        if time_s <= 0:
            effort = (
                "its normal pace" if MeetDeadline(goal.deadline).has_given_up(outlook) else "for full speed"
            )
            self._say(f"Its deadline passed {format_duration(-time_s)} ago, so the broker bids {effort}.")
            return
        due = f"Its deadline is in {format_duration(time_s)}"
        if outlook.estimate_s is None:
            self._say(
                f"{due}, but the broker can only guess its work: give --time, or report progress.{limit}"
            )
            return
        work_s = max(0, outlook.estimate_s - outlook.done_s)
        due += f", with about {format_duration(work_s)} of work left at full speed"
        speed = outlook.cores_for(info.max_bid or 0) / outlook.usable_cores
        if work_s > time_s:
            self._say(f"{due}, so it cannot be met.")
        elif work_s > time_s * speed:
            self._say(
                f"{due}. At its limit of {format_credits(info.max_bid or 0)} credits/h it would be late."
            )
        else:
            self._say(f"{due}. The broker buys just the speed that this needs, which costs least.")
