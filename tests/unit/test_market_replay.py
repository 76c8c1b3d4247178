"""The market in simulated time: long-run shares, and what must hold of any replay."""

import random
from collections import Counter, defaultdict

import pytest

from tycoon_bank.balances import TREASURY
from tycoon_core.errors import InvalidInput
from tycoon_core.market import URGENCIES
from tycoon_core.messages.specs import JobSpec
from tycoon_core.money import HOUR_S, MICROS
from tycoon_sim.market import gaming, replay
from tycoon_sim.market.cluster import Cluster
from tycoon_sim.market.replays import Honest, play
from tycoon_sim.market.strategies import STRATEGIES
from tycoon_sim.metrics import measure
from tycoon_sim.model import Host, Job, Workload

GIB = 1 << 30
DAY_S = 24 * HOUR_S
FOREVER_S = 1000 * DAY_S


def outcomes_of(hosts, *jobs, weights=None):
    return replay(Workload(hosts, jobs, weights or {}), lambda ended: None)


def long_run_shares(hosts, jobs, weights):
    """Each user's part of the cores on the third and fourth day."""
    cluster, used = Cluster(Workload(hosts, jobs, weights)), Counter()
    runs = []

    def read(sign):
        for job, run in zip(jobs, runs, strict=True):
            used[job.user] += sign * run.status.cpu_s if run.host else 0

    cluster.at(0, lambda: runs.extend(cluster.submit(job, None) for job in jobs))
    cluster.at(2 * DAY_S, lambda: read(-1))
    cluster.at(4 * DAY_S, lambda: read(1))
    cluster.at(4 * DAY_S, lambda: [cluster.end(run) for run in reversed(runs)])
    cluster.run()
    return {user: core_s / (2 * DAY_S * sum(host.cores for host in hosts)) for user, core_s in used.items()}


def backlog(user, count, total_cpus):
    return [Job(user, 0, FOREVER_S, total_cpus / count)] * count


@pytest.mark.parametrize("cores", [4, 100, 5000])
@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 2, 5)])
@pytest.mark.parametrize(("counts", "widths"), [((1, 1, 1), (1, 1, 1)), ((20, 4, 1), (5, 2, 1))])
def test_backlogged_users_get_shares_by_their_weights(cores, weights, counts, widths):
    weights = dict(zip("abc", weights, strict=True))
    jobs = [
        job
        for user, count, width in zip(weights, counts, widths, strict=True)
        for job in backlog(user, count, width * cores)
    ]
    due = {user: weight / sum(weights.values()) for user, weight in weights.items()}
    assert long_run_shares([Host("a", cores, GIB)], jobs, weights) == pytest.approx(due, abs=0.03)


def test_shares_follow_weights_across_hosts():
    hosts = [Host(name, 16, GIB) for name in "abcd"]
    jobs = [job for _ in range(16) for job in (*backlog("light", 2, 8), *backlog("heavy", 1, 4))]
    shares = long_run_shares(hosts, jobs, {"heavy": 3})
    assert shares == pytest.approx({"light": 0.25, "heavy": 0.75}, abs=0.03)


def test_a_thousand_jobs_get_no_more_than_one_of_the_same_size():
    jobs = [*backlog("one", 1, 1000), *backlog("many", 1000, 1000)]
    shares = long_run_shares([Host("a", 1000, GIB)], jobs, {})
    assert shares["many"] <= shares["one"] + 0.005
    assert sum(shares.values()) == pytest.approx(1)


def mixed_workload(seed, count=60):
    """Overloaded, with every kind of job, and one user who is poor enough to run out."""
    rng, now, jobs = random.Random(seed), 0.0, []
    hosts = [Host("a", 16, 64 * GIB, 4, "A 100"), Host("b", 8, 32 * GIB, 2, "t4"), Host("c", 8, 32 * GIB)]
    for _ in range(count):
        run_s = rng.choice([5, 600, 4 * HOUR_S]) * rng.uniform(0.5, 2)
        gpus, part = rng.choice([(0, 1), (0, 1), (1, 1), (2, 1), (1, 0.25), (1, 0.6)])
        job = Job(
            f"user {rng.randrange(4)}", now, run_s, rng.choice([0.05, 1, 4, 8]), gpus=gpus, gpu_part=part
        )
        jobs.append(
            job._replace(
                limit_s=rng.choice([None, 2 * run_s]),
                mem_bytes=rng.choice([0, 2, 24]) * GIB,
                gpu_models=frozenset(rng.choice([[], [], ["A 100"], ["t4", "absent"]]) if gpus else []),
                urgency=rng.choice(URGENCIES),
            )
        )
        now += rng.expovariate(1 / 400)
    return Workload(hosts, jobs, {"user 0": 0.02, "user 1": 3})


