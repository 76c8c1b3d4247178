"""Bids at one host and durable transfers a second, through REST, each beside its floor in the same run.

python loadtests/throughput.py [--only bids|transfers] [--seconds S] [--rounds N] [--jobs N]
    [--batch N] [--connections N]

The load comes from `wrk`. Contenders take turns, and each figure is the median of the rounds. A reply that is
not a success fails the run, and so do balances that do not show every transfer, and a fault in the audit.
"""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import redis
import uvloop
from aiohttp import web

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import eventually, running_cluster
from tycoon_cli.cluster.redis_server import REDIS_SOCKET

CONNECTIONS = 64
ACCOUNTS = 32
BATCH_CONNECTIONS = 4
BATCH = 100
GIFT = 0.001
# The requests go round in turn. Each gets an idempotency key of its own if it has a place for one.
WRK_SCRIPT = """
local calls, sent = {}, 0
function init()
  for _, call in ipairs({%s}) do
    local headers = {["Authorization"] = call[3], ["Content-Type"] = "application/json"}
    if call[5] then headers["Idempotency-Key"] = call[5] .. "#" end
    local before, after = wrk.format(call[1], call[2], headers, call[4]):match("([^#]*)#?(.*)")
    calls[#calls + 1] = {before, after}
  end
end
function request()
  sent = sent + 1
  local before, after = unpack(calls[sent %% #calls + 1])
  return after == "" and before or before .. sent .. after
end
function done(run, latency)
  local failed = 0
  for _, count in pairs(run.errors) do failed = failed + count end
  print(run.requests, failed, run.duration, latency:percentile(99))
end
"""
TRANSFER_SCRIPT = """
if redis.call('HEXISTS', KEYS[3], ARGV[4]) == 1 then return 0 end
if tonumber(redis.call('HGET', KEYS[1], ARGV[1])) < tonumber(ARGV[3]) then return -1 end
redis.call('HINCRBY', KEYS[1], ARGV[1], -ARGV[3])
redis.call('HINCRBY', KEYS[1], ARGV[2], ARGV[3])
redis.call('HSET', KEYS[3], ARGV[4], 1)
return redis.call('RPUSH', KEYS[2], table.concat(ARGV, ' '))
"""


class Rate(NamedTuple):
    """`cpu_us` is the serving process's own, for each of the `count` operations."""

    count: int
    per_s: float
    cpu_us: float
    p99_ms: float


def cpu_s(pid):
    return time.clock_gettime(~pid << 3 | 2)


def load(service, calls, seconds, connections, *, keyed=False, each=1):
    """Repeat `calls`, as (method, path, token, body). Each counts as `each` operations."""
    key = [uuid.uuid4().hex[:24]] * keyed
    rows = ([method, path, f"Bearer {token}", json.dumps(body), *key] for method, path, token, body in calls)
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(WRK_SCRIPT % ",".join(f"{{{json.dumps(row)[1:-1]}}}" for row in rows), file=script, flush=True)
        options = [
            "-t1",
            f"-c{connections}",
            f"-d{math.ceil(seconds)}s",
            "--timeout",
            "20s",
            "-s",
            script.name,
        ]
        before_s = cpu_s(service["pid"])
        report = subprocess.check_output(["wrk", *options, service["url"]], text=True)
        used_s = cpu_s(service["pid"]) - before_s
    replies, failed, duration_us, p99_us = map(float, report.splitlines()[-1].split())
    assert not failed, report
    count = int(replies) * each
    return Rate(count, count / duration_us * 1e6, used_s / count * 1e6, p99_us / 1000)


def race(title, rounds, contenders):
    """Print each contender's medians, and return its rate in each round. The first is the floor."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    floor = statistics.median(rate.per_s for rate in samples["floor"])
    print(f"\n{title:<32} a second   x floor   CPU us    p99 ms")
    for name, rates in samples.items():
        _, per_s, cpu_us, p99_ms = map(statistics.median, zip(*rates, strict=True))
        print(f"  {name:<30} {per_s:8,.0f} {per_s / floor:9.2f} {cpu_us:8.1f} {p99_ms:9.2f}")
    return {name: [rate.per_s for rate in rates] for name, rates in samples.items()}


def serve_bare(listener):
    async def answer(request):
        return web.Response(body=b"{}", content_type="application/json")

    app = web.Application()
    app.router.add_put("/v1/jobs/{id}/bid", answer)
    web.run_app(app, sock=listener, loop=uvloop.new_event_loop(), access_log=None, print=None)


@contextlib.contextmanager
def bare_service():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve_bare, args=(listener,))
        server.start()
        try:
            yield {"pid": server.pid, "url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        finally:
            server.kill()
            server.join()


def bids(seconds, rounds=3, jobs=100, connections=CONNECTIONS):
    """Every request changes the bid of one of the host's jobs. The bare handler gets the same requests."""
    with bare_service() as bare, running_cluster() as cluster:
        market, agent = cluster.user(balance=100_000), cluster.service("agent")
        token = market.token(f"host:{market.hosts()[0].name}", "1h")
        sleepers = [market.submit(["sleep", "3600"], bid=1) for _ in range(jobs)]
        for job in sleepers:
            job.wait(until="started")
        calls = [("PUT", f"/v1/jobs/{job.id}/bid", token, {"bid": bid}) for bid in (2, 3) for job in sleepers]
        contenders = {
            "floor": lambda: load(bare, calls, seconds, connections),
            "at the host": lambda: load(agent, calls, seconds, connections),
        }
        rates = race(f"Bids among {jobs} jobs", rounds, contenders)
        eventually(lambda: all(job.show().bid in (2, 3) for job in sleepers))
    return rates


