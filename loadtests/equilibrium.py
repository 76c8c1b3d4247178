"""Where selfish bidding settles, after the experiment of Feldman, Lai and Zhang (EC 2005).

Users with equal budgets start by bidding in proportion to what each host is worth to them, then take turns
to play their best response.

python loadtests/equilibrium.py [--seeds N]
"""

import argparse
import random
from operator import mul
from statistics import fmean
from typing import NamedTuple

from tycoon.best_response import best_response

HOSTS = 100
USERS = (5, 10, 20, 40, 80, 150)
MAX_ROUNDS = 200
NEAR = 1e-3
"""Play is near its end once a round moves no utility by this much, where all hosts together are worth 1."""
SETTLED = 1e-5
"""It ends once a round moves no utility by this part of itself."""

Matrix = list[list[float]]


class Outcome(NamedTuple):
    efficiency: float
    """Welfare, over what it would be if each host went to the user who values it most."""
    envy_freeness: float
    """The lowest ratio of a user's utility to what another's shares would give them. From 1, none envies."""
    uniformity: float
    """The lowest utility over the highest."""
    rounds_to_near: int
    rounds: int


def dot(a: list[float], b: list[float]) -> float:
    return float(sum(map(mul, a, b)))


def draw(rng: random.Random, rows: int, columns: int) -> Matrix:
    return [[rng.random() for _ in range(columns)] for _ in range(rows)]


def uniform(rng: random.Random, users: int) -> Matrix:
    return draw(rng, users, HOSTS)


def correlated(rng: random.Random, users: int) -> Matrix:
    """Hosts have three resources, such as CPU, memory and disk, and each user needs their own mix."""
    hosts = draw(rng, HOSTS, 3)
    return [[dot(needs, host) for host in hosts] for needs in draw(rng, users, 3)]


PREFERENCES = {"uniform": uniform, "correlated": correlated}


def totals_of(bids: Matrix) -> list[float]:
    return [sum(column) for column in zip(*bids, strict=True)]


def shares_of(bids: Matrix) -> Matrix:
    totals = totals_of(bids)
    return [[bid / total for bid, total in zip(row, totals, strict=True)] for row in bids]


def play_round(worth: Matrix, bids: Matrix) -> None:
    totals = totals_of(bids)
    for user, values in enumerate(worth):
        rivals = [max(total - own, 0.0) for total, own in zip(totals, bids[user], strict=True)]
        bids[user] = best_response(1.0, values, rivals)
        totals = totals_of([rivals, bids[user]])


def experiment(preferences: str, users: int, seed: int) -> Outcome:
    drawn = PREFERENCES[preferences](random.Random(seed), users)
    worth = [[value / total for value in row] for row, total in zip(drawn, map(sum, drawn), strict=True)]
    bids = list(worth)
    utilities = list(map(dot, worth, shares_of(bids)))
    near = MAX_ROUNDS
    for rounds in range(1, MAX_ROUNDS + 1):
        play_round(worth, bids)
        shares = shares_of(bids)
        before, utilities = utilities, list(map(dot, worth, shares))
        moves = [abs(new - old) for new, old in zip(utilities, before, strict=True)]
        if max(moves) < NEAR:
            near = min(near, rounds)
        if all(move < SETTLED * utility for move, utility in zip(moves, utilities, strict=True)):
            break
    return Outcome(
        efficiency=sum(utilities) / sum(map(max, *worth)),
        envy_freeness=min(
            utilities[i] / dot(worth[i], shares[j]) for i in range(users) for j in range(users) if i != j
        ),
        uniformity=min(utilities) / max(utilities),
        rounds_to_near=near,
        rounds=rounds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    print(f"{HOSTS} hosts; the mean of {len(seeds)} seeds, with the worst in brackets.")
    print(f"Rounds are those of the runs that settled within {MAX_ROUNDS}.\n")
    print(
        "| Preferences | Users | Efficiency | Envy-freeness | Uniformity "
        f"| Rounds to {NEAR} | Rounds to settle | Settled |"
    )
    print("|---|" + "---:|" * 7)
    for preferences in PREFERENCES:
        for users in USERS:
            outcomes = [experiment(preferences, users, seed) for seed in seeds]
            settled = [outcome[3:] for outcome in outcomes if outcome.rounds < MAX_ROUNDS]
            ratios = zip(*(outcome[:3] for outcome in outcomes), strict=True)
            cells = [f"{fmean(column):.3f} ({min(column):.3f})" for column in ratios]
            rounds = [f"{fmean(column):.1f} ({max(column)})" for column in zip(*settled, strict=True)]
            cells += [*(rounds or ["-", "-"]), f"{len(settled)}/{len(seeds)}"]
            print(f"| {preferences} | {users} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
