"""One real broker and bank under thousands of hosts and a hundred thousand jobs, and under a tenth of that.

    python loadtests/scale.py [--hosts 2000] [--jobs 100000] [--parts 0.1 1] [--seconds 16] [--json FILE]

The hosts are stand-ins with 32 cores and 256 GiB. One account for each ten of them submits separate jobs of
1 to 8 cores that hold 16 or 32 GiB for ten minutes on average, a fifth of them at a rate of their own. So
about ten run at each host and pay rent, and the rest wait. With all of them unfinished, calls are timed, and
the broker is killed and started again. Then all are cancelled, and the audit sets the exit code.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import eventually, running_cluster
from stand_ins import in_parallel, stand_ins
from tycoon import AsyncClient
from tycoon.home import Home
from tycoon_cli.cluster import processes

SERVICES = ("broker", "bank", "redis")
HOSTS_PER_ACCOUNT = 10
BALANCE = 1200
"""Half a day's income, at which the pace of a hundred such jobs spends about what comes in."""
PATIENCE_S = 300


class Meter:
    """The CPU time and the memory of the services, and of the stand-ins."""

    def __init__(self, cluster, fleet):
        self.home, self.fleet = Home(cluster.home), fleet

    def pids(self):
        return {name: processes.pid_of(self.home, name) for name in SERVICES} | {"stand-ins": self.fleet.pid}

    def cpu_s(self):
        return {name: time.clock_gettime(~pid << 3 | 2) for name, pid in self.pids().items()}

    def resident_mib(self):
        pages = {name: Path(f"/proc/{pid}/statm").read_text().split()[1] for name, pid in self.pids().items()}
        return {name: int(count) * 4096 / 2**20 for name, count in pages.items()}

    @contextlib.contextmanager
    def phase(self, name, results):
        figures, before, began = results.setdefault(name, {}), self.cpu_s(), time.monotonic()
        yield figures
        figures["seconds"] = seconds = time.monotonic() - began
        figures["cores"] = {name: (cpu_s - before[name]) / seconds for name, cpu_s in self.cpu_s().items()}
        figures["mib"] = self.resident_mib()
        uses = (f"{each} {figures['cores'][each]:.2f}, {figures['mib'][each]:,.0f}" for each in before)
        print(f"  {name:8}{seconds:6.1f} s; cores, MiB: {'; '.join(uses)}", flush=True)


def random_job(draw):
    bid = {"bid": draw.uniform(0.3, 2)} if draw.random() < 0.2 else {"urgency": "normal"}
    size = {"cpus": draw.choice([1, 2, 4, 8]), "mem": draw.choice(["16G", "32G"]), "require": "kind"}
    return {"command": ["sleep", f"{draw.uniform(0, 1200):.0f}"], **size, **bid}


async def for_each(cluster, accounts, call, items):
    """`call` gets one of the accounts' clients, in turn, and an item."""
    async with contextlib.AsyncExitStack() as stack:
        clients = [AsyncClient(home=cluster.home, account=name) for name in accounts]
        for client in clients:
            stack.push_async_exit(client)
        await in_parallel(lambda at: call(clients[at % len(clients)], at), items, callers=64)


def time_calls(user, seconds):
    """A submitted job waits. A started one holds nothing, so it goes to the best of all the hosts at once.

    A start and a bid also wait for the one process that plays every host. A real bid is at the head's agent.
    """
    (real := user.submit(["sleep", "3600"], require="!kind", bid=1)).wait(until="started")
    times, draw, until = defaultdict(list), random.Random(1), time.monotonic() + seconds

    def timed(name, call):
        time.sleep(draw.uniform(0.005, 0.015))
        began = time.perf_counter()
        result = call()
        times[name].append((time.perf_counter() - began) * 1000)
        return result

    def start():
        (job := user.submit(["serve"], require="kind", bid=draw.uniform(0.3, 2))).wait(until="started")
        return job

    while time.monotonic() < until:
        waiting = timed("submit", lambda: user.submit(**random_job(draw)))
        running = timed("start", start)
        timed("bid", lambda job=running: job.set_bid(draw.uniform(0.3, 2)))
        timed("real bid", lambda: real.set_bid(draw.uniform(0.3, 2)))
        timed("show", waiting.show)
        for job in (waiting, running):
            user.cancel(job.id, wait=False)
    real.cancel()
    cuts = {name: statistics.quantiles(each, n=100, method="inclusive") for name, each in times.items()}
    return {
        name: {"median": cut[49], "p99": cut[98], "calls": len(times[name])} for name, cut in cuts.items()
    }


