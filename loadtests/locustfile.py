"""Lab members with their own accounts submit, watch, rebid, cancel and transfer. It ends with an audit.

    locust -f loadtests/locustfile.py --headless --users 50 --spawn-rate 25 --run-time 20s --only-summary

It starts and removes a throwaway cluster. With `--tycoon-home DIR` it uses the one that runs there, which
then keeps the test's accounts. The exit code is 1 if a request failed, the audit found a problem, or a
statement differs from what the account's jobs say they spent.
"""

import contextlib
import logging
import os
import random
import secrets
import time
from urllib.parse import urlsplit

import gevent
from locust import User, between, events, task
from locust.runners import LocalRunner

import tycoon
from tycoon.home import Home
from tycoon_cli.cluster import throwaway
from tycoon_core.market import URGENCIES
from tycoon_core.messages.accounts import MAX_PAGE

DEFAULT_RUN_S = 60
JOBS_PER_USER = 3
SETTLE_S = 30
COMMANDS = {
    ("sh", "-c", "echo hello"): 4,
    ("sh", "-c", "echo waiting; sleep 5; echo done"): 4,
    ("sh", "-c", "head -c 20000000 /dev/urandom | cksum"): 2,
    ("sh", "-c", "while :; do :; done"): 1,
}
"""With how often each is chosen."""

log = logging.getLogger("tycoon")


class Lab:
    """The cluster under test, and the accounts that the test has opened there."""

    def __init__(self, home):
        self.stack = contextlib.ExitStack()
        half = max(1, len(os.sched_getaffinity(0)) // 2)
        self.home = Home(home) if home else self.stack.enter_context(throwaway.cluster(half))
        if any(urlsplit(url).hostname != "127.0.0.1" for url in self.home.addresses().urls.values()):
            raise SystemExit("The load test runs only against a cluster on 127.0.0.1.")
        self.admin = self.stack.enter_context(tycoon.Client(home=self.home.path))
        self.unix_user = self.admin.balance().unix_user
        self.members = []

    def enrol(self):
        name = f"load-{secrets.token_hex(4)}"
        self.admin.add_account(name, unix_user=self.unix_user)
        self.members.append(self.stack.enter_context(tycoon.Client(home=self.home.path, account=name)))
        return self.members[-1]

    def problems(self):
        """Stop the test's jobs, let the host settle, and check the books."""
        for wait in (False, True):
            for member in self.members:
                for job in member.jobs(finished=0):
                    member.cancel(job.id, wait=wait)
        deadline, problems, jobs = time.monotonic() + SETTLE_S, [], []
        for member in self.members:
            while (held := member.balance().held) and time.monotonic() < deadline:
                time.sleep(0.1)
            own = member.jobs(finished=MAX_PAGE)
            spent = {job.id: job.spent for job in own if job.spent}
            billed = {line.job: -line.credits for line in member.statement(limit=MAX_PAGE).lines if line.job}
            if held or spent != billed:
                problems.append(f"{member.account}: {held} still held; spent {spent}, billed {billed}.")
            problems += [
                f"Job {job.id}: {job.detail}" for job in own if job.reason in ("launch_failed", "host_lost")
            ]
            jobs += own
        report = self.admin.audit()
        log.info(
            "Audit: %d jobs (%d started), %d journal entries, %.6f credits in the treasury, %d problems",
            *(len(jobs), sum(bool(job.started_at) for job in jobs), report.entries, report.treasury),
            len(problems + report.problems),
        )
        return problems + report.problems


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument(
        "--tycoon-home", default="", help="use the cluster running there, not a throwaway one"
    )


@events.init.add_listener
def open_lab(environment, **_):
    if not isinstance(environment.runner, LocalRunner):
        raise SystemExit("The load test runs in one process, which audits what all its users did.")
    try:
        environment.lab = Lab(environment.parsed_options.tycoon_home)
    except tycoon.TycoonError as error:
        raise SystemExit(str(error)) from None


@events.test_start.add_listener
def bound_the_run(environment, **_):
    if not environment.parsed_options.run_time:
        gevent.spawn_later(DEFAULT_RUN_S, environment.runner.quit)


@events.quitting.add_listener
def audit(environment, **_):
    environment.process_exit_code = 1  # Stands if the audit itself fails.
    environment.runner.stop()
    with environment.lab.stack:
        problems = environment.lab.problems()
    for problem in problems:
        log.error(problem)
    environment.process_exit_code = int(
        bool(problems or environment.stats.total.num_failures or environment.runner.exceptions)
    )


class Member(User):
    wait_time = between(0.2, 1)

    def on_start(self):
        self.market = self.environment.lab.enrol()
        self.jobs = []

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

    @task(4)
    def submit(self):
        if len(self.jobs) >= JOBS_PER_USER:
            self.watch()
            return
        [command] = random.choices(list(COMMANDS), list(COMMANDS.values()))
        [urgency] = random.choices(URGENCIES, [3, 10, 3, 1])
        if job := self.timed(self.market.submit, command, urgency=urgency, budget=5, time=10, cwd="/"):
            self.jobs.append(job.id)

    @task(8)
    def watch(self):
        info = self.jobs and self.timed(self.market.show, random.choice(self.jobs))
        if not info:
            self.timed(self.market.jobs)
        elif info.finished:
            self.jobs.remove(info.id)
            self.timed(self.market.logs, info.id)

    @task(3)
    def rebid(self):
        self.timed(self.market.quote)
        if self.jobs:
            bid = random.choice([random.choice(URGENCIES), random.randint(1, 500)])
            self.timed(self.market.set_bid, random.choice(self.jobs), bid)

    @task
    def cancel(self):
        if self.jobs:
            self.timed(self.market.cancel, self.jobs.pop(0), wait=False)

    @task(2)
    def look_at_money(self):
        self.timed(random.choice([self.market.balance, self.market.statement]))

    @task
    def transfer(self):
        other = random.choice(self.environment.lab.members)
        if other is not self.market:
            self.timed(self.market.transfer, other.account, random.randint(1, 500) / 100)
