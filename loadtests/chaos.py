"""Kills, freezes and cuts off the real processes of a lab under Locust load, then audits it. It takes root.

python loadtests/chaos.py [--faults N] [--seed N] [--users N] [--longest SECONDS]

Faults overlap, but Redis gets one at a time and recovers before its next, since that is what is promised.
The seed fixes the choice of faults, not their timing. The exit code is 1 if the auditor finds anything.
"""

import argparse
import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from fnmatch import fnmatch
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from faults.auditor import Evidence, Listing, Run, audit
from harness import Cluster, is_alive
from site_of_eight import eventually, site
from tycoon.home import Home
from tycoon_core.messages.accounts import MAX_PAGE

AT_ONCE = 3
SETTLE_S = 180


def menu(lab):
    """Each fault's kind, what it occupies, and the fault with its arguments."""
    for head in (lab.head, lab.standby):
        for service in ("bank", "broker"):
            yield f"{service} killed", (head, service), lab.killed, head, service
            yield f"{service} frozen", (head, service), lab.frozen, head, service
        yield "head cut off", head, lab.cut_off, head
    for host in lab.hosts:
        yield "agent killed", (host, "agent"), lab.killed, host, "agent"
        yield "agent frozen", (host, "agent"), lab.frozen, host, "agent"
        yield "keeper killed", (host, "keeper"), lab.keeper_killed, host
        if host is not lab.head:
            yield "host cut off", host, lab.cut_off, host
    for server in lab.redis.servers:
        yield "Redis killed", "redis", lab.redis_killed, server
        yield "Redis cut off", "redis", lab.cut_off, server


