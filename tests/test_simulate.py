"""`tycoon simulate` as people run it: with no cluster, in a folder of their own."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

import tycoon_sim
from harness import TYCOON, eventually, family, is_alive

QUICK = ("--jobs", "60", "--seeds", "1", "--policy", "fair")


def simulate(folder: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [TYCOON, "simulate", *words], cwd=folder, capture_output=True, text=True, check=False
    )


def test_generated_trace_is_compared_under_every_policy(tmp_path: Path) -> None:
    done = simulate(tmp_path, "--jobs", "150", "--seeds", "2")
    assert done.returncode == 0, done.stderr
    assert "Replayed 100%" in done.stderr
    page = (tmp_path / "tycoon-report.html").read_text()
    for text in done.stdout, page:
        assert "Urgencies are drawn" in text
        assert all(name in text for name in tycoon_sim.POLICIES)
    assert "<svg" in page
    assert not re.search(r"<script|<link|src=|href=|@import|url\(", page)


def test_json_and_the_library_agree_however_many_processes_run(tmp_path: Path) -> None:
    options = "--jobs 150 --seeds 2 --load 1.2 --policy market,fifo --processes 3 --json --no-report"
    printed = json.loads(simulate(tmp_path, *options.split()).stdout)
    direct = tycoon_sim.simulate(jobs=150, seeds=2, load=1.2, policies=["fifo", "market"], processes=1)
    fifo, market = (printed["policies"][name]["weighted_delay_s"] for name in ("fifo", "market"))
    assert fifo["runs"] == direct.policies["fifo"]["weighted_delay_s"].runs
    assert fifo["times_market"] == pytest.approx(fifo["mean"] / market["mean"])
    assert (printed["load"], printed["seeds"]) == (1.2, [1, 2])
    assert not [*tmp_path.iterdir()]


def test_what_a_trace_says_stays_text(tmp_path: Path) -> None:
    name = "<b>\x1b[2J.txt"
    (tmp_path / name).write_text(
        "JobID|User|Submit|Start|Elapsed|NCPUS\n"
        "1|<i>|2025-03-01T09:00:00|2025-03-01T09:00:00|00:01:00|2\n"
        "2|bo|<img x>|2025-03-01T09:00:00|00:01:00|2\n"
    )
    done = simulate(tmp_path, name, "--policy", "fair")
    page = (tmp_path / "tycoon-report.html").read_text()
    assert "(line 3): Submit is not a time" in done.stdout
    assert "\x1b" not in done.stdout
    assert "&lt;img x&gt;" in page
    assert not re.search("<b>|<i>|<img", page)


def test_report_replaces_only_a_report_and_is_checked_before_the_work(tmp_path: Path) -> None:
    (tmp_path / "thesis.html").write_text("mine")
    for path, cause in ("thesis.html", "is not a report"), ("absent/report.html", "cannot be written"):
        done = simulate(tmp_path, *QUICK, "--report", path)
        assert (done.returncode, cause in done.stderr, "Replayed" in done.stderr) == (1, True, False)
    assert (tmp_path / "thesis.html").read_text() == "mine"
    assert [simulate(tmp_path, *QUICK).returncode for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--load 90", "write 0.9"),
        ("--load nan", "between 0.01 and 10"),
        ("--policy lottery", "Choose from market"),
        ("--seeds 0", "between 1 and 100"),
        ("--cores 0", "between 1 and"),
        ("absent.swf", "No such file"),
    ],
)
def test_bad_options_are_refused_with_their_cause(tmp_path: Path, words: str, cause: str) -> None:
    done = simulate(tmp_path, *words.split())
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


Busy = tuple[subprocess.Popen[str], list[int]]


@pytest.fixture
def busy(tmp_path: Path) -> Iterator[Busy]:
    """A long simulation, and the processes of its two replays."""
    with subprocess.Popen(
        [TYCOON, "simulate", "--jobs", "10000", "--load", "5", "--policy", "fair", "--processes", "2"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as command:
        try:
            eventually(lambda: len(family(command.pid)) == 3)
            yield command, family(command.pid)[1:]
        finally:
            command.kill()


def test_ctrl_c_ends_every_replay_quietly(busy: Busy, tmp_path: Path) -> None:
    command, replays = busy
    os.killpg(command.pid, signal.SIGINT)
    assert "Traceback" not in command.communicate()[1]
    assert command.returncode == 130
    assert not any(map(is_alive, replays))
    assert not [*tmp_path.iterdir()]


def test_replays_do_not_outlive_a_killed_command(busy: Busy) -> None:
    command, replays = busy
    command.kill()
    eventually(lambda: not any(map(is_alive, replays)))


def test_a_killed_replay_is_reported(busy: Busy) -> None:
    command, replays = busy
    os.kill(replays[0], signal.SIGKILL)
    assert "A replay was killed" in command.communicate()[1]
    assert command.returncode == 1
