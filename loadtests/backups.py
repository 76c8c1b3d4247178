"""How long a backup takes with a long journal, and how long it keeps a transfer waiting.

python loadtests/backups.py [--transfers N]
"""

import argparse
import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tycoon
from harness import running_cluster

CALLERS = 64


async def transfer_many(home, to, count):
    async def keep_giving():
        for _ in range(count // CALLERS):
            await market.transfer(to, 0.000001)

    async with tycoon.AsyncClient(home=home) as market:
        await asyncio.gather(*(keep_giving() for _ in range(CALLERS)))


def timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transfers", type=int, default=100_000)
    count = parser.parse_args().transfers
    with running_cluster("--cpus", "1") as cluster, ThreadPoolExecutor(1) as pool:
        other, path, waits = cluster.user().account, cluster.home / "lab.zip", []
        asyncio.run(transfer_many(cluster.home, other, count))
        backup = pool.submit(timed, cluster.cli, "backup", path)
        while not backup.done():
            waits.append(timed(cluster.client().transfer, other, 0.000001))
        print(f"{cluster.client().audit().entries:,} entries: a backup of {path.stat().st_size >> 20} MiB")
        print(f"took {backup.result():.1f} s, and the slowest transfer meanwhile {max(waits):.2f} s;")
        print(f"a restore took {timed(cluster.guest().cli, 'restore', path, '--port', '0'):.1f} s.")


if __name__ == "__main__":
    main()
