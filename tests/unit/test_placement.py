"""Where the broker sends a job, and how little work it repeats to decide that."""

import contextlib
import random
from collections import Counter

import msgspec
import pytest

from lab import GIB, Lab, scanning
from tycoon_core.errors import Forbidden, InvalidInput, TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.hosts import HostChange
from tycoon_core.messages.specs import BidRequest
from tycoon_core.money import MICROS


@pytest.fixture
def lab():
    return Lab()


def busy(lab, name, *bids, **offered):
    """A host with a one-core job at each of these bids."""
    host = lab.connect(name, **offered)
    for bid in bids:
        lab.submit(bid=bid, require=f"host={name}")
    lab.run()
    return host


def change(lab, host, **settings):
    lab.roster.on_change(host, HostChange(**settings))
    lab.store.sync()


def work(lab):
    return msgspec.structs.replace(lab.life.queue.counts)


def test_job_goes_where_its_bid_buys_most_then_cheapest_then_least_busy(lab):
    for name, cores, bids in [
        ("a", 1, [9]),
        ("b", 1, [1]),
        ("c", 2, [1, 1]),
        ("d", 2, [1]),
        ("e", 4, [1, 1]),
    ]:
        busy(lab, name, *bids, cores=cores)
    lab.connect("f", cores=4)
    for choice, bid, best in [("a,b", 1, "b"), ("c,d", 99, "d"), ("e,f", 1, "f")]:
        assert lab.submit(bid=bid, require=f"host in ({choice})").record.host == best


def test_burst_of_jobs_evens_out_prices_over_hosts_of_unequal_size(lab):
    hosts = [lab.connect(name, cores=cores) for name, cores in {"a": 2, "b": 2, "c": 4}.items()]
    for _ in range(16):
        lab.submit(bid=5)
    assert [host.run().price_micros for host in hosts] == [10 * MICROS] * 3


def test_highest_bid_is_placed_first_and_then_the_oldest(lab):
    for bid, cpus in [(1, 1), (5, 1), (5, 2), (5, 1), (9, 1)]:
        lab.submit(bid=bid, cpus=cpus)
    assert lab.connect("a", cores=16).assigned == [5, 2, 3, 4, 1]


def test_jobs_wait_rather_than_thrash_and_start_when_there_is_room(lab):
    host = lab.connect("a")
    jobs = [lab.submit(bid=5) for _ in range(30)]
    assert len(host.assigned) == 20
    lab.end(jobs[0])
    assert host.assigned[20:] == [21]


def test_outbid_job_starts_at_the_bid_that_why_names_and_not_far_below_it(lab):
    busy(lab, "a", 100)
    job = lab.submit(bid=1)
    advice = lab.why(job)
    lab.broker.on_bid(job, BidRequest(bid=advice.bid * 0.95))
    assert not job.attempts
    lab.broker.on_bid(job, BidRequest(bid=advice.bid))
    assert (job.record.host, advice.urgency) == ("a", "normal")


def test_job_that_no_host_could_run_is_refused_with_the_nearest_miss(lab):
    lab.connect("cores", cores=16, labels={"rack": "r1"})
    lab.connect("memory", cores=2, mem_gib=64)
    assert lab.submit(mem_bytes=32 * GIB).record.host == "memory"
    with pytest.raises(InvalidInput, match="nearest miss: cores has 16 cores, and the job asks for 17"):
        lab.submit(cpus=17)
    with pytest.raises(
        InvalidInput, match=r"cores has rack=r1, and the job needs rack=r2\..*2 failing rack=r2"
    ):
        lab.submit(cpus=8, require="rack=r2")


def test_preferred_host_wins_until_it_is_dearer_than_its_weight(lab):
    lab.connect("plain")
    busy(lab, "fast", 1, labels={"disk": "ssd"})
    assert lab.submit(bid=4, prefer="10:disk=ssd").record.host == "plain"
    lab.end(lab.jobs[2])
    assert lab.submit(bid=4, prefer="50:disk=ssd").record.host == "fast"


def test_dedicated_host_takes_only_allowed_jobs_that_tolerate_it(lab):
    busy(lab, "open", 5)
    lab.connect("own", dedicated="vision", allowed=["ada"])
    assert lab.submit().record.host == "open"
    with pytest.raises(Forbidden, match="bob may not use"):
        lab.submit("bob", tolerate="vision")
    with pytest.raises(InvalidInput, match="lacks --tolerate vision"):
        lab.submit(require="host=own,dedicated")
    assert lab.submit(tolerate="Vision").record.host == "own"
    change(lab, "own", dedicated="")
    assert lab.submit("bob", require="host=own").record.host == "own"


def test_array_keeps_to_its_spread_limit_as_tasks_come_and_go(lab):
    for index in range(6):
        lab.connect(f"h{index}", cores=2, labels={"rack": f"r{index % 2}"} if index < 5 else {})
    job = lab.submit(array="1-20", spread="rack=2")
    while not job.finished:
        racks = Counter(lab.life.books.hosts[each.host].labels["rack"] for each in job.attempts.values())
        assert max(racks.values()) <= 2
        assert racks.total() == min(4, job.tasks.unfinished)
        lab.end(job)


def test_plain_jobs_of_one_name_spread_and_why_says_so(lab):
    lab.connect("a", cores=8)
    lab.connect("b", cores=8)
    jobs = [lab.submit(name=name, spread="host") for name in ("web", "web", "web", "db")]
    assert [job.record.host for job in jobs] == ["a", "b", None, "a"]
    assert lab.view(jobs[2]).reason == "spread_limit"
    assert [(each.code, each.hosts) for each in lab.why(jobs[2]).obstacles] == [("spread", 2)]


