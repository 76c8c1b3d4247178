"""Team files as people save them, and refusals that say where the fault is."""

import io
import re
from pathlib import Path

import pytest

from tycoon import team_file
from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.messages.policy import PolicyInfo
from tycoon_core.messages.teams import Amount
from tycoon_core.tables import MAX_FILE_BYTES

EXAMPLE = (Path(__file__).parents[2] / "examples/teams.toml").read_text()


def read(text):
    return team_file.load(io.BytesIO(text if isinstance(text, bytes) else text.encode()))[0]


def test_values_are_written_as_people_say_them():
    teams = {team.name: team for team in read(EXAMPLE).teams}
    vision, teaching = teams["research.vision"], teams["teaching"]
    assert (vision.min, vision.max) == (Amount(percent=25), Amount(64, 256 << 30, 8))
    assert (vision.members, teaching.members) == ({"ada": 2, "@phd": 1}, {"@students": 1})
    assert (teaching.job_time_s, teaching.job_mem_bytes) == (4 * 3600, 64 << 30)


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.replace("\n", "\r"),
        EXAMPLE.encode("utf-16"),
        ("# Équipes\n" + EXAMPLE).encode("cp1252"),
        "\n\n" + EXAMPLE.replace("\n", " \t\n\n  ").rstrip(),
        re.sub(r"(?m)^\w+", lambda key: key[0].upper().replace("_", "-"), EXAMPLE),
        EXAMPLE.replace("[team.teaching", "[Team.teaching").replace("[currency", "[CURRENCY"),
        EXAMPLE.replace("team.research.vision", 'team."research.vision"').replace('"fair"', '"Fair"'),
        EXAMPLE.replace('{ cpus = 64, gpus = 8, mem = "256G" }', '"CPUs=64, gpus=8, mem=256 GB"'),
    ],
    ids=range(9),
)
def test_file_reads_the_same_however_it_was_saved(saved):
    assert read(saved) == read(EXAMPLE)


@pytest.mark.parametrize(
    "text",
    [
        EXAMPLE,
        '[team.a.1-b]\nmembers = { "a.b@c" = 0.000001, "*" = 1.5, "@domain users" = 1 }\nstopped = true\n'
        'job_time = "90.25s"\njob_mem = "1234567B"\nmax_running = 0\nmin = "0.00001%"\n'
        'max = { percent = 33.3, gpus = 0, mem = "0G" }',
    ],
    ids=["example", "odd"],
)
def test_export_reads_back_the_same(text):
    policy = read(text)
    assert team_file.load(io.BytesIO(team_file.dump(PolicyInfo(7, policy, 0)).encode())) == (policy, 7)


def test_missing_parents_are_made():
    assert [team.name for team in read('[team."a.b.c"]\n[team.a-b]').teams] == ["a", "a.b", "a.b.c", "a-b"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[team.a]\nwieght = 2", "team a, there is no key 'wieght'.*Did you mean weight"),
        ("[team.a]\nmaxx = { cpus = 2 }", "a.maxx.*Did you mean max"),
        ("[team.a]\nmax = { cpu = 2 }", "team a, max.*Did you mean cpus"),
        ("[teams.a]", "top.*Did you mean team"),
        ("[currency]\nsaving_hours = 2", r"\[currency\].*Did you mean savings_hours"),
        ("[team]\nweight = 2", "team.weight must be a table"),
        ("[[team]]", "must be a table"),
        ("[team.a]\nweight = 1\nWeight = 2", "weight is given twice"),
        ('[team.a.b]\nweight = 2\n[team."a.b"]\nweight = 3', "a.b is given twice"),
        ("[team.a]\n[team.A]", "letter case"),
        ('[team."a b"]', "cannot be a team's name"),
        ('[team."a.order"]', "order is a key"),
        ("[team.a.b.c.d.e.f.g.h.i]", "up to 8 parts"),
        ("".join(f"[team.t{n}]\n" for n in range(1001)), "at most 1,000 teams"),
        ("[team.a]\nweight = ", "not TOML"),
        ("x = " + "[" * 100_000, "Line 1 .* nested more than 32 deep"),
        ("[team.a]\njob_mem = 64", "job_mem.*unit"),
        ("[team.a]\njob_time = 60", "job_time.*unit"),
        ("[team.a]\nmin = 25", "min.*25%"),
        ("[team.a]\nmin = {}", "min is empty"),
        ('[team.a]\nmax = "101%"', "max.percent must be"),
        ("[team.a]\nmax_running = 1.5", "whole number"),
        ('[team.a]\nstopped = "yes"', "true or false"),
        ('[team.a]\norder = "lifo"', "bid, fifo or fair"),
        ('[team.a]\nadmins = ["a b"]', "admins has 'a b'"),
        ("[team.a]\nmembers = [1]", "members.*list of names"),
        ("[team.a]\nmembers = { a.b = 1 }", "quotes"),
        ("[currency]\nopening_hours = 100", "above savings_hours"),
        ('[team.a]\nmin = "50%"\nmax = "40%"', "team a, max is 40%"),
        ('[team.a]\nmin = "cpus=4"\nb.min = "cpus=3"\nc.d.min = "cpus=2"', "team a, min is 4 cpus.*5 cpus"),
        ('[team.a]\nmax = "mem=1G"\nb.c.min = "mem=2G"', "team a, max is 1 GiB"),
        ('[team]\na.min = "60%"\nb.c.min = "41%"', "a, b add up to 101%"),
        ('[team.a]\njob_mem = "1G"\nb.default_mem = "2G"', "team a.b, default_mem.*job_mem of a"),
        ('[team]\na.default_for = ["ada"]\nb.c.default_for = ["ada"]', "default_for names ada"),
    ],
    ids=lambda text: text[:30],
)
def test_fault_is_named_with_its_place(text, said):
    with pytest.raises(InvalidInput, match=said):
        read(text)


@pytest.mark.parametrize("number", ["nan", "inf", "-1", "true", "1e300", "9" * 30, "[1]", "2027-01-01"])
def test_bad_number_is_refused_everywhere(number):
    places = ["income", "revision", "currency.income", "currency.savings_hours", "currency.ceiling"]
    places += [f"team.a.{key}" for key in ("weight", "members.ada", "max.cpus", "min.mem", "max_waiting")]
    for place in places:
        with pytest.raises(InvalidInput, match=re.escape(place.removeprefix("team.a.").split(".")[0])):
            read(f"{place} = {number}")


def test_mins_that_make_exactly_the_whole_are_accepted():
    assert len(read("".join(f'[team.t{n}]\nmin = "0.1%"\n' for n in range(1000))).teams) == 1000


def test_huge_file_is_refused():
    with pytest.raises(TooLarge):
        read("#" * (MAX_FILE_BYTES + 1))
