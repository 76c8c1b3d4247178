"""Turns on a real card: two PyTorch training loops under the agent's own code, beside plain time slicing.

python loadtests/gpu.py [--driver NAME] [--seconds S]

Needs a free card, PyTorch, msgspec and nvidia-ml-py. A share is a job's part of the steps that the card
finished, by the card's own clock. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "core"))
sys.path.insert(0, str(Path(__file__).parent.parent / "hostagent"))
from tycoon_hostagent import nvml
from tycoon_hostagent.drivers import DRIVERS, open_driver
from tycoon_hostagent.gpu import Gpus, discover

MAX_ERROR_POINTS = 5
MIN_THROUGHPUT = 0.9
LIMIT_BYTES = 6 << 30
QUEUES = {"short": 1, "deep": 50}
"""Steps launched between waits for the card."""
ROUNDS = [("bids 1:1", (1, 1)), ("bids 1:3", (1, 3)), ("changed live to 3:1", (3, 1))]
SETTLE_S = 1


class Bench:
    def __init__(self, driver, offer):
        self.driver, self.uuids = driver, [offer.uuid]
        self.gpus = Gpus(driver, [offer])

    @contextlib.asynccontextmanager
    async def training(self, slot, sync_every=1):
        entries = "".join(f"echo 0 > '{path}' && " for path in self.driver.create(slot))
        marks = {b"BENCH_SLOT": slot.encode()}
        program = [sys.executable, Path(__file__).with_name("gpu_training.py"), f"--sync-every={sync_every}"]
        process = await asyncio.create_subprocess_exec(
            *["sh", "-c", f'{entries}exec "$@"', "sh", *program],
            env={**os.environb, **marks, **self.gpus.environment(self.uuids)},
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            if not await process.stdout.readline():
                raise RuntimeError("The training loop did not start.")
            self.driver.adopt(slot, marks, process.pid, None)
            yield process
        finally:
            self.gpus.release(slot)
            if process.returncode is None:
                process.kill()
            await process.wait()
            self.driver.remove(slot)

    async def window(self, slots, seconds):
        """Its start and end, and the part of it for which the first job was paused."""
        await asyncio.sleep(SETTLE_S)
        self.gpus.meter(slots[0])
        start = time.monotonic()
        await asyncio.sleep(seconds)
        return start, time.monotonic(), self.gpus.meter(slots[0]).paused_s / seconds

    async def compare(self, queue, seconds):
        slots = [f"{queue}-a", f"{queue}-b"]
        async with self.training(slots[0], QUEUES[queue]) as a, self.training(slots[1], QUEUES[queue]) as b:
            windows = [("plain time slicing", (1, 1), await self.window(slots, seconds / 3))]
            for slot in slots:
                self.gpus.admit(slot, self.uuids, LIMIT_BYTES)
            for label, bids in ROUNDS:
                for slot, bid in zip(slots, bids, strict=True):
                    self.gpus.set_bid(slot, bid * 1e6, False)
                windows.append((label, bids, await self.window(slots, seconds)))
            self.gpus.close()
            for process in (a, b):
                process.send_signal(signal.SIGTERM)
            finished = [json.loads((await process.communicate())[0]) for process in (a, b)]
        return report(queue, windows, finished)

    async def check_watch(self):
        async with self.training("watched") as process:
            stranger = await soon(lambda: process.pid in [s.pid for s in self.gpus.states()[0].strangers])
            self.gpus.admit("watched", self.uuids, LIMIT_BYTES)
            await asyncio.sleep(3)
            use = self.gpus.meter("watched")
            alone = not (
                use.paused_s or use.owed_micros or use.over_memory or self.gpus.states()[0].strangers
            )
            self.gpus.admit("watched", self.uuids, use.mem_bytes // 2)
            over = await soon(lambda: self.gpus.meter("watched").over_memory)
        checks = {
            "a process outside the broker is a stranger": stranger,
            "a lone job is no stranger, is never paused and pays nothing": alone,
            f"a job of {use.mem_bytes >> 20} MiB is over a limit of half that": over,
        }
        for label, held in checks.items():
            print(f"{label}: {'ok' if held else 'MISSED'}")
        return all(checks.values())


async def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return condition()


def report(queue, windows, finished):
    plain, met = None, True
    for label, bids, (start, end, paused) in windows:
        rates = [sum(start <= at < end for at in steps) / (end - start) for steps in finished]
        due, got = 100 * bids[0] / sum(bids), 100 * rates[0] / sum(rates)
        plain = plain or sum(rates)
        held = abs(got - due) <= MAX_ERROR_POINTS and sum(rates) >= MIN_THROUGHPUT * plain
        met &= held
        print(
            f"{queue:<6} {label:<20} {due:5.1f} {got:5.1f} {paused:7.0%} {sum(rates):8.1f}"
            f" {sum(rates) / plain:9.1%}  {'ok' if held else 'MISSED'}",
            flush=True,
        )
    return met


async def main(options):
    if not (offers := discover()):
        sys.exit("NVML shows no card.")
    driver, _ = open_driver(options.driver, f"tycoon-bench-{os.getpid()}", [], os.cpu_count(), cards=True)
    bench = Bench(driver, offers[0])
    print(f"{offers[0].name}, driver {nvml.driver_version()}, paused by {driver.name}")
    print("queue  round                  due   got  paused  steps/s  of plain  (shares are the first job's)")
    turns = asyncio.create_task(bench.gpus.run())
    try:
        met = [await bench.compare(queue, options.seconds) for queue in QUEUES]
        return all([*met, await bench.check_watch()])
    finally:
        turns.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await turns
        driver.close()


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--driver", choices=["auto", *DRIVERS], default="auto")
    arguments.add_argument("--seconds", type=float, default=24, help="length of each round")
    sys.exit(not asyncio.run(main(arguments.parse_args())))