def test_host_that_can_never_match_is_not_looked_at_until_its_capabilities_change(lab):
    busy(lab, "gpu", 1000, labels={"gpu": "yes"})
    other = busy(lab, "cpu", 1, 1, 1)
    waiting = lab.submit(bid=1, require="gpu")
    before = work(lab)
    for key in list(other.terms):
        lab.hear(other, other.end(key))
    after = work(lab)
    assert (after.matched, after.examined) == (before.matched, before.examined)
    assert after.skipped_mismatch == before.skipped_mismatch + 3
    change(lab, "cpu", labels={"gpu": "now"})
    assert (waiting.record.host, work(lab).matched) == ("cpu", after.matched + 1)


def test_full_host_is_looked_at_again_only_when_a_bid_there_falls(lab):
    busy(lab, "a", 1000)
    rival, waiting = lab.jobs[1], lab.submit(bid=1)
    before = work(lab)
    lab.broker.on_bid(rival, BidRequest(bid=2000))
    lab.run()
    lab.broker.on_standings()
    assert (work(lab).examined, work(lab).skipped_blocked) == (before.examined, before.skipped_blocked + 1)
    lab.broker.on_bid(rival, BidRequest(bid=2))
    lab.run()
    assert waiting.record.host == "a"


def test_draining_host_is_not_looked_at_until_it_opens(lab):
    busy(lab, "a", 1, 1)
    change(lab, "a", draining=True)
    waiting, before = lab.submit(), work(lab)
    lab.end(lab.jobs[1])
    assert (work(lab).examined, lab.view(waiting).reason) == (before.examined, "no_host")
    change(lab, "a", draining=False)
    assert waiting.record.host == "a"


def test_host_at_the_spread_limit_is_not_looked_at_until_its_crowd_thins(lab):
    busy(lab, "a", 1, 1, cores=8)
    first, second = (lab.submit(name="web", spread="host") for _ in range(2))
    before = work(lab)
    lab.end(lab.jobs[1])
    assert work(lab).examined == before.examined
    lab.end(first)
    assert second.record.host == "a"


def _random_history(seed):
    """Every assignment that a run of random events leads to."""
    rng, lab, sent = random.Random(seed), Lab(), []

    def join(name):
        labels = {"rack": f"r{rng.randrange(3)}", "speed": str(rng.randrange(4))}
        if old := lab.hosts.get(name):
            sent.extend(old.of(link.Assign))
        lab.connect(
            name,
            cores=rng.choice([1, 2, 4]),
            labels=labels,
            mem_gib=8,
            gpus=rng.choice([[], [16], [16, 40]]),
            epoch=str(rng.random()),
        )

    def submit():
        lab.submit(
            **rng.choice([{"bid": 0}, {"bid": 1}, {"bid": 30}, {"bid": 900}, {"urgency": "low"}, {}]),
            cpus=rng.choice([0.5, 1, 2]),
            require=rng.choice(["", "", "rack=r0", "speed>1", "rack notin (r1)"]),
            prefer=rng.choice(["", "40:speed>=2"]),
            spread=rng.choice(["", "", "rack=2"]),
            **rng.choice([{}, {}, {}, {"array": "1-30"}, {"array": "1-9%2"}, {"nodes": 2}]),
            **rng.choice(
                [
                    {},
                    {},
                    {},
                    {"mem_bytes": 5 * GIB},
                    {"gpus": 1},
                    {"gpu_mem_bytes": 10 * GIB, "preemptible": True},
                ]
            ),
            retries=rng.randrange(2),
        )

    def end():
        if running := [job for job in lab.life.placed.values() if job.hosts.keys() <= lab.life.links.keys()]:
            lab.end(rng.choice(running), rng.choice(["succeeded", "failed"]))

    def rebid():
        if live := [job for job in lab.jobs.values() if not job.finished]:
            lab.broker.on_bid(rng.choice(live), BidRequest(bid=10 ** rng.uniform(-1, 3)))

    def repace():
        lab.standing.balance_micros = rng.randrange(1800, 4000) * MICROS
        lab.broker.on_standings()

    def host():
        return f"h{rng.randrange(6)}"

    events = [
        *[submit, end, end, lab.run] * 3,
        rebid,
        repace,
        lambda: join(host()),
        lambda: lab.tick(400),
        lambda: lab.roster.on_disconnect(name := host(), lab.hosts[name]),
        lambda: change(lab, host(), draining=rng.random() < 0.4),
        *[lambda: change(lab, host(), labels={"rack": rng.choice(["r0", "r1", None])})] * 2,
        lambda: change(
            lab, host(), **rng.choice([{"dedicated": ""}] * 3 + [{"dedicated": "x", "allowed": ["*"]}])
        ),
    ]
    for index in range(6):
        join(f"h{index}")
    for _ in range(400):
        with contextlib.suppress(TycoonError):
            rng.choice(events)()
        lab.store.sync()
        lab.answer()
    sent.extend(assign for each in lab.hosts.values() for assign in each.of(link.Assign))
    return [(assign.terms.key, assign.terms.task, assign.terms.cards) for assign in sent]


@pytest.mark.parametrize("seed", range(25))
def test_remembered_verdicts_place_exactly_as_a_full_scan_does(seed):
    remembered = _random_history(seed)
    with scanning():
        assert remembered == _random_history(seed)
    assert len(remembered) > 30