def script_loop(cluster, seconds):
    """One client and one script for each transfer, on the cluster's own Redis, which syncs every write."""
    keys = ["floor:books", "floor:journal", "floor:ids"]
    with redis.Redis(unix_socket_path=str(cluster.home / REDIS_SOCKET)) as store:
        time.sleep(0.6)  # A rewrite of its file, which the round before may set off, would slow these syncs.
        eventually(lambda: not store.info("persistence")["aof_rewrite_in_progress"])
        assert store.config_get("appendfsync") == {"appendfsync": "always"}
        store.hset(keys[0], "payer", 10**9)
        script, pid = store.script_load(TRANSFER_SCRIPT), store.info()["process_id"]
        before_s, times = cpu_s(pid), [time.perf_counter()]
        while times[-1] - times[0] < seconds:
            assert store.evalsha(script, len(keys), *keys, "payer", "payee", 1, len(times)) > 0
            times.append(time.perf_counter())
        used_s = cpu_s(pid) - before_s
        store.delete(*keys)
    each = [after - before for before, after in itertools.pairwise(times)]
    p99_ms = statistics.quantiles(each, n=100)[-1] * 1000
    return Rate(len(each), len(each) / sum(each), used_s / len(each) * 1e6, p99_ms)


def transfers(seconds, rounds=3, batch=BATCH, connections=CONNECTIONS):
    """Accounts pay as many others, each call under its own key. All of them have an income meanwhile."""
    with running_cluster() as cluster:  # It ends with an audit.
        payers, payees = ([cluster.user() for _ in range(ACCOUNTS)] for _ in range(2))
        tokens, bank = [payer.token("bank", "1h") for payer in payers], cluster.service("bank")
        gifts = [{"to": payee.account, "credits": GIFT} for payee in payees]
        singles = [("POST", "/v1/transfers", *call) for call in zip(tokens, gifts, strict=True)]
        many = {"transfers": list(itertools.islice(itertools.cycle(gifts), batch))}
        batches = [("POST", "/v1/transfer-batches", token, many) for token in tokens]

        def made():
            """Incomes are equal, so only transfers widen the gap between payees and payers."""
            balances = {each.name: each.balance for each in cluster.client().accounts()}
            gap = sum(balances[a.account] - balances[b.account] for a, b in zip(payees, payers, strict=True))
            return round(gap / (2 * GIFT))

        def checked(calls, at_once, each):
            """wrk leaves one call unanswered on each connection, which the bank may yet see through."""
            rate = load(bank, calls, seconds, at_once, keyed=True, each=each)
            answered.append(rate.count)
            unanswered.append(at_once * each)
            assert sum(answered) <= made() - before <= sum(answered) + sum(unanswered)
            return rate

        before, answered, unanswered = made(), [], []
        contenders = {
            "floor": lambda: script_loop(cluster, seconds),
            "single": lambda: checked(singles, connections, 1),
            "batched": lambda: checked(batches, BATCH_CONNECTIONS, batch),
        }
        return race("Durable transfers", rounds, contenders)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bids", "transfers"])
    parser.add_argument("--seconds", type=int, default=2, help="of each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=100, help="on the host")
    parser.add_argument("--batch", type=int, default=BATCH, help="transfers in a batch")
    parser.add_argument("--connections", type=int, default=CONNECTIONS, help="for all but batches")
    args = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This needs wrk: apt install wrk.")
    if args.only != "transfers":
        bids(args.seconds, args.rounds, args.jobs, args.connections)
    if args.only != "bids":
        transfers(args.seconds, args.rounds, args.batch, args.connections)


if __name__ == "__main__":
    main()