def check_nothing_is_oversold(cluster):
    for host in cluster.hosts:
        runs, cards = host.runs.values(), defaultdict(float)
        assert sum(run.status.paid_cores for run in runs) <= host.model.cores + 1e-6
        assert sum(run.work.mem_bytes for run in runs if run.work) <= host.model.mem_bytes
        for run in (run for run in runs if run.work):
            assert len(run.terms.cards) >= run.work.gpus
            assert not run.work.gpu_models or host.model.gpu_model in run.work.gpu_models
            for card in run.terms.cards:
                cards[card] += run.work.gpu_part
        assert len(cards) <= host.model.gpus
        assert all(part <= 1 + 1e-6 for part in cards.values())


@pytest.mark.parametrize("strategy", [Honest, *STRATEGIES.values()], ids=["honest", *STRATEGIES])
@pytest.mark.parametrize("seed", range(2))
def test_every_job_ends_nothing_is_oversold_and_money_is_conserved(seed, strategy):
    workload = mixed_workload(seed, 40)
    cluster = Cluster(workload)
    outcomes = play(
        cluster,
        workload,
        lambda user: (strategy if user < "user 2" else Honest)(cluster),
        lambda ended: check_nothing_is_oversold(cluster),
    )
    for job, outcome in zip(workload.jobs, outcomes, strict=True):
        assert job.submit_s <= outcome.start_s <= outcome.end_s - job.run_s + 1e-4
    books = cluster.bank.ledger.books
    owed = sum(account.arrears_micros for account in cluster.accounts.values())
    assert sum(books.values()) == 0
    assert all(books[account.name] >= 0 for account in cluster.accounts.values())
    assert books[TREASURY] > 0
    if strategy is not STRATEGIES["squat"]:  # What an idle hold pays is no job's.
        assert sum(round(outcome.spent * MICROS) for outcome in outcomes) == books[TREASURY] + owed


def test_a_replay_repeats_and_counts_its_ends():
    workload, counts = mixed_workload(2), []
    assert replay(workload, counts.append) == replay(workload, lambda ended: None)
    assert counts == list(range(1, len(workload.jobs) + 1))


def test_halving_the_step_changes_little():
    rng = random.Random(0)
    jobs = [
        Job(
            f"u{rng.randrange(6)}",
            at * 900,
            rng.expovariate(1 / 3000),
            rng.choice([4, 16, 64]),
            urgency=level,
        )
        for at, level in enumerate(rng.choices(URGENCIES, (50, 35, 12, 3), k=300))
    ]
    workload = Workload([Host("a", 100, GIB)], jobs)
    whole, half = (measure(workload, replay(workload, lambda ended: None, step)) for step in (1, 0.5))
    assert whole.weighted_delay_s == pytest.approx(half.weighted_delay_s, rel=0.03)


def test_a_job_alone_runs_at_full_speed_for_nothing_however_wide():
    assert outcomes_of([Host("a", 100_000, GIB)], Job("ada", 7, 500, 50_000)) == [(7, 507, 0)]


def test_a_claim_counts_instead_of_the_truth():
    modest, bold = outcomes_of(
        [Host("a", 1, GIB)], Job("ada", 0, 60, 1, urgency="high"), Job("bob", 0, 60, 1, claim="critical")
    )
    assert bold.end_s < modest.end_s == pytest.approx(120)


def test_parts_of_a_card_run_together_and_a_whole_one_waits():
    half, whole = Job("ada", 0, 100, 1, gpus=1, gpu_part=0.5), Job("bob", 0, 100, 1, gpus=1)
    first, second, third = outcomes_of([Host("a", 8, GIB, 1)], half, half, whole)
    assert (first.end_s, second.end_s, third.start_s) == (100, 100, 100)
    assert first.spent > 0 == third.spent


