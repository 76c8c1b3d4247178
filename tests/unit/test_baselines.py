"""The baselines and the metrics, on cases worked out by hand and on random workloads."""

import random
from collections.abc import Sequence

import pytest

from tycoon_core.market import URGENCIES
from tycoon_sim.baselines import capacity, fair, fifo, free_priorities, own_order
from tycoon_sim.metrics import measure
from tycoon_sim.model import Host, Job, Outcome, Policy, Workload
from tycoon_sim.traces.trace import peak

FLUID = [fair, capacity, own_order, free_priorities]
ALL = [fifo, *FLUID]
HOST = Host("h", 4, 8, 2)
SLACK = 1e-4


def replay(policy: Policy, jobs: Sequence[Job], hosts: Sequence[Host] = (HOST,)) -> list[Outcome]:
    return policy(Workload(hosts, jobs), lambda ended: None)


def ends(policy: Policy, *jobs: Job) -> list[float]:
    return [round(outcome.end_s, 6) for outcome in replay(policy, jobs)]


def starts(policy: Policy, *jobs: Job) -> list[float]:
    return [round(outcome.start_s, 6) for outcome in replay(policy, jobs)]


def test_easy_backfills_only_what_leaves_the_head_on_time() -> None:
    running, head = Job("a", 0, 100, 2, 100), Job("a", 1, 10, 3, 10)
    long_wide, short, long_narrow = Job("b", 2, 20, 2, 500), Job("b", 3, 20, 2, 50), Job("b", 4, 900, 1, 900)
    assert starts(fifo, running, head, long_wide, short, long_narrow) == [0, 100, 110, 3, 23]


def test_easy_guesses_from_ended_jobs_where_no_limit_is_stated() -> None:
    earlier, running, head = Job("b", 0, 5, 2), Job("a", 10, 100, 2, 100), Job("a", 11, 10, 4, 10)
    assert starts(fifo, earlier, running, head, Job("b", 12, 5, 2)) == [0, 10, 110, 12]


def test_fair_divides_between_users_and_free_priorities_between_jobs() -> None:
    jobs = Job("a", 0, 30, 4), Job("b", 0, 30, 4), Job("b", 0, 30, 4)
    assert ends(fair, *jobs) == [60, 90, 90]
    assert ends(free_priorities, *jobs) == [90, 90, 90]


def test_fair_follows_weights() -> None:
    workload = Workload([HOST], [Job("a", 0, 30, 4), Job("b", 0, 30, 4)], {"a": 3})
    assert [outcome.end_s for outcome in fair(workload, lambda ended: None)] == pytest.approx([40, 60])


def test_own_order_goes_by_urgency_then_stated_work_and_takes_nothing_from_others() -> None:
    long, short, urgent = (
        Job("a", 0, 10, 4, 99),
        Job("a", 0, 10, 4, 20),
        Job("a", 0, 10, 4, 99, urgency="high"),
    )
    assert ends(own_order, long, short, urgent, Job("b", 0, 50, 2, urgency="low")) == [55, 40, 20, 50]


def test_capacity_gives_queues_their_guarantees_and_runs_the_oldest_job_first() -> None:
    assert ends(capacity, Job("a", 0, 15, 4), Job("a", 0, 15, 4), Job("b", 0, 10, 4)) == [20, 40, 40]


def test_fair_gives_the_next_hold_to_the_user_who_has_least() -> None:
    card = Job("a", 0, 100, 1, gpus=1)
    jobs = card, card._replace(run_s=10), card._replace(submit_s=1), card._replace(user="b", submit_s=2)
    assert starts(fair, *jobs) == [0, 0, 100, 10]


@pytest.mark.parametrize("policy", ALL)
def test_parts_of_cards_are_packed_tightly_and_never_span_two(policy: Policy) -> None:
    def parts(*sizes: float) -> list[float]:
        return starts(policy, *(Job("a", at, 10, 1, gpus=1, gpu_part=size) for at, size in enumerate(sizes)))

    assert parts(0.5, 0.7, 0.3, 0.5) == [0, 1, 2, 3]
    assert parts(0.6, 0.6, 0.6) == [0, 1, 10]


@pytest.mark.parametrize("policy", ALL)
@pytest.mark.parametrize("limit_s", [10, None])
def test_a_stream_of_small_holders_does_not_starve_a_large_one(policy: Policy, limit_s: float | None) -> None:
    stream = [Job("small", 6 * at, 10, 1, limit_s, gpus=1) for at in range(100)]
    jobs = [*stream[:3], Job("large", 13, 10, 1, limit_s, gpus=2), *stream[3:]]
    assert starts(policy, *jobs)[3] == 22


