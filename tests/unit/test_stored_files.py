"""Stored documents and job logs."""

import os
import random
from pathlib import Path

import pytest

from tycoon_core.errors import InvalidInput
from tycoon_core.files import Document, parse_document, read_document, write_document
from tycoon_hostagent import logfile
from tycoon_hostagent.logfile import FRAME_BYTES, STDERR, STDOUT


class Note(Document, tag="note.v1"):
    text: str


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


def test_document_is_private_and_replaced_whole(tmp_path):
    path = tmp_path / "new" / "note.json"
    write_document(path, Note("a long first version"))
    write_document(path, Note("second"))
    assert read_document(path, Note) == Note("second")
    assert list(path.parent.iterdir()) == [path]
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_document_saved_by_an_editor_with_a_bom_is_read():
    assert parse_document(b'\xef\xbb\xbf{"format": "note.v1", "text": "x"}\r\n', Note, "f") == Note("x")


@pytest.mark.parametrize(
    "data", [b'{"format": "note.v2", "text": "x"}', b'{"format": "note.v1"}', b'{"form', b"", b"\xff", b"[]"]
)
def test_damaged_document_or_another_format_is_refused(data):
    with pytest.raises(InvalidInput, match=r"note\.json is not in the format note\.v1"):
        parse_document(data, Note, "note.json")


def test_log_not_yet_written_is_empty(log):
    assert (logfile.size(log), logfile.read_page(log, 0)) == (0, ([], 0, False))


def test_log_keeps_the_order_of_streams(log):
    for stream, data in [(STDOUT, b"a"), (STDOUT, b"\0"), (STDERR, b"\xff"), (STDOUT, b"b")]:
        logfile.append(log, stream, data)
    assert logfile.read_page(log, 0)[0] == [(STDOUT, b"a\0"), (STDERR, b"\xff"), (STDOUT, b"b")]


def test_long_log_is_read_back_exactly_page_by_page(log):
    rng = random.Random(1)
    written, read = {STDOUT: b"", STDERR: b""}, {STDOUT: b"", STDERR: b""}
    for _ in range(80):
        stream, data = rng.choice([STDOUT, STDERR]), rng.randbytes(rng.choice([1, 999, FRAME_BYTES]))
        logfile.append(log, stream, data)
        written[stream] += data
    offset, more, pages = 0, True, 0
    while more:
        runs, offset, more = logfile.read_page(log, offset)
        pages += 1
        for stream, data in runs:
            read[stream] += data
    assert pages > 1
    assert (read, offset) == (written, logfile.size(log))


def test_half_written_frame_waits_for_its_end(log):
    logfile.append(log, STDOUT, b"one")
    first = logfile.size(log)
    logfile.append(log, STDOUT, b"two")
    for length in reversed(range(first, logfile.size(log))):
        os.truncate(log, length)
        assert logfile.read_page(log, 0) == ([(STDOUT, b"one")], first, False)


def test_offset_inside_a_frame_is_refused(log):
    logfile.append(log, STDOUT, b"some output")
    with pytest.raises(ValueError, match="no frame starts at 6"):
        logfile.read_page(log, 6)


def test_full_disk_leaves_the_log_as_it_was(log, monkeypatch):
    logfile.append(log, STDOUT, b"kept")
    before, write = Path(log).read_bytes(), os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:7]))
        with pytest.raises(OSError, match="full"):
            logfile.append(log, STDOUT, b"does not fit")
    assert Path(log).read_bytes() == before
