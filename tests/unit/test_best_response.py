"""Spreading a budget over hosts, and where it leads when everyone does so."""

import math
import random
import runpy
from pathlib import Path

import pytest

from tycoon.best_response import best_response
from tycoon_core.errors import InvalidInput

EQUILIBRIUM = runpy.run_path(str(Path(__file__).parents[2] / "loadtests" / "equilibrium.py"))


def test_no_credit_would_gain_more_at_another_host():
    rng = random.Random(1)
    for _ in range(3000):
        hosts, budget = range(rng.randint(1, 12)), 10 ** rng.uniform(-3, 3)
        worth = [rng.choice([0, 1, 10 ** rng.uniform(-3, 3)]) for _ in hosts]
        rivals = [rng.choice([1, 10 ** rng.uniform(-3, 3)]) for _ in hosts]
        most = [rng.choice([0, math.inf, budget * rng.random(), budget / 10]) for _ in hosts]
        bids = best_response(budget, worth, rivals, most)
        assert all(0 <= bids[j] <= most[j] for j in hosts)
        assert sum(bids) <= budget
        assert sum(bids) == pytest.approx(min(budget, sum(most[j] for j in hosts if worth[j])))
        gain = [worth[j] * rivals[j] / (bids[j] + rivals[j]) ** 2 for j in hosts]
        from_more = max((gain[j] for j in hosts if bids[j] < most[j] * (1 - 1e-9)), default=0)
        assert all(gain[j] >= from_more * (1 - 1e-6) for j in hosts if bids[j] > budget * 1e-9)


def test_bids_follow_the_published_formula():
    assert best_response(4, [4, 1, 0.01], [1, 1, 1]) == pytest.approx([3, 1, 0])


def test_host_with_no_rival_is_taken_for_next_to_nothing():
    free, contested, worthless, barred = best_response(10, [1, 1, 0, 1], [0, 5, 0, 0], [9, 99, 9, 0])
    assert 0 < free < 1e-4
    assert (contested, worthless, barred) == (pytest.approx(10), 0, 0)
    assert 0 < sum(best_response(10, [1, 1], [0, 0])) < 1e-4


def test_nothing_to_spend_or_to_buy_bids_nothing():
    assert best_response(0, [1, 1], [0, 1]) == best_response(5, [0, 0], [0, 1]) == [0, 0]
    assert best_response(5, [], []) == []


def test_budget_is_spent_exactly_whatever_the_scales():
    rng = random.Random(2)
    for _ in range(2000):
        budget, *numbers = (10 ** rng.uniform(-100, 100) for _ in range(9))
        bids = best_response(budget, numbers[:4], numbers[4:])
        assert min(bids) >= 0
        assert budget * (1 - 1e-9) <= sum(bids) <= budget


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((-1, [1], [1]), "budget"),
        ((math.inf, [1], [1]), "budget"),
        ((1, [1, math.nan], [1, 1]), r"worth\[1\]"),
        ((1, [1], [math.inf]), r"rivals\[0\]"),
        ((1, [1], [1], [math.nan]), r"most\[0\]"),
        ((1, [1], [1, 2]), "length"),
        ((1, [1], [1], []), "length"),
    ],
)
def test_senseless_input_is_refused_by_name(arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        best_response(*arguments)


@pytest.mark.parametrize("users", [5, 20, 60, 150])
@pytest.mark.parametrize("preferences", EQUILIBRIUM["PREFERENCES"])
def test_selfish_bidding_settles_where_it_is_efficient_and_fair(preferences, users):
    outcome = EQUILIBRIUM["experiment"](preferences, users, seed=0)
    assert outcome.rounds < EQUILIBRIUM["MAX_ROUNDS"]
    # The paper reports about 0.90. Here the means run from 0.87 to 0.92, and single draws scatter.
    assert outcome.efficiency >= 0.86
    assert outcome.envy_freeness >= 0.97