def random_jobs(seed: int, holds: bool, limits: bool) -> list[Job]:
    draw, jobs, now_s = random.Random(seed), [], 0.0
    for _ in range(120):
        run_s = draw.choice([5, 20, draw.uniform(0.1, 200)])
        limit_s = run_s * draw.choice([1, 3]) if limits or draw.random() < 0.5 else None
        job = Job(draw.choice("abcdef"), now_s, run_s, draw.choice([0.5, 1, 2, 3, 4]), limit_s)
        if holds:
            gpus, part = draw.choice([(0, 1), (1, 1), (2, 1), (1, 0.3), (1, 0.6)])
            models = frozenset(draw.choice("xy"))
            job = job._replace(mem_bytes=draw.randrange(1, 7), gpus=gpus, gpu_part=part, gpu_models=models)
        jobs.append(job._replace(urgency=draw.choice(URGENCIES)))
        now_s += draw.choice([0, 5, draw.expovariate(1 / 50)])
    return jobs


@pytest.mark.parametrize("policy", ALL)
@pytest.mark.parametrize("seed", range(6))
def test_every_job_ends_and_nothing_is_oversold(policy: Policy, seed: int) -> None:
    jobs = random_jobs(seed, holds=True, limits=False)
    hosts = [HOST._replace(gpu_model=model) for model in "xy"]
    outcomes = replay(policy, jobs, hosts)
    for host in hosts:
        ran = [
            (job, ran) for job, ran in zip(jobs, outcomes, strict=True) if host.gpu_model in job.gpu_models
        ]
        assert all(job.submit_s <= at.start_s <= at.end_s - job.run_s + SLACK for job, at in ran)
        assert peak((at.start_s, at.end_s, job.mem_bytes) for job, at in ran) <= host.mem_bytes
        assert peak((at.start_s, at.end_s, job.gpus * job.gpu_part) for job, at in ran) <= host.gpus + SLACK
        for _, first in ran:
            work = 0.0
            for job, at in sorted(ran, key=lambda pair: pair[1].end_s):
                if at.start_s >= first.start_s:
                    work += job.cpus * job.run_s
                    assert work <= host.cores * (at.end_s - first.start_s) + SLACK


@pytest.mark.parametrize("policy", FLUID)
@pytest.mark.parametrize("seed", range(3))
def test_no_core_idles_while_a_job_could_use_it(policy: Policy, seed: int) -> None:
    jobs = [job._replace(cpus=4) for job in random_jobs(seed, holds=False, limits=False)]
    busy_until_s = 0.0
    for job in jobs:
        busy_until_s = max(busy_until_s, job.submit_s) + job.run_s
    assert max(ends(policy, *jobs)) == pytest.approx(busy_until_s)


@pytest.mark.parametrize("seed", range(10))
def test_easy_never_delays_the_head(seed: int) -> None:
    jobs = random_jobs(seed, holds=False, limits=True)
    outcomes = replay(fifo, jobs)
    for index, head in enumerate(jobs):
        first_s = max([head.submit_s, *(outcome.start_s for outcome in outcomes[:index])])
        running = [
            (at.start_s + (job.limit_s or 0), job.cpus)
            for other, (job, at) in enumerate(zip(jobs, outcomes, strict=True))
            if (other < index or at.start_s < first_s) and other != index and at.end_s > first_s
        ]
        promised_s = min(
            moment_s
            for moment_s in (first_s, *(end_s for end_s, _ in running))
            if sum(cpus for end_s, cpus in running if end_s > moment_s) + head.cpus <= HOST.cores
        )
        assert outcomes[index].start_s <= promised_s + SLACK


def test_metrics_of_a_small_replay() -> None:
    jobs = [Job("a", 0, 10, 2, gpus=1, urgency="low"), Job("b", 0, 20, 4, gpus=2, urgency="high")]
    metrics = measure(Workload([HOST], jobs), [Outcome(0, 27), Outcome(27, 54)])
    assert metrics.weighted_delay_s == pytest.approx((17 + 16 * 34) / 17)
    assert metrics.size_weighted_delay_s == pytest.approx((80 * 17 + 16 * 320 * 34) / (80 + 16 * 320))
    assert {name: delays.p95_s for name, delays in metrics.by_urgency.items()} == {"low": 17, "high": 34}
    assert metrics.urgent_wait_s == 27
    assert metrics.utilisation == pytest.approx(100 / (4 * 54))
    assert (metrics.gpu_allocation, metrics.gpu_allocation_contended) == (0.75, 0.5)