def restart_broker(cluster):
    """The seconds until it answers, and until every host is back."""
    cluster.kill("broker")
    began = time.monotonic()
    cluster.cli("up")
    answers_s = time.monotonic() - began
    eventually(lambda: all(host.state == "up" for host in cluster.client().hosts()), PATIENCE_S, 0.5)
    return {"answers_s": answers_s, "hosts_back_s": time.monotonic() - began}


def audit(admin):
    """What the broker says that the jobs spent must be what the bank says that the hosts were paid."""
    eventually(lambda: not admin.jobs(everyone=True, finished=0, limit=1), PATIENCE_S, 0.5)
    eventually(lambda: not any(account.held for account in admin.accounts()), PATIENCE_S, 0.5)
    report, usage = admin.audit(), admin.usage()
    spent, problems = sum(line.spent for line in usage), report.problems
    if abs(spent - report.treasury) > 1e-4:
        problems.append(f"Jobs spent {spent:.6f} credits, and hosts were paid {report.treasury:.6f}.")
    ran = sum(line.jobs for line in usage)
    return {"entries": report.entries, "ran": ran, "spent": spent, "problems": problems}


def measure(hosts, jobs, seconds):
    print(f"{hosts:,} hosts, {jobs:,} jobs", flush=True)
    results, draw = {"hosts": hosts, "jobs": jobs}, random.Random(0)
    with running_cluster("--cpus", "1") as cluster:
        accounts = [cluster.user(balance=BALANCE).account for _ in range(max(1, hosts // HOSTS_PER_ACCOUNT))]
        admin, user, ids = cluster.client(), cluster.client(accounts[0]), {}
        with stand_ins(cluster, hosts) as fleet:
            meter = Meter(cluster, fleet)

            async def submit(client, at):
                ids[at] = (await client.submit(**random_job(draw))).id

            with meter.phase("submit", results):
                uvloop.run(for_each(cluster, accounts, submit, range(jobs)))
            results["waiting"] = admin.scheduler().waiting_jobs
            results["running"] = sum(host.jobs for host in admin.hosts())
            print(f"  {results['running']:,} jobs run and {results['waiting']:,} wait")
            with meter.phase("steady", results):
                time.sleep(seconds / 2)
            with meter.phase("calls", results) as figures:
                figures["ms"] = time_calls(user, seconds)
            for name, ms in figures["ms"].items():
                print(f"    {name:9}median {ms['median']:6.1f} ms, p99 {ms['p99']:6.1f} ms, of {ms['calls']}")
            results["restart"] = restart = restart_broker(cluster)
            print(
                "  restart: answers in {answers_s:.1f} s, all hosts back in {hosts_back_s:.1f} s".format(
                    **restart
                )
            )
            fleet.report_s.value = 60  # Reports would only slow the clearing away.
            with meter.phase("cancel", results):
                newest_first = reversed(range(jobs))
                uvloop.run(
                    for_each(cluster, accounts, lambda own, at: own.cancel(ids[at], wait=False), newest_first)
                )
                results["audit"] = found = audit(admin)
    print(
        "  audit: {entries:,} entries, {ran:,} jobs ran, {spent:,.2f} credits, problems {problems}".format(
            **found
        )
    )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--parts", type=float, nargs="+", default=[0.1, 1], help="of that size, one run each")
    parser.add_argument("--seconds", type=float, default=16, help="for which calls are timed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures there")
    options = parser.parse_args()
    sizes = [(round(options.hosts * part), round(options.jobs * part)) for part in options.parts]
    runs = [measure(hosts, jobs, options.seconds) for hosts, jobs in sizes]
    if options.json:
        options.json.write_text(json.dumps(runs, indent=1))
    sys.exit(any(run["audit"]["problems"] for run in runs))


if __name__ == "__main__":
    main()
