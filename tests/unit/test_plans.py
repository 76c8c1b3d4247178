"""The planner's plans: as good as exhaustive search when small, and sound at any size."""

import itertools
import math
import random
import time
from collections import Counter, defaultdict

import pytest

from tycoon_broker.solver.problem import Holder, Host, Part, Problem, Way, Wish
from tycoon_broker.solver.solving import lay_out, solve


def random_problem(rng, hosts, wishes, longest):
    machines = [
        Host(
            f"h{at}",
            (8, 16, cards := rng.choice([1, 2, 4])),
            [
                Holder(rng.randint(1, longest), (0, 4, rng.randint(1, cards)))
                for _ in range(rng.randint(0, 1))
            ],
            {"rack": f"r{at % max(2, hosts // 8)}"},
        )
        for at in range(hosts)
    ]
    sets = [sorted(rng.sample(range(hosts), rng.randint(1, hosts))) for _ in range(3)] + [list(range(hosts))]

    def way(at):
        among, other = rng.randrange(4), rng.randrange(4)
        parts, same = rng.choice(
            [
                *[((Part(1, among),), "")] * 3,
                ((Part(2, among),), ""),
                ((Part(2, 3, is_bound=True),), "rack"),
                ((Part(2, among, "rack", 1),), ""),
                ((Part(1, among), Part(1, other)), ""),
            ]
        )
        need = rng.choice([(1, 0, 1), (4, 10, 1), (8, 4, 2), (6, 0, 0)])
        return Way(at, rng.randint(1, longest), need, parts, same)

    jobs = [
        Wish(
            job,
            rng.uniform(1, 10),
            [way(at) for at in range(rng.randint(1, 2))],
            rng.choice([None, rng.randint(1, 3 * longest)]),
            rng.choice([0, 0, 3]),
        )
        for job in range(wishes)
    ]
    return Problem(machines, sets, jobs, limit_s=60)


def is_seated(problem, way, hosts):
    """Whether these hosts, in the order of the ranks, are what the way asks for."""
    rest, bound = iter(hosts), set()
    for part in way.parts:
        own = list(itertools.islice(rest, part.count))
        racks = Counter(problem.hosts[host].labels["rack"] for host in own)
        if not set(own) <= set(problem.sets[part.among]) or (part.spread and max(racks.values()) > part.most):
            return False
        bound |= racks.keys() if part.is_bound else set()
    return len(set(hosts)) == len(hosts) == sum(part.count for part in way.parts) and len(bound) <= 1


def running(problem):
    return {
        at: [(0, each.ends_s, each.need) for each in host.holders] for at, host in enumerate(problem.hosts)
    }


def has_room(problem, taken, host, start, end, need):
    for moment in [start, *(at for at, _, _ in taken[host] if start < at < end)]:
        there = [used for at, until, used in taken[host] if at <= moment < until]
        if any(
            sum(amounts) > size for size, *amounts in zip(problem.hosts[host].size, need, *there, strict=True)
        ):
            return False
    return True


def exhaustive(problem, wishes, taken):
    """Every order, way and set of hosts, each job as early as it fits. It shares no code with the planner."""
    best = 0
    for wish in wishes:
        for way in wish.ways:
            ranks = itertools.permutations(range(len(problem.hosts)), sum(part.count for part in way.parts))
            for hosts in {frozenset(hosts) for hosts in ranks if is_seated(problem, way, hosts)}:
                for start in sorted({0, *(end for host in hosts for _, end, _ in taken[host])}):
                    if all(
                        has_room(problem, taken, host, start, start + way.time_s, way.need) for host in hosts
                    ):
                        more = taken | {h: [*taken[h], (start, start + way.time_s, way.need)] for h in hosts}
                        rest = exhaustive(problem, [each for each in wishes if each is not wish], more)
                        best = max(best, problem.worth(wish, start + way.time_s) + rest)
                        break
    return best


def check_sound(problem, plan):
    taken, wishes = defaultdict(list, running(problem)), {wish.job: wish for wish in problem.wishes}
    for booking in plan.bookings:
        way = wishes.pop(booking.job).ways[booking.alternative]
        assert is_seated(problem, way, booking.hosts)
        assert booking.finish_s == booking.start_s + way.time_s < math.inf
        for host in booking.hosts:
            assert has_room(problem, taken, host, booking.start_s, booking.finish_s, way.need)
            taken[host].append((booking.start_s, booking.finish_s, way.need))


@pytest.mark.parametrize("seed", range(300))
def test_small_plan_is_as_good_as_exhaustive_search(seed):
    rng = random.Random(seed)
    problem = random_problem(rng, rng.randint(2, 4), rng.randint(2, 4), 6)
    plan = solve(problem, time.monotonic)
    check_sound(problem, plan)
    assert problem.total(plan.bookings) == pytest.approx(
        exhaustive(problem, problem.wishes, running(problem))
    )


def test_small_cases_are_hard_enough_that_taking_turns_often_loses():
    problems = [random_problem(random.Random(seed), 3, 4, 6) for seed in range(30)]
    beaten = [
        each.total(solve(each, time.monotonic).bookings) > each.total(lay_out(each).bookings) + 1e-6
        for each in problems
    ]
    assert sum(beaten) >= 5


@pytest.mark.parametrize("limit_s", [0, 0.2])
@pytest.mark.parametrize("seed", range(4))
def test_large_plan_is_sound_and_no_worse_than_taking_turns_or_than_the_last(seed, limit_s):
    problem = random_problem(random.Random(seed), 40, 60, 100)
    problem.limit_s = limit_s
    plan, plain = solve(problem, time.monotonic), lay_out(problem)
    check_sound(problem, plan)
    assert {each.job for each in plan.bookings} == {each.job for each in plain.bookings}
    assert problem.total(plan.bookings) >= problem.total(plain.bookings)
    problem.last, problem.limit_s = plan.bookings, 0
    check_sound(problem, again := solve(problem, time.monotonic))
    assert problem.total(again.bookings) >= problem.total(plan.bookings) * (1 - 1e-9)


@pytest.mark.parametrize(("rival_ends_s", "bid", "host"), [(100, 1, 1), (100, 1000, 0), (0.5, 1, 0)])
def test_rivals_for_cores_slow_a_host_as_far_as_they_outbid_the_job_and_stay(rival_ends_s, bid, host):
    hosts = [Host("fast", (1, 1, 0), [Holder(rival_ends_s, (0, 0, 0), 1, 10)]), Host("slow", (1, 1, 0))]
    ways = [Way(at, time_s, (1, 0, 0), (Part(1, at),)) for at, time_s in enumerate([1, 3])]
    [booking] = solve(Problem(hosts, [[0], [1]], [Wish(1, 1, ways, most_bid=bid)]), time.monotonic).bookings
    assert (booking.hosts, booking.start_s) == ((host,), 0)
