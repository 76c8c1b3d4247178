"""Deadlines as people type them, and progress as jobs write it."""

import contextlib
import random
import time
from datetime import datetime

import pytest

from tycoon_core.errors import InvalidInput
from tycoon_core.moments import parse_moment
from tycoon_core.progress import parse_progress


def at(text):
    return datetime.fromisoformat(text).timestamp()


FRIDAY_NOON = at("2027-03-12T12:00-05:00")


@pytest.fixture(autouse=True)
def new_york():
    """Its clocks go forward on 2027-03-14 and back on 2027-11-07, both at 2:00."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("texts", "meant"),
    [
        (["90m", "in 1h30m", "+1.5h", " In 90 Minutes ", "in 01:30:00"], "2027-03-12T13:30-05:00"),
        (["17:00", "at 17:00:00", "5pm", "5 PM", "today 5:00pm", "friday 17:00"], "2027-03-12T17:00-05:00"),
        (["9:30am", "9:30", "tomorrow 9:30", "Sat at 9:30", "9:30am tomorrow"], "2027-03-13T09:30-05:00"),
        (["12am", "0:00"], "2027-03-13T00:00-05:00"),
        (["12pm", "noon"], "2027-03-13T12:00-05:00"),
        (["friday 9:00", "2027-03-19 9am", "2027-03-19 09:00", "20270319T0900"], "2027-03-19T09:00-04:00"),
        (["2027-04-01T17:00Z", "2027-04-01 17:00 UTC", "2027-04-01 19:00:00.0 +0200"], "2027-04-01T17:00Z"),
        (["sunday 13:00", "2d", "2-00:00:00"], "2027-03-14T13:00-04:00"),
    ],
)
def test_spellings_of_a_moment_agree(texts, meant):
    assert {text: parse_moment(text, FRIDAY_NOON) for text in texts} == dict.fromkeys(texts, at(meant))


@pytest.mark.parametrize(
    ("now", "text", "meant"),
    [
        ("2027-03-13T23:30-05:00", "tomorrow 9:00", "2027-03-14T09:00-04:00"),
        ("2027-03-14T12:00-04:00", "2:30", "2027-03-15T02:30-04:00"),
        ("2027-11-06T12:00-04:00", "9:00", "2027-11-07T09:00-05:00"),
        ("2027-11-07T01:00-04:00", "1:30", "2027-11-07T01:30-04:00"),
        ("2027-11-07T01:45-04:00", "1:30", "2027-11-07T01:30-05:00"),
    ],
)
def test_clock_time_holds_when_clocks_change(now, text, meant):
    assert parse_moment(text, at(now)) == at(meant)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["2027-04-01", "today", "Tomorrow", "friday"], "no time of day"),
        (["90", "in 2", "+1.5", "1800000000"], "no unit"),
        (["today 9:00", "2020-01-01T00:00Z", "0s"], "passed"),
        (["sunday 2:30", "2027-03-14T02:30"], "clocks go forward"),
        (["25:00", "17:60", "13pm", "2027-02-30 17:00", "0001-01-01 00:00"], "not a real date"),
        (["", "soon", "-2h", "tomorrow 9", "03/04/2027 17:00", "next friday 9:00"], "Write it like"),
        (["1:30:00", "17:00:00"], "could be a duration"),
        (["9999w", "2207-01-01 00:00"], "years away"),
        (["1h" * 10**6], "longer than"),
    ],
)
def test_unclear_or_impossible_moment_is_refused_with_the_cause(texts, cause):
    for text in texts:
        with pytest.raises(InvalidInput, match=cause):
            parse_moment(text, FRIDAY_NOON)


def test_clock_time_is_the_next_at_which_clocks_show_it():
    rng = random.Random(1)
    for _ in range(2000):
        now = at(rng.choice(["2027-03-13T00:00Z", "2027-11-06T00:00Z"])) + rng.uniform(0, 3 * 86400)
        text = f"{rng.choice([0, 1, *range(3, 24)]):02}:{rng.randrange(60):02}"
        moment = parse_moment(text, now)
        hourly = [moment - 3600 * back for back in range(26) if moment - 3600 * back > now]
        assert [when for when in hourly if time.strftime("%H:%M", time.localtime(when)) == text] == [moment]


def test_any_text_is_refused_or_lies_ahead():
    rng = random.Random(2)
    bits = [*" T:+-.Z9h\u0663", "2027-03-14", "9999-12-31", "23:59", "pm", "fri", "in ", "noon", "00"]
    for _ in range(20_000):
        with contextlib.suppress(InvalidInput):
            assert parse_moment("".join(rng.choices(bits, k=rng.randint(1, 5))), FRIDAY_NOON) > FRIDAY_NOON


@pytest.mark.parametrize("text", ["0.4", "40%", " 40 % ", "4/10", "4 / 10", "0.1\n4e-1\r\n \n", "10%\r40%"])
def test_progress_is_the_fraction_in_the_last_line(text):
    assert parse_progress(text) == 0.4


def test_progress_may_be_none_of_the_work_or_all_of_it():
    assert [parse_progress(text) for text in ("0", "0/5", "1", "100%")] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "text", ["", "40", "-0.1", "101%", "nan", "0/0", "1/inf", "-4/-10", "4/", "0.4\ndone", "1" + "0" * 300]
)
def test_senseless_progress_is_unknown(text):
    assert parse_progress(text) is None
