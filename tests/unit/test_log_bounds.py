"""A log's cap, and how long logs are kept."""

import os
import random
import re
import time

import pytest

from tycoon_hostagent import logfile
from tycoon_hostagent.log_retention import LogRetention
from tycoon_hostagent.logfile import FRAME_BYTES, STDOUT

MIB, DAY_S = 1 << 20, 86400


def read_on(path, offset):
    """The output, the notices, and the next offset."""
    streams, more = {STDOUT: b"", logfile.GAP: b""}, True
    while more:
        runs, offset, more = logfile.read_page(path, offset)
        for stream, data in runs:
            streams[stream] += data
    return streams[STDOUT], streams[logfile.GAP], offset


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("seed", range(3))
def test_capped_log_keeps_both_ends_and_a_reader_who_keeps_up_misses_nothing(tmp_path, seed):
    dice, log = random.Random(seed), logfile.Writer(str(tmp_path / "log"), MIB)
    written, followed, offset = b"", b"", 0
    while log.size < 3 * MIB:
        log.append(STDOUT, data := dice.randbytes(dice.choice([1, 3000, 40000, FRAME_BYTES])))
        output, notices, offset = read_on(log.path, offset)
        written, followed = written + data, followed + output + notices
        assert bool(log.dropped_bytes) == (log.size > MIB)
        assert on_disk(tmp_path) == log.size - log.dropped_bytes <= MIB
    assert (followed, offset, logfile.size(log.path)) == (written, log.size, log.size)
    output, notices, _ = read_on(log.path, 0)
    assert output.startswith(written[: MIB * 3 // 8])
    assert output.endswith(written[-MIB * 3 // 8 :])
    (dropped,) = re.findall(rb"([\d.]+) MiB of this log was dropped", notices)
    assert float(dropped) == pytest.approx((len(written) - len(output)) / MIB, abs=0.06)


def test_log_without_a_cap_is_one_file(tmp_path):
    log = logfile.Writer(str(tmp_path / "log"), 0)
    for _ in range(40):
        log.append(STDOUT, bytes(FRAME_BYTES))
    assert (os.listdir(tmp_path), on_disk(tmp_path)) == (["log"], log.size)


class Shelf:
    """An agent's logs, kept for ten days."""

    def __init__(self, folder):
        self.folder, self.monotonic_s = folder, 5e6
        (folder / "logs").mkdir()
        self.restart()

    def restart(self):
        self.retention = LogRetention(self.folder, 10 * DAY_S, lambda: self.monotonic_s)

    def write(self, job, frames=1):
        log = logfile.Writer(f"{self.folder}/{logfile.log_path(job, None, 1)}", MIB)
        for _ in range(frames):
            log.append(STDOUT, bytes(FRAME_BYTES))
        return log.path

    def after(self, days, running=()):
        self.monotonic_s += days * DAY_S
        self.retention.sweep({logfile.log_path(job, None, 1) for job in running})
        return {name.partition(".")[0] for name in os.listdir(self.folder / "logs")}


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path)


def test_log_goes_with_its_segments_when_its_attempt_has_been_over_long_enough(shelf):
    shelf.write(1, frames=20)
    shelf.write(2)
    (shelf.folder / "logs/notes.txt").touch()
    assert shelf.after(0, running=[2]) == shelf.after(9.9, running=[2]) == {"1", "2", "notes"}
    assert shelf.after(0.2, running=[2]) == shelf.after(100, running=[2]) == {"2", "notes"}
    assert shelf.after(1) == shelf.after(9.9) == {"2", "notes"}
    assert shelf.after(0.2) == {"notes"}


def test_neither_the_wall_clock_nor_a_reboot_makes_a_log_old_or_new(shelf, monkeypatch):
    os.utime(shelf.write(1), (0, 0))
    assert shelf.after(0) == shelf.after(6) == {"1"}
    monkeypatch.setattr(time, "time", lambda: 4e9)
    for shelf.monotonic_s in (1, 9e9):
        shelf.restart()
        assert shelf.after(0) == shelf.after(1.5) == {"1"}
    assert shelf.after(1.5) == set()


def test_new_log_under_an_old_name_starts_afresh(shelf):
    os.utime(shelf.write(1), (0, 0))
    shelf.after(0)
    shelf.write(1)
    assert shelf.after(11) == {"1"}
    assert shelf.after(11) == set()


def test_damaged_record_of_ages_only_keeps_logs_longer(shelf):
    shelf.write(1)
    shelf.after(0)
    next(shelf.folder.glob("log-ages*")).write_bytes(b"rubbish" * 1000)
    assert shelf.after(11) == shelf.after(1) == {"1"}
    assert shelf.after(11) == set()
