"""No input makes a parser do anything but answer or refuse. `loadtests/fuzzing.py` runs this for longer."""

import io

import pytest

from fuzz.damage import damaged, run
from fuzz.parsers import TARGETS
from tycoon_core.errors import InvalidInput
from tycoon_core.tables import read_toml


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused(name):
    target = TARGETS[name]
    if name != "http_reply":  # Most of its samples are refusals.
        for sample in target.samples:
            target.parse(sample)
    run(target, damaged(target), 30)


@pytest.mark.parametrize(
    "line",
    ["request = " + "{one_of = [" * 10**5, "a." * 10**6 + "b = 1", "[" + '"a".' * 10**5 + "b]"],
    ids=len,
)
def test_deep_toml_is_refused_with_its_line(line):
    before = f'a = """\\""" {"[" * 50}\n"""  # {"{" * 50}\nb = [{"1.5, [], " * 50}\'{"." * 50}\\\']\n'
    assert read_toml(io.BytesIO(before.encode()), "job", "bad_request").keys() == {"a", "b"}
    with pytest.raises(InvalidInput, match=r"Line 4 of .* nested more than 32 deep"):
        read_toml(io.BytesIO((before + line).encode()), "job", "bad_request")
