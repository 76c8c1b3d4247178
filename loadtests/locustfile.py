"""Three crowds of users, each with an account of their own. A run ends with an audit that sets the exit code.

    locust -f loadtests/locustfile.py --headless --processes 2 -u 1000 -r 100 -t 35s -s 30 Steady

The crowds are Steady, DeadlineRush and RebidStorm. The master starts and removes a throwaway cluster, unless
`--tycoon-home DIR` names an administrator's home. Workers on other machines need such a home at that path.
The test's accounts are closed afterwards. The exit code is 1 if a call failed, not all users came, the bank's
audit found a problem, or a statement differs from what the account's jobs say they spent.
"""

import argparse
import contextlib
import functools
import logging
import os
import random
import secrets
import time
from urllib.parse import urlsplit

import gevent
from gevent.pool import Pool
from locust import User, between, events, task
from locust.runners import WorkerRunner

import tycoon
from tycoon.home import Home
from tycoon_cli.cluster import throwaway
from tycoon_core.market import URGENCIES
from tycoon_core.messages.accounts import MAX_PAGE

DEFAULT_RUN_S = 60
SETTLE_S = 60
BUSY = ("sh", "-c", "while :; do :; done")
CRUNCH = ("sh", "-c", "head -c 20000000 /dev/urandom | cksum")

log = logging.getLogger("tycoon")


