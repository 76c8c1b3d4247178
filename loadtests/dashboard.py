"""The dashboard in a real browser: how soon a bid moves the chart, and what a large cluster costs.

    python loadtests/dashboard.py [--hosts 1000 --jobs 10000] [--report-s 1] [--rounds 20]
    python loadtests/dashboard.py --picture docs/dashboard.png

Bids go to a real job on a real agent. The other hosts are stand-ins that speak the real protocol and report
every --report-s, as agents do each second. The viewer owns every job on them.
"""

import argparse
import asyncio
import contextlib
import getpass
import itertools
import multiprocessing
import random
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import browser
import cycle
import lab
from harness import BUSY, eventually, running_cluster
from tycoon_core import market, routes, tokens
from tycoon_core.messages import link
from tycoon_core.messages.cards import CardOffer, CardState
from tycoon_core.service.channel import Channel

SEEN = f"""([least, most]) => {{
    const part = ({browser.OWN_PART})(document.querySelector("#hosts-list canvas"));
    return least < part && part < most && Date.now();
}}"""
WORK = {
    "alice": ["train-unet", "ablation", "eval-sweep", "embed-corpus"],
    "bob": ["align-reads", "call-variants"],
    "carol": ["md-run", "docking"],
    "dave": ["finetune", "tokenize"],
    "erin": ["climate-run", "regrid"],
}


PAUSED = multiprocessing.RawValue("b")


@contextlib.contextmanager
def paused():
    """The stand-ins' reports, which would only slow the setting up and the clearing away."""
    PAUSED.value = True
    try:
        yield
    finally:
        PAUSED.value = False


def at_once(call, items):
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(call, items))


def share_cards(host, message):
    """Fills in the reports as a host with cards would, and returns their condition."""
    states, reports = [], {report.key: report.status for report in message.reports}
    for card in {card for terms in host.terms.values() for card in terms.cards}:
        holders = [reports[key] for key, terms in host.terms.items() if card in terms.cards]
        price, shares = market.clear(1, [each.funded_micros for each in holders], [1] * len(holders))
        for status, share in zip(holders, shares, strict=True):
            status.paid_gpus = status.measured_gpus = share
        states.append(CardState(card, busy=1, price_micros=price))
    return link.Condition(states)


async def stand_in(http, own_url, every_s, session, name, labels, cards):
    host = lab.Host(name, 32)
    host.now, url = time.time, session.urls[tokens.BROKER] + routes.LINK_PATH
    headers = session.authorization(tokens.BROKER)
    async with http.ws_connect(url, headers=headers, protocols=[link.PROTOCOL]) as websocket:
        channel = Channel(websocket, link.FromBroker)

        def report(seconds=0):
            if (condition := share_cards(host, reports := host.run(seconds))).cards:
                channel.send(condition)
            channel.send(reports)

        def receive(message):
            host.send(message)
            host.sent.clear()
            while host.stopping:
                channel.send(host.end(min(host.stopping), "cancelled"))

        async def keep_reporting():
            await asyncio.sleep(random.random() * every_s)
            while True:
                await asyncio.sleep(every_s)
                if host.terms and not PAUSED.value:
                    report(every_s)

        offered = [CardOffer(f"{name}-{at}", at, "H100", 80 << 30) for at in range(cards)]
        offer = link.Offer("once", own_url, "none", 32, 256 << 30, labels, cards=offered)
        channel.send(link.Hello(offer, []))
        await asyncio.gather(channel.run(receive), keep_reporting())


@contextlib.contextmanager
def stand_ins(cluster, count, with_cards, every_s=1):
    members = list(itertools.islice(cycle.join(cluster, count + 2), count))  # It rounds the count.

    deaf = socket.socket()  # Stand-ins have no routes, so their address is a port that refuses.
    deaf.bind(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{deaf.getsockname()[1]}"

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(
                *(
                    stand_in(http, url, every_s, *member, 2 * (at < with_cards))
                    for at, member in enumerate(members)
                )
            )

    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(run()))
    process.start()
    try:
        eventually(lambda: len(cluster.client().hosts()) > count, 120, 0.5)
        yield
    finally:
        admin = cluster.client()
        with paused():
            while process.is_alive() and (jobs := admin.jobs(everyone=True, finished=0)):
                at_once(lambda job: admin.cancel(job.id, wait=False), jobs)
        process.kill()
        deaf.close()


def cores_of(pid, seconds=10):
    before = time.clock_gettime(~pid << 3 | 2)
    time.sleep(seconds)
    return (time.clock_gettime(~pid << 3 | 2) - before) / seconds


