"""What a job holds is counted for the time that passed, wherever the wall clock goes."""

import pytest

from lab import GIB, Lab

YEAR_S = 365 * 86400


@pytest.mark.parametrize("leaps_s", [[0, 0, 0], [YEAR_S, 0, 0], [0, YEAR_S, YEAR_S], [YEAR_S, -YEAR_S, 0]])
def test_leaps_of_the_clock_add_no_hours_and_do_not_stop_the_count(leaps_s):
    lab, counted, ahead_s = Lab(), [], 0
    lab.life.clock = lambda: lab.now + ahead_s
    lab.connect("host", mem_gib=4)
    job = lab.submit(mem_bytes=2 * GIB)
    lab.run()
    lab.store.write = lambda *words: counted.append(words[-1]) if "ada  gib_s" in words else None
    lab.life.attempts.count_usage([job])
    for leap_s in leaps_s:
        lab.now, ahead_s = lab.now + 300, ahead_s + leap_s
        lab.life.attempts.count_usage([job])
    assert sum(counted) == 2 * 300 * sum(leap_s >= 0 for leap_s in leaps_s)
