"""A log can be read from near its end, whatever its frames hold."""

import pytest

from tycoon_core.messages.jobs import NEAR_END
from tycoon_hostagent import logfile


@pytest.mark.parametrize("cap_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    "frame", [b"a line\n" * 40, b"\x01\x00\x00\x00\x09" * 201, bytes(logfile.FRAME_BYTES)], ids=len
)
def test_one_page_brings_the_last_output_and_the_offset_of_the_end(tmp_path, frame, cap_bytes):
    writer, count = logfile.Writer(path := str(tmp_path / "log"), cap_bytes), 1_500_000 // len(frame)
    for data in [frame] * count + [b"the end"]:
        writer.append(logfile.STDOUT, data)
    [(_, data)], offset, more = logfile.read_page(path, NEAR_END)
    assert (offset, more) == (writer.size, False)
    assert data.endswith(b"the end")
    assert data.removesuffix(b"the end").replace(frame, b"") == b""
    assert len(frame) < len(data) < 140_000


def test_a_short_log_comes_whole_and_a_missing_one_empty(tmp_path):
    path = str(tmp_path / "log")
    assert logfile.read_page(path, NEAR_END) == ([], 0, False)
    logfile.append(path, logfile.STDERR, b"all")
    assert logfile.read_page(path, NEAR_END) == ([(logfile.STDERR, b"all")], 8, False)
