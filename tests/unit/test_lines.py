"""Files of lines, one per task, as people really save them."""

import random
import subprocess
import sys

import pytest

from tycoon.lines import read_lines
from tycoon_core.errors import InvalidInput
from tycoon_core.ranges import MAX_LINE_BYTES, MAX_LINES_BYTES


@pytest.fixture
def saved(tmp_path):
    def save(data):
        path = tmp_path / "inputs.txt"
        path.write_bytes(data)
        return path

    return save


def test_lines_keep_their_bytes_however_they_were_saved(saved):
    rng = random.Random(1)
    lines = [b"a  b\tc", "voil\xe0".encode(), b"caf\xe9", b"# '$x' \\", "a\u2028b".encode(), b"0", b"0"]
    for _ in range(300):
        ending = rng.choice([b"\n", b"\r\n", b"\r", b"\r\r\n", b" \t\n  ", b"\n \n\n"])
        start = rng.choice([b"", b"\xef\xbb\xbf"]) + rng.choice([b"", ending])
        assert read_lines(saved(start + ending.join(lines) + rng.choice([b"", ending]))) == b"\n".join(lines)


def test_million_lines_all_arrive(saved):
    lines = b"\n".join(b"%d" % number for number in range(1_000_000))
    assert read_lines(saved(lines.replace(b"\n", b"\r\n") + b"\n" * 600_000 + b"end")) == lines + b"\nend"


def test_dash_reads_standard_input():
    program = "from tycoon.lines import read_lines; print(read_lines('-'))"
    assert subprocess.check_output([sys.executable, "-c", program], input=b"a\r\n\r\nb") == b"b'a\\nb'\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"\xef\xbb\xbf \r\n\n", "empty", id="blank"),
        pytest.param("a\n".encode("utf-16-le"), "UTF-16", id="utf-16"),
        pytest.param("\u65e5\u672c".encode("utf-16"), "UTF-16", id="utf-16 without NUL"),
        pytest.param(b"\x7fELF\0", "binary", id="binary"),
    ],
)
def test_file_without_lines_of_text_is_refused_with_the_cause(saved, data, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        read_lines(saved(data))
    assert "inputs.txt" in caught.value.detail


def test_long_line_is_refused_by_the_number_an_editor_shows(saved):
    longest = b"x" * MAX_LINE_BYTES
    assert read_lines(saved(longest + b"\r\n")) == longest
    with pytest.raises(InvalidInput, match="Line 400001 of"):
        read_lines(saved(b"a\r\n\r\n" * 200_000 + longest + b"x"))


@pytest.mark.parametrize(
    ("line", "count", "cause"),
    [(b"x", MAX_LINES_BYTES + 1, "32 MiB"), (b"x\n", 10_000_001, "10,000,000 lines")],
)
def test_huge_file_is_refused(saved, line, count, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_lines(saved(line * count))


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_unreadable_path_is_refused_with_the_cause(tmp_path, name, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_lines(bytes(tmp_path / name))
