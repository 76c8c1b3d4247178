"""One account's latency while another floods a service, or stops reading logs.

python loadtests/flood.py [--seconds S] [--connections N] [--only WORD]

Each flood comes from a process of its own, lasts --seconds, and goes to a cluster that this script starts on
loopback. Meanwhile the other account changes a bid at the broker and reads its balance at the bank.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import re
import resource
import socket
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import eventually, running_cluster

WAITING_JOBS = 2000
JOURNAL_ENTRIES = 3000
LOG_BYTES = 64 << 20
LEAD_S = 1


def request(line, token, body=b""):
    head = f"{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}\r\n"
    return f"{head}\r\n".encode() + body


async def repeat(port, data, statuses):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        while True:
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
            statuses[int(head[9:12])] += 1


async def stall(port, data, statuses):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", port))
        connection.sendall(data)
        await asyncio.Event().wait()


def flood(manner, port, data, connections, seconds):
    """How often each status came back."""

    async def run():
        statuses = Counter()
        callers = [asyncio.create_task(manner(port, data, statuses)) for _ in range(connections)]
        await asyncio.sleep(seconds)
        for caller in callers:
            caller.cancel()
        await asyncio.gather(*callers, return_exceptions=True)
        return statuses

    return uvloop.run(run())


def sample(call, seconds):
    """Milliseconds, for a call every 10 ms."""
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(times) < 2:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
        time.sleep(0.01)
    return times


def peak_mib(pid):
    """Since the last time that it was read."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak


def floods(cluster, many):
    """Each one's service, manner, request and connections."""
    rival = cluster.user(balance=1000)
    loud = rival.submit(["sh", "-c", f"head -c {LOG_BYTES} /dev/zero; exec sleep 3600"])
    for _ in range(WAITING_JOBS):
        rival.submit(["true"], after=[loud.id], env={})
    for _ in range(JOURNAL_ENTRIES):
        rival.transfer(cluster.client().account, 0.001)
    eventually(lambda: len(loud.logs()) == LOG_BYTES, 60)
    token, at_bank = rival.token("broker", "1h"), rival.token("bank", "1h")
    forged = ("A" if token[0] != "A" else "B") + token[1:]
    gift = b'{"to": "%s", "credits": 0.000001}' % cluster.client().account.encode()
    junk = b'{"command": [%s]}' % (b'"",' * (15 << 20))
    return {
        "none": ("broker", stall, b"", 0),
        "show a job": ("broker", repeat, request(f"GET /v1/jobs/{loud.id}", token), many),
        "list 2,000 jobs": ("broker", repeat, request("GET /v1/jobs?limit=10000", token), many // 10),
        "forged tokens": ("broker", repeat, request("GET /v1/hosts", forged), many),
        "45 MiB bodies": ("broker", repeat, request("POST /v1/jobs", token, junk), 8),
        "silent connections": ("broker", stall, b"", many * 10),
        "stalled log readers": ("broker", stall, request(f"GET /v1/jobs/{loud.id}/logs", token), many),
        "none, at the bank": ("bank", stall, b"", 0),
        "audits": ("bank", repeat, request("GET /v1/audit", at_bank), many // 10),
        "transfers": ("bank", repeat, request("POST /v1/transfers", at_bank, gift), many),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--connections", type=int, default=500)
    parser.add_argument("--only", default="", help="floods with this word in their name")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with running_cluster("--cpus", "1") as cluster:
        user = cluster.user()
        job = user.submit(["sleep", "3600"])
        job.wait(until="started")
        calls = {"broker": lambda: job.set_bid(1), "bank": user.balance}
        print(f"{'flood':<20}  from  median ms   p99 ms  peak MiB  the flood's replies a second")
        for name, (service, manner, data, connections) in floods(cluster, args.connections).items():
            if args.only not in name:
                continue
            target, seconds = cluster.service(service), args.seconds + LEAD_S
            peak_mib(target["pid"])
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as flooder:
                flooding = flooder.submit(
                    flood, manner, urlsplit(target["url"]).port, data, connections, seconds
                )
                time.sleep(LEAD_S)
                times = sample(calls[service], args.seconds)
                rates = ", ".join(f"{n / seconds:,.1f} x {status}" for status, n in flooding.result().items())
            median, p99 = statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
            print(
                f"{name:<20} {connections:5} {median:10.1f} {p99:8.1f} {peak_mib(target['pid']):9}  {rates}"
            )
            sample(calls[service], LEAD_S)


if __name__ == "__main__":
    main()
