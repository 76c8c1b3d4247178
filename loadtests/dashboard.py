"""The dashboard in a real browser: how soon a bid moves the chart, and what a large cluster costs.

    python loadtests/dashboard.py [--hosts 1000 --jobs 10000] [--report-s 1] [--rounds 20]
    python loadtests/dashboard.py --picture docs/dashboard.png

Bids go to a real job on a real agent. The other hosts are stand-ins that speak the real protocol and report
every --report-s, as agents do each second. The viewer owns every job on them.
"""

import argparse
import getpass
import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import browser
from harness import BUSY, running_cluster
from stand_ins import stand_ins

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


def cores_of(pid, seconds=10):
    before = time.clock_gettime(~pid << 3 | 2)
    time.sleep(seconds)
    return (time.clock_gettime(~pid << 3 | 2) - before) / seconds


def measure(cluster, chromium, options):
    viewer, rival, draw = cluster.user(income=1e6), cluster.user(income=1e6), random.Random(0)
    head = next(host.name for host in viewer.hosts() if "kind" not in host.labels)
    size = {"cpus": 4, "require": "kind", "bid": 15}
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda at: viewer.submit(["train"], name=f"job-{at}", **size), range(options.jobs)))
    time.sleep(options.report_s * 2)
    job = viewer.submit(BUSY, require="!kind", bid=10)
    rival.submit(BUSY, require="!kind", bid=30).wait(until="started")
    broker = cluster.service("broker")["pid"]
    page = chromium.new_page(viewport={"width": 1440, "height": 900})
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
            cluster.client(owner).submit(["train"], name=name, bid=bid, require=f"host={host}", **size)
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
        stand_ins(cluster, count, with_cards=with_cards, report_s=options.report_s),
        browser.chromium() as chromium,
    ):
        if options.picture:
            take_picture(cluster, chromium, options.picture)
        else:
            measure(cluster, chromium, options)


if __name__ == "__main__":
    main()