def submit_at_rates(host, *bids):
    """Each is a job and its bid. Returns the cluster once it has run, and the outcomes."""
    cluster, found = Cluster(Workload([host], [job for job, _ in bids])), {}

    def submit(job, bid):
        spec = JobSpec(command=["job"], cpus=job.cpus, gpus=job.gpus, time_s=job.limit_s, bid=bid)
        cluster.submit(job, lambda run: found.update({job: cluster.outcome(run)}), spec)

    for job, bid in bids:
        cluster.at(job.submit_s, lambda job=job, bid=bid: submit(job, bid))
    cluster.run()
    return cluster, [found[job] for job, _ in bids]


def test_jobs_pay_the_price_for_what_they_use():
    _, (low, high) = submit_at_rates(
        Host("a", 1, GIB), (Job("ada", 0, HOUR_S, 1), 10), (Job("bob", 0, 0.75 * HOUR_S, 1), 30)
    )
    assert high == pytest.approx((0, HOUR_S, 30), abs=1e-3)
    assert low == pytest.approx((0, 1.75 * HOUR_S, 10), abs=1e-3)


def test_a_broke_account_spends_only_its_income():
    cluster, (spender, _) = submit_at_rates(
        Host("a", 9, GIB), (Job("ada", 0, DAY_S, 9), 5000), (Job("bob", 0, 9 * DAY_S, 9), 100)
    )
    account = cluster.accounts["ada"]
    earned = account.opening_micros + account.standing.income_micros * spender.end_s / HOUR_S
    assert spender.spent * MICROS == pytest.approx(earned, rel=0.001)
    assert spender.end_s > 1.9 * DAY_S


def test_unpaid_rent_becomes_arrears_that_keep_the_next_hold_waiting():
    _, (holder, waiter, second) = submit_at_rates(
        Host("a", 8, GIB, 1),
        (Job("ada", 0, 10 * HOUR_S, 1, gpus=1), 1000),
        (Job("bob", 0, 60, 1, 60, gpus=1), 500),
        (Job("ada", 10 * HOUR_S, 60, 1, gpus=1), 1000),
    )
    assert holder.spent == pytest.approx(5000)
    assert waiter.start_s == 10 * HOUR_S
    assert second.start_s == pytest.approx((5000 - 2400) / 100 * HOUR_S, abs=10)


def test_the_going_price_builds_up_over_long_steps():
    """Six hours of rent at 100 make it about 63, and it then takes about six hours to fall to 23."""
    _, (*_, cheap) = submit_at_rates(
        Host("a", 8, GIB, 1),
        (Job("ada", 0, 6 * HOUR_S, 1, gpus=1), 100),
        (Job("bob", 0, 1, 1, gpus=1), 100),
        (Job("eve", 6 * HOUR_S + 60, 1, 1, gpus=1), 23),
    )
    assert cheap.start_s == pytest.approx(12.5 * HOUR_S, abs=0.6 * HOUR_S)


def test_a_job_that_can_never_start_is_an_error():
    with pytest.raises(InvalidInput, match="never start"):
        outcomes_of([Host("a", 1, GIB)], Job("ada", 0, 1, 1, mem_bytes=GIB), weights={"ada": 0})


def test_a_squatter_hands_its_card_past_a_waiting_job():
    first = Job("ada", 0, 100, 1, gpus=1)
    jobs = [first, Job("bob", 50, 100, 1, gpus=1, urgency="high"), first._replace(submit_s=200)]
    _, other, second = gaming.deviate(
        Workload([Host("a", 8, 64 * GIB, 1)], jobs), STRATEGIES["squat"], {"ada"}
    )
    assert second.start_s == 200
    assert other.start_s > second.end_s


def test_gains_are_of_each_user_against_their_honest_self():
    cost = gaming.Cost
    gain = gaming.gain([(cost(90, 100), cost(40, 50)), (cost(10, 100), cost(20, 110))])
    assert gain == pytest.approx((0.4, 0.2, 0.5, 0.5))


def test_every_user_has_one_turn_and_honesty_gains_nothing():
    workload = mixed_workload(3, 20)
    honest = gaming.costs(workload, replay(workload, lambda ended: None))
    tried = gaming.trials(workload, honest, Honest, groups=3)
    assert sorted(before for before, _ in tried) == sorted(honest.values())
    assert gaming.gain(tried) == (0, 0, 0, 0)
