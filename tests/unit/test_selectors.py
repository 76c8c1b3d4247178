"""Selectors, preferences and spreads as people type them."""

import contextlib
import random

import pytest

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.hosts import check_labels
from tycoon_core.selectors import Preference, Spread, parse_preferences, parse_selector, parse_spread

HOST = {
    "arch": "x86_64",
    "cores": "16",
    "load": "0.5",
    "mem": "23.5g",
    "kernel": "6.10.3",
    "os.version": "22.10",
    "gpu.driver": "570.86",
    "gpu.model": "a100",
    "odd": "inf",
}


def accepts(text):
    return all(requirement.matches(HOST) for requirement in parse_selector(text))


def refusal(parse, text):
    with pytest.raises(InvalidInput) as caught:
        parse(text)
    assert caught.value.code == "bad_selector"
    return str(caught.value)


@pytest.mark.parametrize(
    ("met", "unmet"),
    [
        ("  ", "rack"),
        ("arch", "!arch"),
        ("! rack", "rack=r1"),
        ("ARCH == X86_64", "arch=x86"),
        ("rack!=r1", "arch!=x86_64"),
        ("gpu.model IN (A100, h100)", "rack in (r1)"),
        ("rack notin (r1)", "gpu.model NotIn(a100,h100)"),
        ("cores>8,cores<=16.0", "cores>8,cores<16"),
        ("load>0.25", "load>0.50"),
        ("mem>=24064M", "mem>24064M"),
        ("mem > 16 GiB, arch", "mem>=1T"),
        ("kernel>=6.8", "kernel>=6.11"),
        ("kernel>6", "kernel>6.10.3.0"),
        ("os.version>22.4", "os.version<22.10.0"),
        ("gpu.driver<570.124", "gpu.driver>=570.124"),
        ("cores>0", "rack<5"),
        ("odd", "odd>5"),
        ("cores<100", "cores<1G"),
    ],
)
def test_selector_tells_hosts_apart(met, unmet):
    assert accepts(met)
    assert not accepts(unmet)


def test_spellings_of_one_requirement_are_equal():
    one, other = parse_selector("A == B, c IN (y , x,y), !d, e"), parse_selector("a=b,c in(x,y),!d,e,e")
    assert len({one, other}) == 1
    assert [str(requirement) for requirement in one] == ["a=b", "c in (x,y)", "!d", "e"]


def test_refusal_points_at_the_fault():
    assert refusal(parse_selector, "gpu in (a,").startswith(
        "The selector 'gpu in (a,' has a fault at character 11, after 'gpu in (a,': a value or ) is missing."
    )


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("cores=>8", "Write >="),
        ("a=1 && b=2", "comma, which means AND"),
        ("a AND b", "comma, which means AND"),
        ("a, and b", "comma, which means AND"),
        ("a=1 || a=2", "alternatives"),
        ("a=1 or a=2", "alternatives"),
        ("a=1 b=2", "Put a comma"),
        ("a='x'", "quotes"),
        ("a=1,", "last comma"),
        ("a not in (x)", "notin"),
        ("a in [x]", "round brackets"),
        ("a in ()", "a value"),
        ("a=(x,y)", "a in (A,B)"),
        ("!a=x", "a!=VALUE"),
        ("a=rtx*", "wildcards"),
        ("mem>=64", "mem>=64G"),
        ("GPU.mem=24", "unit"),
        ("gpu.model>a100", "not a number"),
        ("cores>nan", "not a number"),
        ("os.version>2G", "not a version"),
        ("a" * 64, "63 characters"),
        (",".join(["a"] * 65), "64 requirements"),
    ],
)
def test_slip_is_refused_with_advice(text, advice):
    assert advice in refusal(parse_selector, text)


@pytest.mark.parametrize("text", ["a" * 10**7, "a=\x1b[2J\n", "a=\udcff"], ids=["long", "escape", "bytes"])
def test_refusal_is_one_short_printable_line(text):
    message = refusal(parse_selector, text)
    assert message.isprintable()
    assert len(message) < 300


def test_any_text_is_refused_or_survives_its_canonical_form():
    rng, parsed = random.Random(1), 0
    bits = [*"!=<>(),,;: '\u0663", " in ", " notin ", "arch", "mem", "kernel", "8", "6.8", "4G", "x", ">="]
    for _ in range(20_000):
        with contextlib.suppress(InvalidInput):
            found = parse_selector("".join(rng.choices(bits, k=rng.randint(1, 6))))
            parsed += 1
            if parse_selector(",".join(map(str, found))) != found:
                pytest.fail(f"{found} changed")
            for requirement in found:
                assert requirement.matches(HOST) in (True, False)
    assert parsed > 1000


def test_every_label_can_be_selected():
    rng = random.Random(2)
    for _ in range(500):
        key, value = (
            rng.choice("a7") + "".join(rng.choices("az09_./-", k=rng.randint(0, 62))) for _ in range(2)
        )
        check_labels({key: value})
        assert parse_selector(f"{key}={value}".upper())[0].matches({key: value})


def test_preferences_weigh_100_unless_told():
    assert parse_preferences("80:gpu.model=a100,cores>8; rack=r1") == (
        Preference(80, parse_selector("gpu.model=a100,cores>8")),
        Preference(100, parse_selector("rack=r1")),
    )
    assert parse_preferences(" ") == ()


@pytest.mark.parametrize(
    "text", ["0:a", "101:a", "0.5:a", "-1:a", "rack:r1", "80:", "a;;b", "a,;b", "a;" * 17]
)
def test_senseless_preference_is_refused(text):
    assert "The preference" in refusal(parse_preferences, text)


def test_spread_allows_one_unless_told():
    assert parse_spread("Rack") == Spread("rack", 1)
    assert parse_spread(" rack = 2 ") == Spread("rack", 2)


@pytest.mark.parametrize("text", ["", "=2", "rack=", "rack=0", "rack=r1", "rack=1.5", "rack,zone"])
def test_senseless_spread_is_refused(text):
    assert "rack=2" in refusal(parse_spread, text)
