"""The broker's figures for Prometheus: totals of the cluster. Each host tells its own."""

from collections.abc import Callable, Iterator
from functools import partial

from tycoon_broker.host_views import state_of
from tycoon_broker.lifecycle import Lifecycle
from tycoon_core.money import to_credits
from tycoon_core.service.metrics import Figure
from tycoon_core.service.monitor import Monitor

_UNFINISHED = ("pending", "running")


def add_to(monitor: Monitor, life: Lifecycle, bank_answers: Callable[[], bool]) -> None:
    monitor.watch_store(life.records.store.check_writable)
    monitor.checks.append(lambda: {"bank": bank_answers()})
    monitor.figures += [partial(_jobs, life), partial(_hosts, life)]


def _jobs(life: Lifecycle) -> Iterator[Figure]:
    jobs, tasks = dict.fromkeys(_UNFINISHED, 0), dict.fromkeys(_UNFINISHED, 0)
    oldest_at = now = life.clock()
    for job in life.records.live.values():
        if (state := job.state) in jobs:
            jobs[state] += 1
            tasks["running"] += len(job.attempts)
            tasks["pending"] += job.tasks.count("pending")
            if not job.attempts and job.waits_for_host:
                oldest_at = min(oldest_at, job.record.terms.submitted_at)
    counts = life.queue.counts
    yield Figure("jobs", "Unfinished jobs", jobs, ("state",))
    yield Figure("jobs_ended", "Jobs that have ended", life.records.ended, ("state",), "counter")
    yield Figure("tasks", "Their tasks; one that was sent to a host counts as running", tasks, ("state",))
    yield Figure("tasks_placed", "Tasks sent to hosts", counts.placed, kind="counter")
    yield Figure("queue_jobs", "Jobs that wait for a host", counts.waiting_jobs)
    yield Figure("queue_oldest_seconds", "Age of the oldest job that waits and runs nowhere", now - oldest_at)
    statuses = [attempt.status for job in life.placed.values() for attempt in job.attempts.values()]
    yield Figure("cluster_paid_cores", "Cores that bids buy", sum(each.paid_cores for each in statuses))
    yield Figure(
        "cluster_measured_cores", "Cores that jobs get", sum(each.measured_cores for each in statuses)
    )
    yield Figure("cluster_paid_gpus", "Cards that bids buy", sum(each.paid_gpus for each in statuses))
    paying = to_credits(sum(each.paying_micros for each in statuses))
    yield Figure("cluster_paying_credits_per_hour", "What all jobs pay", paying)


def _hosts(life: Lifecycle) -> Iterator[Figure]:
    states = dict.fromkeys(("up", "draining", "down"), 0)
    for book in life.books.hosts.values():
        states[state_of(book)] += 1
    up = [book for book in life.books.hosts.values() if book.up]
    cores, prices = sum(book.offer.cores for book in up), [to_credits(book.price_micros) for book in up]
    mean = sum(price * book.offer.cores for price, book in zip(prices, up, strict=True)) / (cores or 1)
    yield Figure("hosts", "Hosts", states, ("state",))
    yield Figure(
        "hosts_troubled", "Hosts that are up but take no job", sum(bool(book.trouble) for book in up)
    )
    yield Figure("cluster_cores", "Cores of the hosts that are not down", cores)
    yield Figure("cluster_gpus", "Their cards", sum(len(book.offer.cards) for book in up))
    yield Figure(
        "cluster_price_credits_per_core_hour",
        "Their prices; the mean is weighted by cores",
        {"min": min(prices, default=0), "mean": mean, "max": max(prices, default=0)},
        ("of",),
    )
