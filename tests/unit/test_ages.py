import random
import time

import pytest

from tycoon_core.ages import RunningTime, sweep_every_s

YEAR_S = 365 * 86400


@pytest.mark.parametrize("jump_s", [2 * YEAR_S, -2 * YEAR_S])
def test_a_jump_of_the_wall_clock_makes_nothing_old(monkeypatch, jump_s):
    clock = RunningTime()
    stamp = clock.now_s()
    jumped = time.time() + jump_s
    monkeypatch.setattr(time, "time", lambda: jumped)
    assert clock.cutoff_s(86400) < stamp <= clock.now_s()


def test_age_never_exceeds_real_time_across_crashes_and_reboots():
    dice = random.Random(1)
    real = monotonic = stored = 0.0
    clock = RunningTime(stored, lambda: monotonic)
    stamps = []
    for _ in range(500):
        passed = dice.randrange(100)
        real, monotonic = real + passed, monotonic + passed
        stamps.append((clock.now_s(), real))
        if dice.random() < 0.5:
            stored = clock.now_s()
        elif dice.random() < 0.3:
            monotonic = float(dice.randrange(10**6))
            clock = RunningTime(stored, lambda: monotonic)  # noqa: B023
        assert all(real - made >= 1000 for stamp, made in stamps if stamp <= clock.cutoff_s(1000))
    assert stamps[400][0] <= clock.cutoff_s(1000)


def test_zero_keeps_for_ever():
    assert RunningTime(100 * YEAR_S).cutoff_s(0) < 0


@pytest.mark.parametrize(("keep_s", "every_s"), [(0, 60), (0.001, 0.1), (20, 2), (YEAR_S, 60)])
def test_sweeps_are_as_frequent_as_the_retention_needs(keep_s, every_s):
    assert sweep_every_s(keep_s) == every_s
