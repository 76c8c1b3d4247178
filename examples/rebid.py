"""Two jobs want the whole host, and one of them raises its bid. Run `tycoon up` first."""

import contextlib
import time

import tycoon


def report(title: str, *jobs: tycoon.Job) -> None:
    time.sleep(2)  # The measured share is an average over the last moments.
    print(title)
    for info in (job.show() for job in jobs):
        print(
            f"  {info.name:<7} bids {info.bid:3.0f} credits/h, buys {info.paid_cores:.2f} cores"
            f" and gets {info.measured_cores:.2f}"
        )


with tycoon.Client() as market, contextlib.ExitStack() as on_exit:
    cores = max(host.cores for host in market.hosts())
    busy = ["sh", "-c", "while :; do :; done & " * cores + "wait"]

    steady = market.submit(busy, name="steady", cpus=cores, bid=10, time="1m")
    on_exit.callback(steady.cancel)
    hurried = market.submit(busy, name="hurried", cpus=cores, bid=10, time="1m")
    on_exit.callback(hurried.cancel)
    report("Equal bids:", steady, hurried)

    hurried.set_bid(40)
    report("After hurried.set_bid(40):", steady, hurried)