def inflict(lab, count, chance, longest_s):
    made, locks, faults = Counter(), {}, list(menu(lab))

    def one(kind, target, fault, arguments, lasts_s, rest_s):
        with locks.setdefault(target, threading.Lock()):
            with fault(*arguments):
                print(f"{time.strftime('%T')} {kind} for {lasts_s:.1f} s", file=sys.stderr)
                time.sleep(lasts_s)
            if target == "redis":
                eventually(lab.redis.is_whole, SETTLE_S)
        made[kind] += 1
        time.sleep(rest_s)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        planned, deck = [], faults * (count // len(faults) + 1)
        for kind, target, fault, *arguments in chance.sample(deck, count):
            lasts_s = min(longest_s, chance.choice([0.1, 0.5, 1, 2, 4, 4, longest_s]))
            planned.append(pool.submit(one, kind, target, fault, arguments, lasts_s, chance.uniform(0, 3)))
        wait(planned, return_when=FIRST_EXCEPTION)
        pool.shutdown(cancel_futures=True)
        for each in planned:
            each.result()
    return made


class Runs:
    """What the jobs themselves have noted. One that was killed has ended by the time that it is missed."""

    def __init__(self, path):
        path.touch()
        self._file, self.by_process = path.open(), {}

    def read(self):
        unended = [(key, run) for key, run in self.by_process.items() if run.ended_s is None]
        for (*_, pid), run in unended:
            if not is_alive(pid):
                run.ended_s = time.clock_gettime(time.CLOCK_BOOTTIME)
        for event, name, task, attempt, pid, at, *code in map(str.split, self._file.readlines()):
            if event == "start":
                run = Run(name, None if task == "-" else int(task), int(attempt), float(at))
                self.by_process[name, task, attempt, pid] = run
            else:
                run = self.by_process[name, task, attempt, pid]
                run.ended_s, run.exit_code = float(at), int(code[0])

    @contextlib.contextmanager
    def followed(self):
        def follow():
            while not done.wait(0.2):
                self.read()

        done = threading.Event()
        (thread := threading.Thread(target=follow)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.read()


@contextlib.contextmanager
def load(lab, accounts):
    argv = [Path(sys.executable).with_name("locust"), "-f", Path(__file__).with_name("chaos_users.py")]
    argv += ["--headless", "--only-summary", "-u", str(len(accounts)), "-r", "100", "-t", "6h", "-s", "60"]
    env = {**os.environ, "CHAOS_FOLDER": str(lab.folder), "CHAOS_ACCOUNTS": " ".join(accounts)}
    with subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL) as locust:
        try:
            eventually((lab.folder / "runs").read_text, 60)
            yield
        finally:
            locust.send_signal(signal.SIGINT)
    assert not locust.returncode, "a call met an internal error"


def is_settled(admin):
    with contextlib.suppress(tycoon.Unavailable):
        hosts = [host.state for host in admin.hosts()]
        if hosts == ["up"] * 3 and not admin.jobs(everyone=True, finished=0):
            return not any(account.held for account in admin.accounts())
    return False


def listing(job):
    tasks = job.tasks and {
        state: n for state, n in msgspec.structs.asdict(job.tasks).items() if state != "total"
    }
    return Listing(job.id, job.name, job.state, round(job.spent * 10**6), job.reason, job.exit_code, tasks)


def gather(lab, accounts, runs):
    evidence, admin = Evidence(runs=list(runs.by_process.values())), lab.desk.client()
    evidence.transfers, evidence.submissions = pickle.loads((lab.folder / "asked").read_bytes())
    jobs = [job for name in accounts for job in lab.desk.client(name).jobs(finished=MAX_PAGE)]
    evidence.listings, noted = list(map(listing, jobs)), {run.name for run in evidence.runs}
    # A process can be killed before its first line.
    evidence.runs += [Run(job.name, None, 1, 0, 0) for job in jobs if job.cpu_s and job.name not in noted]
    evidence.strays += admin.audit().problems
    prefix = f"tycoon:{Home(lab.desk.home).addresses().cluster}:bank:"
    lab.stop()
    primary = eventually(lab.redis.primary)
    evidence.journal = primary.ask("LRANGE", f"{prefix}journal", 0, -1)
    evidence.books = {book.decode(): int(n) for book, n in primary.ask("HGETALL", f"{prefix}books").items()}
    with contextlib.suppress(AssertionError):
        eventually(lambda: not Cluster(lab.folder).processes())
    evidence.strays += [f"process {pid}" for pid in Cluster(lab.folder).processes()]
    for host in lab.hosts:
        inode = (host.home / "agent").stat().st_ino
        evidence.strays += [
            path for path, *_ in os.walk("/sys/fs/cgroup") if fnmatch(path, f"*/tycoon-*-{inode}")
        ]
    for log in lab.folder.glob("*/run/*.log"):
        if any(sign in (text := log.read_text()) for sign in ("Traceback", "lost writes")):
            evidence.strays.append(f"{log}: {text[text.find('Traceback') :][:3000]}")
    return evidence


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--longest", type=float, default=22, help="above 20 s, a host's jobs are given up")
    args = parser.parse_args()
    with site(host_timeout="3s") as lab:
        admin, runs = lab.desk.client(), Runs(lab.folder / "runs")
        accounts = [f"user{number}" for number in range(args.users)]
        for name in accounts:
            admin.add_account(name, unix_user="root", income=20_000, balance=1000)
        with runs.followed():
            with load(lab, accounts):
                made = inflict(lab, args.faults, random.Random(args.seed), args.longest)
            with contextlib.suppress(AssertionError):  # The auditor names what is left.
                eventually(lambda: time.sleep(0.3) or is_settled(admin), SETTLE_S)
        print(f"{time.strftime('%T')} settled", file=sys.stderr)
        evidence = gather(lab, accounts, runs)
        findings = audit(evidence)
    charges = sum(each.spent_micros > 0 for each in evidence.listings)
    print(f"{made.total()} faults: {dict(sorted(made.items()))}")
    print(f"Transfers: {dict(Counter(each.answer for each in evidence.transfers))}")
    print(f"Jobs: {dict(Counter(each.answer for each in evidence.submissions))}, {charges} of them charged")
    print(f"Ends: {dict(Counter(each.reason or each.state for each in evidence.listings))}")
    print(
        f"{len(evidence.runs)} processes, {len(evidence.journal)} journal entries, {len(findings)} findings"
    )
    for finding in findings[:50]:
        print(*finding)
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
