"""The Locust users of a chaos run. Each notes what it asked for and what it was told, for the auditor."""

import itertools
import os
import pickle
import random
import sys
import time
from pathlib import Path

from locust import User, between, events, task

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from faults.auditor import Submission, Transfer

FOLDER = Path(os.environ["CHAOS_FOLDER"])
ACCOUNTS = os.environ["CHAOS_ACCOUNTS"].split()
JOBS_PER_USER = 3
JOB = """
note() { read now _ </proc/uptime; echo "$1 $0 ${TYCOON_TASK_ID:--} $TYCOON_ATTEMPT $$ $now $2" >>runs; }
note start
if [ $1 = busy ]; then timeout $2 sh -c 'while :; do :; done'; else sleep $2; fi
note end $3
exit $3
"""
transfers, submissions, numbers, seats = [], [], itertools.count(), iter(ACCOUNTS)


@events.quitting.add_listener
def hand_in(environment, **_):
    environment.runner.stop()
    environment.process_exit_code = int(bool(environment.runner.exceptions))
    (FOLDER / "asked").write_bytes(pickle.dumps((transfers, submissions)))


class Member(User):
    wait_time = between(0.1, 0.6)

    def on_start(self):
        self.market, self.jobs = tycoon.Client(home=FOLDER / "desk", account=next(seats)), []

    def ask(self, call, *args, **options):
        """The result, and the answer as the auditor counts it. Half of the calls that fail are made again."""
        answer = "refused"
        while True:
            began, result, failure = time.perf_counter(), None, None
            try:
                result, answer = call(*args, **options), "acknowledged"
            except tycoon.TycoonError as error:
                if error.status == 500:
                    raise
                failure, answer = error.code, "unknown" if error.code == "outcome_unknown" else answer
            events.request.fire(
                request_type="call",
                name=call.__name__,
                response_time=(time.perf_counter() - began) * 1000,
                response_length=0,
                exception=failure,
            )
            if not failure or random.random() < 0.5:
                return result, answer

    @task(4)
    def submit(self):
        if len(self.jobs) >= JOBS_PER_USER:
            return
        bid, budget = random.choice([200, 2000, 20_000]), random.choice([None, 1, 20])
        asked = Submission(f"job{next(numbers)}", self.market.account, bid_micros=bid * 10**6)
        asked.tasks, asked.retries = random.choice([1, 1, 1, 4]), random.choice([0, 0, 2])
        work = random.choice([("busy", "0.3"), ("busy", "1"), ("idle", "0"), ("idle", "2"), ("idle", "8")])
        if work == ("idle", "0") and asked.tasks > 1:
            asked.tasks = 60  # Enough for batches.
        asked.budget_micros = budget and budget * 10**6
        submissions.append(asked)
        job, asked.answer = self.ask(
            self.market.submit,
            ["sh", "-c", JOB, asked.name, *work, random.choice("00003")],
            name=asked.name,
            idempotency_key=asked.name,
            cwd=FOLDER,
            bid=bid,
            budget=budget,
            retries=asked.retries,
            array=f"1-{asked.tasks}" if asked.tasks > 1 else None,
        )
        if job:
            asked.id = job.id
            self.jobs.append(asked)

    @task(6)
    def watch(self):
        for asked in random.sample(self.jobs, min(1, len(self.jobs))):
            if (info := self.ask(self.market.show, asked.id)[0]) and info.finished:
                asked.seen_ended = info.state
                self.jobs.remove(asked)

    @task(2)
    def rebid(self):
        for asked in random.sample(self.jobs, min(1, len(self.jobs))):
            bid = random.choice([0, 500, 5000])
            asked.bid_micros = max(asked.bid_micros, bid * 10**6)
            self.ask(self.market.set_bid, asked.id, bid)

    @task
    def cancel(self):
        for asked in random.sample(self.jobs, min(1, len(self.jobs))):
            if random.random() < 0.5:
                asked.cancel = "unknown"
                if self.ask(self.market.cancel, asked.id, wait=False)[0]:
                    asked.cancel = "acknowledged"

    @task(3)
    def transfer(self):
        to = random.choice([name for name in ACCOUNTS if name != self.market.account])
        credits = random.choice([1, 7, 400])
        transfers.append(asked := Transfer(self.market.account, f"gift{next(numbers)}", to, credits * 10**6))
        _, asked.answer = self.ask(self.market.transfer, to, credits, idempotency_key=asked.key)
