"""The request language, as objects, flags and files."""

import codecs
import random
from pathlib import Path

import msgspec
import pytest

from tycoon import AllOf, Hosts, InvalidInput, OneOf, read_job
from tycoon.submission import make_spec, make_wants
from tycoon_core.messages.specs import JobSpec

EXAMPLE = Path(__file__).parents[2] / "examples" / "job.toml"


def described(**options):
    return list(map(str, make_wants(options).alternatives()))


def nested(depth):
    request = Hosts(1, time="1h")
    for _ in range(depth - 1):
        request = OneOf(request)
    return request


def test_flags_stand_for_requests():
    assert described(on={"gpu.model=h100": "1h", "gpu.model=a10": "3h"}, gpus=1, require="ssd") == [
        "1h with 1 GPU on 1 host (ssd,gpu.model=h100)",
        "3h with 1 GPU on 1 host (ssd,gpu.model=a10)",
    ]
    assert described(nodes=4, same="rack", time="2h") == ["2h on 4 hosts (in one rack)"]
    assert described(nodes=3, spread="rack", on=[("", "2h")]) == ["2h on 3 hosts (spread by rack)"]


def test_combination_takes_one_of_each_choice_and_the_time_of_its_slowest_part():
    request = AllOf(OneOf(Hosts(1, "a", time="1h"), Hosts(2, "b", time="3h")), Hosts(1, "c", time="2h"))
    assert described(request=request) == [
        "2h on 1 host (a) and 1 host (c)",
        "3h on 2 hosts (b) and 1 host (c)",
    ]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (OneOf(Hosts(1, time="1h"), Hosts(1)), r"At request.one_of\[1\]: there is no run time"),
        (OneOf(Hosts(0, time="1h")), r"At request.one_of\[0\].hosts: it must be a whole number from 1"),
        (Hosts("a=b", time="1h"), "At request.hosts: it must be a whole number"),
        (Hosts(1, time="soon"), "At request.time: "),
        (Hosts(1, time=float("nan")), "At request.time_s: it must be from"),
        (AllOf(Hosts(1), Hosts(1, "a=>1"), time="1h"), r"At request.all_of\[1\].require: "),
        (Hosts(1, time="1h", racks=2), "At request: there is no key 'racks'"),
        (OneOf(), "At request.one_of: it must list 1 to 64"),
        (OneOf([Hosts(1)]), r"At request.one_of\[0\]: a request is a table"),
        ({"one_of": {"time": "1h"}}, "At request.one_of: it must be a list"),
        ({"one_of": [{}], "all_of": [{}]}, "At request: there is both"),
        (AllOf(Hosts(1, gpus=1), Hosts(1), time="1h"), "At request: the parts differ"),
        (AllOf(Hosts(2, same="rack"), Hosts(2, same="rack"), time="1h"), "more than one part sets same"),
        (
            OneOf(Hosts(2, same="row"), same="rack"),
            r"At request.one_of\[0\]: same is set already, at request",
        ),
        (AllOf(Hosts(1), spread="rack", time="1h"), "At request: all_of cannot take"),
        (AllOf(*[OneOf(Hosts(1), Hosts(2))] * 60, time="1h"), "At request: this comes to more than 64"),
        (AllOf(Hosts(1000), Hosts(1000), time="1h"), "at most 16 parts and 1,024 hosts"),
        (nested(9), r"At request(.one_of\[0\]){8}: a request is nested at most 8 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_request_is_refused_with_the_place(request_, message):
    with pytest.raises(InvalidInput, match=message):
        make_wants({"request": request_})


def test_request_of_any_depth_or_with_a_loop_is_refused_at_the_ninth_level():
    (looped := OneOf())["one_of"].append(looped)
    for request in (nested(100_000), looped):
        with pytest.raises(InvalidInput, match="nested at most 8"):
            make_wants({"request": request})
    assert described(request=nested(8)) == ["1h on 1 host"]
    body = '{"command": ["x"], "request": ' + '{"one_of": [' * 50 + "{}" + "]}" * 50 + "}"
    with pytest.raises(InvalidInput, match=r"one_of\[0\]: a request is nested"):
        msgspec.json.decode(body, type=JobSpec)


@pytest.mark.parametrize(
    "options", [{"array": "1-3"}, {"each_line": ["a"]}, {"gpu_mem": "1G"}, {"share": 1}, {"request": {}}]
)
def test_what_cannot_be_planned_is_refused(options):
    with pytest.raises(InvalidInput):
        make_spec(["true"], {"on": {"a": "1h"}, **options})


@pytest.mark.parametrize("seed", range(4))
def test_any_tree_is_either_refused_with_a_place_or_survives_the_wire(seed):
    rng, outcomes = random.Random(seed), set()
    values = [None, 1, 2, -1, 1.5, True, "", "rack", "1h", "a=b", "2G", [], {}, b"x"]

    def tree(depth):
        keys = rng.sample(
            ["hosts", "require", "time", "same", "spread", "cpus", "mem", "gpus"], rng.randint(0, 1)
        )
        node = {key: rng.choice(values) for key in keys}
        if depth and rng.random() < 0.6:
            node[rng.choice(["one_of", "all_of"])] = [tree(depth - 1) for _ in range(rng.randint(0, 3))]
        return node

    for _ in range(500):
        try:
            spec = make_spec(["true"], {"request": tree(3), "time": "1h", "inherit_env": False})
        except InvalidInput as error:
            outcomes.add(error.detail[:10])
        else:
            outcomes.add("sound")
            assert msgspec.json.decode(msgspec.json.encode(spec), type=JobSpec) == spec
    assert outcomes == {"At request", "sound"}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("one_of", "One-Of").replace("time =", "\n\tTIME=").encode(),
    ],
)
def test_job_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    (path := tmp_path / "job.toml").write_bytes(saved(EXAMPLE.read_text()))
    clean, other = (read_job(each) for each in (EXAMPLE, path))
    assert (clean["command"], described(**clean)) == (other["command"], described(**other))
    assert len(described(**clean)) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time = 90", "job.toml: At time: .* with a unit"),
        ("[[request.one_of]]\ntime = 90", r"At request.one_of\[0\].time: 90 has no unit"),
        ("cpu = 2", "no key 'cpu'. Did you mean cpus"),
        ("command = 'a | b'", "no shell reads it"),
        ("gpus = 'two'", "At gpus: Expected `int`"),
        ("command = [", "job.toml is not TOML"),
        ("request = " + "{one_of=[" * 5000, "Line 1 of .*job.toml is nested more than 32 deep"),
    ],
    ids=range(7),
)
def test_bad_job_file_is_refused_with_the_key(tmp_path, text, message):
    (path := tmp_path / "job.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read_job(path)