def measure(cluster, chromium, options):
    viewer, rival, draw = cluster.user(income=1e6), cluster.user(income=1e6), random.Random(0)
    head = next(host.name for host in viewer.hosts() if "kind" not in host.labels)
    with paused():
        size = {"cpus": 4, "require": "kind", "bid": 15}
        at_once(lambda at: viewer.submit(["true"], name=f"job-{at}", **size), range(options.jobs))
    time.sleep(options.report_s * 2)
    job = viewer.submit(BUSY, require="!kind", bid=10)
    rival.submit(BUSY, require="!kind", bid=30).wait(until="started")
    broker, page = (
        cluster.service("broker")["pid"],
        chromium.new_page(viewport={"width": 1440, "height": 900}),
    )
    page.set_default_timeout(120_000)
    print(f"broker, no page          {cores_of(broker):.3f} cores")
    address, start = browser.link(cluster, viewer.account), time.monotonic()
    page.goto(f"{address}&job={job.id}")
    page.locator("#hosts-list canvas").first.wait_for()
    print(f"first chart              {time.monotonic() - start:.2f} s")
    if options.jobs:
        page.locator("#jobs-pages").get_by_text(f"of {options.jobs + 1:,}").wait_for(timeout=300_000)
        print(f"every host and job       {time.monotonic() - start:.2f} s")
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")

    def metric(name):
        return next(
            each["value"] for each in tools.send("Performance.getMetrics")["metrics"] if each["name"] == name
        )

    before = metric("ThreadTime")
    print(f"broker, one page         {cores_of(broker):.3f} cores")
    print(f"page's own thread        {(metric('ThreadTime') - before) / 10:.3f} cores")
    print(f"page's heap              {metric('JSHeapUsedSize') / 2**20:.0f} MiB")
    page.fill("#hosts-filter", f"host={head}")
    times = []
    for at in range(options.rounds):
        rate, bounds = [(90, [0.65, 0.85]), (10, [0.15, 0.35])][at % 2]
        time.sleep(draw.uniform(0.5, 1))
        page.fill("#bid-rate", str(rate))
        start = time.time()
        page.press("#bid-rate", "Enter")
        times.append(page.wait_for_function(SEEN, arg=bounds, polling=20).json_value() / 1000 - start)
    print(f"Enter to the moved chart median {statistics.median(times):.2f} s, most {max(times):.2f} s")


def take_picture(cluster, chromium, path):
    admin, draw, jobs = cluster.client(), random.Random(3), []
    for name in WORK:
        admin.add_account(name, unix_user=getpass.getuser())
    admin.add_team("vision", members=["alice", "dave"], weight=2, min={"gpus": 2})
    admin.add_team("biology", members=["bob", "carol"], max={"cpus": 400})

    names = {owner: itertools.cycle(each) for owner, each in WORK.items()}

    def submit(owner, host, **size):
        name, bid = next(names[owner]), round(draw.uniform(20, 90))
        jobs.append(
            cluster.client(owner).submit(["true"], name=name, bid=bid, require=f"host={host}", **size)
        )

    for at in range(8):
        for owner in dict.fromkeys(["alice"] * (at < 4) + draw.sample(list(WORK)[1:], 2 - at // 7)):
            submit(owner, f"node{at}", cpus=16, **{"gpu_mem": "30G"} if at < 3 else {})
    head, alice = (
        next(host.name for host in admin.hosts() if "kind" not in host.labels),
        cluster.client("alice"),
    )
    epochs = "for n in $(seq 4); do echo epoch $n/40 loss 0.$((900 - n * 137)); done; while :; do :; done"
    own = alice.submit(["sh", "-c", epochs], name="fit-baseline", require=f"host={head}", bid=10)
    cluster.client("bob").submit(BUSY, name="index-genome", require=f"host={head}", bid=20)
    alice.submit(["true"], name="make-figures", after=own)
    page = chromium.new_page(viewport={"width": 1440, "height": 860})
    page.goto(f"{browser.link(cluster, 'alice')}&job={own.id}")
    page.select_option("#hosts-order", "price")
    for step in range(24):
        page.wait_for_timeout(1000)
        for job in draw.sample(jobs, 2):
            job.set_bid(round(draw.uniform(15, 140)))
        if step % 8 == 4:
            own.set_bid(10 + 2 * step)
        if step in (7, 12):
            submit("erin", f"node{step % 4 + 1 + 2 * (step == 12)}", cpus=16)
    page.select_option("#hosts-order", "name")
    page.fill("#bid-rate", "120")
    page.wait_for_timeout(1500)
    page.screenshot(path=path)
    return page


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=0)
    parser.add_argument("--report-s", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--picture", metavar="FILE", help="save a picture of a small, busy cluster instead")
    options = parser.parse_args()
    count, with_cards = (8, 3) if options.picture else (options.hosts, options.hosts // 4)
    with (
        running_cluster("--cpus", "1") as cluster,
        stand_ins(cluster, count, with_cards, options.report_s),
        browser.chromium() as chromium,
    ):
        if options.picture:
            take_picture(cluster, chromium, options.picture)
        else:
            measure(cluster, chromium, options)


if __name__ == "__main__":
    main()
