"""What the broker does about each request for a job. No handler awaits, so none sees another half done."""

import os
from collections.abc import Collection, Sequence

import msgspec

from tycoon_broker import matching, requests
from tycoon_broker.each_line import Lines
from tycoon_broker.jobs import JobRecord, LiveJob, Plan, ranks, task_table
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.records import RERUN_DAYS
from tycoon_broker.roster import Roster
from tycoon_broker.tasks import MAX_ATTEMPTS
from tycoon_broker.teams import NOTHING
from tycoon_broker.upkeep import Upkeep, at_once
from tycoon_core.dependencies import is_met, parse_dependencies
from tycoon_core.each_line import growth_bytes
from tycoon_core.errors import Conflict, InvalidInput, TooLarge
from tycoon_core.messages import link
from tycoon_core.messages.inputs import UPLOAD_FOLDER
from tycoon_core.messages.specs import MAX_NAME_CHARS, MAX_PROGRAM_BYTES, BidRequest, JobSpec, Needs
from tycoon_core.messages.status import Status, absorb
from tycoon_core.messages.terms import Terms, make_bid
from tycoon_core.money import format_credits, to_credits, to_micros
from tycoon_core.ranges import parse_array
from tycoon_core.selectors import parse_spread
from tycoon_core.text import text_bytes
from tycoon_core.units import format_cores, format_duration


def make_plan(needs: Needs, lines: Lines | None = None) -> Plan:
    array = needs.array
    if lines and array is None:
        array = f"1-{len(lines)}"
    array = ranks(needs.nodes) or array
    tasks = None if array is None else parse_array(array)
    if lines and tasks and not 1 <= tasks.lowest <= tasks.highest <= len(lines):
        stray = tasks.highest if tasks.highest > len(lines) else tasks.lowest
        raise InvalidInput(
            f"There is no line {stray}: they count from 1 to {len(lines):,}.", code="bad_array"
        )
    throttle = needs.throttle or (tasks.throttle if tasks else None)
    plan = Plan(
        needs.require, needs.prefer, needs.tolerate, array=array, throttle=throttle, nodes=needs.nodes
    )
    if not isinstance(needs, JobSpec):
        return plan
    return msgspec.structs.replace(
        plan, spread=needs.spread, max_failures=needs.max_failures, retries=needs.retries
    )


