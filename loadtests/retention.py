"""Redis's memory under steady churn, and the audit of a long journal before and after it is pruned.

python loadtests/retention.py [--seconds S] [--entries N]
"""

import argparse
import asyncio
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import running_cluster
from keeping import Books
from tycoon.home import Home
from tycoon_cli.cluster import settings
from tycoon_core.messages.settlement import Claim, VoucherRequest

_JOBS_A_SECOND = 20
_SAMPLES = 6
_CLAIMS_A_JOB = 100


def redis_url(cluster):
    return f"unix://{cluster.home / settings.REDIS_SOCKET}"


def used_mib(cluster):
    """Without the idempotency keys, which are kept for longer than a run lasts."""
    with redis.Redis.from_url(redis_url(cluster)) as server:
        used = server.info("memory")["used_memory"]
        keys = sum(server.memory_usage(key, samples=0) or 0 for key in server.keys("tycoon:*:once*"))
        return (used - keys) / 2**20


def churn(keep, seconds):
    """Every tenth job is an array that fails, and each comes with a transfer."""
    with running_cluster("--keep-records", keep, "--keep-journal", keep) as cluster:
        market, other, total = cluster.client(), cluster.user(), seconds * _JOBS_A_SECOND
        samples, started = [], time.monotonic()
        for count in range(1, total + 1):
            market.submit(["false"], array=None if count % 10 else range(5), inherit_env=False).wait()
            market.transfer(other.account, 0.001)
            time.sleep(max(0, started + count / _JOBS_A_SECOND - time.monotonic()))
            if not count % (total // _SAMPLES):
                samples.append(f"{used_mib(cluster):.2f}")
        print(f"Kept {keep}: Redis's MiB after every {total // _SAMPLES:,} jobs: {', '.join(samples)}")


async def fill_journal(cluster, entries):
    """With the bank's own code and key, while it is down. Claims are what a busy journal mostly holds."""
    local = settings.load(Home(cluster.home))
    bank, host = Books(redis_url(cluster), 0), local.audience("agent")
    bank.cluster, bank.key = local.cluster, local.key("bank")
    async with bank:
        job = 0
        while bank.journal.length < entries:
            job += 1
            request = VoucherRequest(f"{job:032x}", local.admin, host, _CLAIMS_A_JOB)
            bank.ledger.issue_voucher(request, now := time.time())
            for micros in range(1, _CLAIMS_A_JOB + 1):
                bank.ledger.settle(host, Claim(request.id, {job: micros}, micros == _CLAIMS_A_JOB), now)
            bank.journal.save()
            if not job % 10:
                await bank.store.commit()
        await bank.store.commit()


def beside_balances(label, client, work):
    """Time `work`, and the calls that another client makes meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        started, waits_ms = time.perf_counter(), []
        done = pool.submit(lambda: (work(), time.perf_counter() - started))
        while not (waits_ms and done.done()):
            asked = time.perf_counter()
            client.balance()
            waits_ms.append((time.perf_counter() - asked) * 1e3)
            time.sleep(0.01)
    result, took_s = done.result()
    print(
        f"{label}: {took_s * 1e3:,.0f} ms; `balance` meanwhile: "
        f"median {statistics.median(waits_ms):.1f} ms, worst {max(waits_ms):.0f} ms"
    )
    return result


def audit(entries):
    with running_cluster() as cluster:
        market, other, before = cluster.client(), cluster.user(), used_mib(cluster)
        cluster.kill("bank")
        asyncio.run(fill_journal(cluster, entries))
        cluster.cli("up")
        report = beside_balances("Audit without a checkpoint", other, market.audit)
        each = (used_mib(cluster) - before) * 2**20 / report.entries
        print(f"  {report.replayed:,} entries replayed, which take {each:.0f} bytes each in Redis")
        assert report.ok
        assert beside_balances("The same audit again", other, market.audit).ok
        cluster.cli("down")
        cluster.cli("up", "--keep-journal", "1s")

        def pruned():
            with redis.Redis.from_url(redis_url(cluster)) as server:
                (journal,) = server.keys("tycoon:*:bank:journal")
                while server.llen(journal):
                    time.sleep(0.1)

        beside_balances("Pruning them all", other, pruned)
        report = beside_balances("Audit from the checkpoint", other, market.audit)
        print(f"  {report.replayed:,} entries replayed; Redis holds {used_mib(cluster):.1f} MiB")
        assert report.ok


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of churn, with and without retention")
    parser.add_argument("--entries", type=int, default=1_000_000)
    args = parser.parse_args()
    for keep in ("forever", "10s") if args.seconds else ():
        churn(keep, args.seconds)
    if args.entries:
        audit(args.entries)