class Lab:
    """The cluster under test, as one process of Locust sees it. The test's accounts begin with `prefix`."""

    def __init__(self, options):
        self.stack, self.prefix, self.accounts = contextlib.ExitStack(), options.tycoon_prefix, []
        if not options.tycoon_home:
            half = max(1, len(os.sched_getaffinity(0)) // 2)
            options.tycoon_home = str(self.stack.enter_context(throwaway.cluster(half)).path)
        self.home = Home(options.tycoon_home)
        hosts = {urlsplit(url).hostname for url in self.home.addresses().urls.values()}
        if hosts != {"127.0.0.1"} and not options.tycoon_remote:
            raise SystemExit("That cluster is not on 127.0.0.1. If it is yours to load, add --tycoon-remote.")
        self.admin = self.stack.enter_context(tycoon.Client(home=self.home.path))

    @functools.cached_property
    def unix_user(self):
        """Not asked at the start of a test, which Locust may cut short on a worker if it waits."""
        return self.admin.balance().unix_user

    def enrol(self):
        self.admin.add_account(name := self.prefix + secrets.token_hex(4), unix_user=self.unix_user)
        client = self.stack.enter_context(tycoon.Client(home=self.home.path, account=name))
        self.home.identity_path(name).unlink()
        self.accounts.append(name)
        return client

    def jobs(self, finished=0):
        jobs = self.admin.jobs(everyone=True, limit=MAX_PAGE, finished=finished)
        return [job for job in jobs if job.owner.startswith(self.prefix)]

    def members(self):
        return [account for account in self.admin.accounts() if account.name.startswith(self.prefix)]

    def settle(self):
        """Stop the test's jobs, the waiting ones first, and let the hosts claim."""
        deadline = time.monotonic() + SETTLE_S
        while time.monotonic() < deadline and ((jobs := self.jobs()) or any(m.held for m in self.members())):
            jobs.sort(key=lambda job: job.state == "running")
            Pool(16).map(lambda job: self.admin.cancel(job.id, wait=False), jobs)
            time.sleep(0.5)

    def billing_problem(self, member, spent):
        lines = self.admin.statement(member.name, limit=MAX_PAGE).lines
        billed = {line.job: -line.credits for line in lines if line.job}
        shown = {job: self.admin.show(job).spent for job in billed}
        if member.held or shown != billed or abs(spent - sum(billed.values())) > 5e-7:
            return f"{member.name}: {member.held} still held; spent {spent} as {shown}; billed {billed}."
        return None

    def audit(self):
        self.settle()
        members, spent = self.members(), {line.user: line.spent for line in self.admin.usage()}
        found = Pool(16).map(lambda each: self.billing_problem(each, spent.get(each.name, 0)), members)
        problems = list(filter(None, found))
        for job in (jobs := self.jobs(finished=MAX_PAGE)):
            if not job.finished or job.reason in ("launch_failed", "host_lost"):
                problems.append(f"Job {job.id} is {job.state}: {job.detail}")
        problems += (report := self.admin.audit()).problems
        log.info(
            "Audit: %d accounts, %d jobs (%d started), %d journal entries, %.6f credits spent, %d problems",
            *(len(members), len(jobs), sum(bool(job.started_at) for job in jobs), report.entries),
            *(sum(spent.get(member.name, 0) for member in members), len(problems)),
        )
        return problems

    def close_accounts(self):
        Pool(16).map(lambda member: self.admin.close_account(member.name), self.members())


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument("--tycoon-home", default="", help="use that home's cluster, not a throwaway one")
    parser.add_argument("--tycoon-remote", action="store_true", help="even if it is not on 127.0.0.1")
    parser.add_argument(
        "--tycoon-prefix", default="", help=argparse.SUPPRESS
    )  # The master's word to its workers.


@events.init.add_listener
def open_lab(environment, **_):
    """Locust passes the master's options on to its workers."""
    if isinstance(environment.runner, WorkerRunner):
        return
    options = environment.parsed_options
    options.tycoon_prefix = f"load-{secrets.token_hex(4)}-"
    environment.is_throwaway = not options.tycoon_home
    try:
        environment.lab = Lab(options)
        environment.lab.members()  # Only an administrator of a cluster that is up gets past this.
    except tycoon.TycoonError as error:
        raise SystemExit(str(error)) from None
    environment.events.quitting.add_listener(audit)


@events.test_start.add_listener
def begin(environment, **_):
    environment.began_at = time.time()
    if isinstance(environment.runner, WorkerRunner):
        environment.lab = Lab(environment.parsed_options)
    elif not environment.parsed_options.run_time:
        gevent.spawn_later(DEFAULT_RUN_S, environment.runner.quit)


def audit(environment, **_):
    environment.process_exit_code, lab = 1, environment.lab  # It stands if the audit itself fails.
    environment.runner.stop()
    with lab.stack:
        problems, came, wanted = lab.audit(), len(lab.members()), environment.parsed_options.num_users or 1
        if not environment.is_throwaway:
            lab.close_accounts()
    if came < wanted:
        problems.append(f"Only {came} of {wanted} users came.")
    for problem in problems:
        log.error(problem)
    has_failed = problems or environment.stats.total.num_failures or environment.runner.exceptions
    environment.process_exit_code = int(bool(has_failed))


class Member(User):
    abstract = True

    def on_start(self):
        self.market, self.jobs = self.environment.lab.enrol(), []

    def timed(self, call, *args, **options):
        """Make one call of the library, and count it under the method's name. None if it was refused."""
        result, failure, start = None, None, time.perf_counter()
        try:
            result = call(*args, **options)
        except tycoon.TycoonError as error:
            failure = None if error.code == "job_finished" else error  # Anyone can bid a moment too late.
        self.environment.events.request.fire(
            request_type="call",
            name=call.__name__,
            response_time=(time.perf_counter() - start) * 1000,
            response_length=0,
            exception=failure,
        )
        return result

    def submit(self, command, **options):
        if job := self.timed(self.market.submit, command, cwd="/", **options):
            self.jobs.append(job.id)

    def watch(self):
        info = self.jobs and self.timed(self.market.show, random.choice(self.jobs))
        if not info:
            self.timed(self.market.jobs)
        elif info.finished:
            self.jobs.remove(info.id)
            self.timed(self.market.logs, info.id)

    def rebid(self):
        if self.jobs:
            bid = random.choice([random.choice(URGENCIES), random.randint(1, 500)])
            self.timed(self.market.set_bid, random.choice(self.jobs), bid)


class Steady(Member):
    """They keep up to three jobs going, and now and then watch, rebid, cancel or give credits away."""

    wait_time = between(1, 5)

    @task(4)
    def submit_another(self):
        if len(self.jobs) < 3:
            commands = [("echo", "hello"), ("sh", "-c", "echo waiting; sleep 5; echo done"), CRUNCH, BUSY]
            [command], [urgency] = (
                random.choices(commands, [4, 4, 2, 1]),
                random.choices(URGENCIES, [3, 10, 3, 1]),
            )
            self.submit(command, urgency=urgency, budget=5, time=10)

    @task(8)
    def look_at_a_job(self):
        self.watch()

    @task(3)
    def ask_and_rebid(self):
        self.timed(self.market.quote)
        self.rebid()

    @task
    def cancel(self):
        if self.jobs:
            self.timed(self.market.cancel, self.jobs.pop(0), wait=False)

    @task(2)
    def look_at_money(self):
        self.timed(random.choice([self.market.balance, self.market.statement]))

    @task
    def transfer(self):
        if (other := random.choice(self.environment.lab.accounts)) != self.market.account:
            self.timed(self.market.transfer, other, random.randint(1, 500) / 100)


class DeadlineRush(Member):
    """All have work that is due at the same moment, within about a minute, and more than the cores can do."""

    wait_time = between(1, 3)

    @task(3)
    def submit_for_the_deadline(self):
        if len(self.jobs) < 2:
            due_in_s = 70 - (time.time() - self.environment.began_at) % 60
            self.submit(CRUNCH, deadline=f"{due_in_s:.0f}s", time=1, bid=random.randint(10, 100))

    @task(5)
    def look_at_a_job(self):
        self.watch()

    @task
    def ask_why(self):
        if self.jobs:
            self.timed(self.market.why, random.choice(self.jobs))

    @task
    def give_up_on_steering(self):
        self.rebid()


class RebidStorm(Member):
    """Each has one job, of which one in twenty is busy, and changes its bid about once a second."""

    wait_time = between(0.5, 1.5)

    def on_start(self):
        super().on_start()
        self.submit(BUSY if random.random() < 0.05 else ("sleep", "3600"), time=3600)

    @task(9)
    def outbid_the_others(self):
        self.rebid()

    @task
    def look_at_the_job(self):
        self.watch()