class Dispatcher:
    def __init__(self, life: Lifecycle, roster: Roster) -> None:
        self._life, self._records, self._bids = life, life.records, life.bids
        self._roster = roster
        self.upkeep = Upkeep(life, roster)
        for job in self._records.live.values():
            life.resume(job)

    def check(
        self, owner: str, needs: Needs | Terms, plan: Plan
    ) -> tuple[str | None, matching.Shape, float | None]:
        """Refuse a job that cannot be taken. Returns its team, its shape there, and its limit on time."""
        quotas, teams = self._life.quotas, self._life.quotas.teams
        team, shape = teams.choose(owner, needs.team), plan.shape(owner, needs)
        if team is None:
            self._check_feasible(shape, plan)
            return None, shape, None
        shape = shape._replace(mem_bytes=teams.memory_for(team, needs.mem_bytes))
        self._check_feasible(shape, plan)
        quotas.check_size(owner, team, NOTHING.plus(quotas.tallies.task(shape), plan.nodes))
        return team, shape, teams.longest_s(team, needs.time_s)

    def _check_feasible(self, shape: matching.Shape, plan: Plan) -> None:
        books = self._life.books.hosts.values()
        if shape.tolerate:
            matching.check_tolerations(books, shape)
        if books and not self._life.queue.matcher.matches(shape).cores:
            raise matching.no_host_fits(books, shape)
        if books and plan.nodes > 1:
            spread = parse_spread(plan.spread) if plan.spread else None
            matching.check_enough_hosts(self._life.queue.matcher.suited(shape), plan.nodes, spread)

    def on_submit(
        self, owner: str, spec: JobSpec, lines: Lines | None = None, awaited: Sequence[LiveJob] = ()
    ) -> int:
        """`awaited` are the jobs that `spec.after` names."""
        self._records.burdens.check_room(owner)
        job = self.draft(owner, spec, lines)
        self._life.quotas.check_room_to_wait(owner, job.record.terms.team)
        self._records.add(job)
        if spec.upload:
            self._records.save_upload(job, spec.upload)
        self._life.admit(job, awaited)
        self._renew(job)
        return job.id

    def draft(self, owner: str, spec: JobSpec, lines: Lines | None = None) -> LiveJob:
        """The next job, checked but not entered anywhere."""
        life, plan, now = self._life, make_plan(spec, lines), self._life.clock()
        mem_bytes, unusable = None, list[str]()
        if spec.request:
            team, ways, unusable = requests.check(life.books, life.queue.matcher, life.quotas, owner, spec)
            plan = msgspec.structs.replace(plan, request=ways, fade_s=spec.fade_s, spread="")
            longest_s = life.quotas.teams.longest_s(team, None)
        else:
            team, shape, longest_s = self.check(owner, spec, plan)
            mem_bytes = shape.mem_bytes
        _check_goal(spec, spec.cpus, plan.array is not None, now)
        if lines and growth_bytes(spec.command, lines.longest_bytes) > MAX_PROGRAM_BYTES:
            raise TooLarge(
                f"With its longest line in each {{}}, the command is over {MAX_PROGRAM_BYTES >> 20} MiB."
            )
        program = os.path.basename(text_bytes(spec.command[0])).decode(errors="replace")
        terms = Terms(
            id=self._records.last_id + 1,
            # Names are public and commands are not, so the default gives away the least.
            name=spec.name or (program.split() or ["job"])[0][:MAX_NAME_CHARS],
            owner=owner,
            command=spec.command,
            cwd=spec.cwd,
            cpus=spec.cpus,
            mem_bytes=mem_bytes,
            time_s=spec.time_s,
            budget_micros=None if spec.budget is None else to_micros(spec.budget, "budget"),
            submitted_at=now,
            bid=make_bid(spec, now),
            pace_micros=0,
            time_is_estimate=spec.deadline is not None or spec.request is not None,
            gpus=spec.cards,
            gpu_mem_bytes=spec.gpu_mem_bytes,
            preemptible=spec.preemptible,
            team=team,
            longest_s=longest_s,
            feed=spec.feed,
            upload_bytes=len(spec.upload or b""),
        )
        if spec.upload:  # Not to be guessed, or another user could make that folder first.
            terms.cwd = UPLOAD_FOLDER.format(f"{terms.id}-{os.urandom(8).hex()}")
        record = JobRecord(
            terms, Status(), plan=plan, after=parse_dependencies(spec.after), unusable=unusable
        )
        payload = msgspec.msgpack.encode(
            link.Payload(*(getattr(spec, name) for name in link.Payload.__struct_fields__))
        )
        job = LiveJob(record, task_table(record), payload, lines)
        if plan.request:
            job.take(min(range(len(plan.request)), key=lambda at: plan.request[at].time_s))
        terms.pace_micros = self._bids.pace(job)
        return job

    def on_bid(self, job: LiveJob, request: BidRequest) -> None:
        terms, now = job.record.terms, self._life.clock()
        _check_goal(request, terms.cpus, job.is_array, now)
        if request.share is not None and job.id in self._life.requests:
            raise Conflict(f"Job {job.id} waits for a plan, so it can hold a share only once it runs.")
        job.hurries = False
        if request.budget is not None:
            micros = to_micros(request.budget, "budget")
            if terms.budget_micros is None or micros < terms.budget_micros:
                has = (
                    "none" if terms.budget_micros is None else format_credits(to_credits(terms.budget_micros))
                )
                raise Conflict(f"A budget can only be raised, and job {job.id} has {has}.")
            terms.budget_micros = micros
        if request.changes_bid:
            terms.bid = make_bid(request, now, terms.bid)
            self._bids.repace(job)
        self._bids.follow_goal(job, now)
        # A plain job's host keeps and reports bids itself, so saving can wait for its answer.
        if job.is_array or not (job.attempts and request.is_plain):
            self._renew(job)
        self._bids.amend_all(job)
        self._bids.repace_sharers()

    def on_bid_answered(self, job: LiveJob) -> None:
        """The hosts have confirmed the bid, or failed to."""
        if not job.finished:
            self._records.save(job)

    def on_cancel(self, job: LiveJob) -> None:
        if job.finished:
            return
        job.record.terms.cancel = True
        for attempt in job.attempts.values():
            self._life.attempts.stop(job, attempt)
        self._life.touch(job)
        self._roster.sweep()
        self._life.schedule()

    def on_rerun(
        self, job: LiveJob, kept: tuple[bytes, bytes | None] | None, awaited: Sequence[LiveJob] = ()
    ) -> int:
        """`kept` is what an array that has finished needs to run again, and `awaited` what it never got."""
        record, tasks = job.record, job.tasks
        if not job.is_array or job.is_gang:
            raise InvalidInput(f"Job {job.id} is not an array.", "Submit it again; see also --retries.")
        if record.terms.cancel and not job.finished:
            raise Conflict(f"Job {job.id} is still stopping.", f"Try again after `tycoon wait {job.id}`.")
        if job.state == "succeeded" or not (job.finished or tasks.count("failed")):
            raise Conflict(f"No task of job {job.id} has failed.", code="nothing_to_rerun")
        if record.launches >= MAX_ATTEMPTS and tasks.most_attempts == MAX_ATTEMPTS:
            raise Conflict(f"A task has at most {MAX_ATTEMPTS:,} attempts.", "Submit the array again.")
        if job.finished:
            if kept is None:
                raise Conflict(
                    f"An array can be run again for {RERUN_DAYS} days after its end.", code="too_old"
                )
            for other in awaited:
                if other.finished and not is_met(record.after[other.id], other.state):
                    raise Conflict(f"Job {job.id} waits for job {other.id}, which has ended: {other.state}.")
            record.declined = {}
            quotas, terms = self._life.quotas, record.terms
            nearest = next((team.name for team in quotas.teams.chain(terms.team)), None)
            team, shape, longest_s = self.check(
                terms.owner, msgspec.structs.replace(terms, team=nearest), record.plan
            )
            quotas.check_room_to_wait(terms.owner, team)
            self._records.burdens.check_room(terms.owner)
            terms.team, terms.mem_bytes, terms.longest_s = team, shape.mem_bytes, longest_s
            job.payload, job.lines = kept[0], Lines.unpack(kept[1]) if kept[1] else None
            record.status = absorb(Status(started_at=record.status.started_at), record.status)
            record.terms.cancel, record.counts = False, None
            self._records.reopen(job)
        tasks.reopen()
        record.last_failure = None
        self._records.save_tasks(job)
        self._life.admit(job, awaited)
        self._renew(job)
        return job.id

    def on_closed(self, accounts: Collection[str]) -> None:
        """Cancel their waiting jobs, which could never pay and would take up their teams' limits."""
        live = self._records.live.values() if accounts else ()
        waiting = [job for job in live if job.record.terms.owner in accounts and not job.attempts]
        for job in waiting:
            job.record.terms.cancel = True
            self._life.touch(job)

    def on_standings(self) -> None:
        at_once(self.upkeep.follow_standings())

    def on_tick(self) -> None:
        at_once(self.upkeep.tick())

    def _renew(self, job: LiveJob) -> None:
        self._life.touch(job)
        self._life.schedule()


def _check_goal(request: JobSpec | BidRequest, cpus: float, is_array: bool, now: float) -> None:
    if (request.share or 0) > cpus and not is_array:
        raise InvalidInput(f"A job of {format_cores(cpus)} cannot hold {request.share:g}.", "Raise --cpus.")
    if (deadline := request.deadline) is not None and deadline <= now:
        raise InvalidInput(
            f"The deadline passed {format_duration(now - deadline)} ago.", code="deadline_passed"
        )
