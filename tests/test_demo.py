"""The demo and the example run real jobs, and the demo leaves nothing behind however it ends."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TYCOON, Cluster, eventually, family, is_alive
from tycoon_hostagent.drivers.base import Unsupported
from tycoon_hostagent.drivers.cgroup import own_group


@contextlib.contextmanager
def demo(folder, *options, stdout=subprocess.PIPE):
    """Its temporary files, and the home that it must not make, are all in `folder`."""
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "TMPDIR": str(folder), "TYCOON_HOME": f"{folder}/own"}
    env |= {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    with subprocess.Popen(
        [TYCOON, "demo", *options],
        env=env,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def traces(process, folder):
    """Once a job runs: every process of the demo, and the cgroups that were made for them."""
    [home] = eventually(lambda: [path.parent for path in folder.glob("*/cluster.json")], 60)
    with Cluster(home).client() as admin:
        eventually((home / "identities/alice.json").exists, 60)
        job = eventually(lambda: next((job for job in admin.jobs(everyone=True) if job.pid), None))
    groups = []
    for controller in (None, "cpu", "cpuacct"):
        with contextlib.suppress(Unsupported):
            groups.append(own_group(controller, job.pid).parent)
    pids = family(process.pid)
    assert job.pid in pids
    return pids, [group for group in groups if group.name.startswith("tycoon-")]


def leftovers(folder, pids, groups):
    return [*folder.iterdir(), *filter(is_alive, pids), *filter(Path.exists, groups)]


@pytest.mark.measures
def test_demo_shows_shares_following_bids_and_then_the_bill(tmp_path):
    with demo(tmp_path, "--seconds", "8") as process:
        made = traces(process, tmp_path)
        text, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert "\x1b" not in text
    assert "Price: free" in text
    rows = re.findall(r"^(\w+) +([\d,]+) +(\d+)%\D+(\d+)%", text, re.MULTILINE)
    assert [row[:3] for row in rows[3:]] == [
        *(("alice", "100", "10"), ("bob", "200", "20"), ("carol", "700", "70")),
        *(("alice", "2,100", "70"), ("bob", "200", "7"), ("carol", "700", "23")),
    ]
    alice, bob, carol = (int(row[3]) for row in rows[-3:])
    assert alice > carol > bob
    assert re.findall(r"^(\w+) .* 2,400\.000 .* -\d", text, re.MULTILINE) == ["alice", "bob", "carol"]
    assert "The books balance." in text
    assert leftovers(tmp_path, *made) == []


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_interrupted_demo_leaves_nothing_behind(tmp_path, name):
    with demo(tmp_path) as process:
        made = traces(process, tmp_path)
        process.send_signal(signal.Signals[name])
        if name == "SIGKILL":
            eventually(lambda: not leftovers(tmp_path, *made))
        else:
            assert process.wait() == 130
            assert leftovers(tmp_path, *made) == []
        assert process.stderr.read() == ""


def test_demo_whose_terminal_closes_leaves_nothing_behind(tmp_path):
    terminal, screen = pty.openpty()
    with demo(tmp_path, stdout=screen) as process:
        os.close(screen)
        made, seen = traces(process, tmp_path), b""
        while b"Price" not in seen:
            seen += os.read(terminal, 4096)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        process.wait()
        assert leftovers(tmp_path, *made) == []
        assert "Traceback" not in process.stderr.read()


def test_demo_interrupted_while_starting_leaves_nothing_behind(tmp_path):
    with demo(tmp_path) as process:
        eventually(lambda: list(tmp_path.glob("*/run/bank.pid")), 60)
        process.terminate()
        assert process.wait() == 130
    assert list(tmp_path.iterdir()) == Cluster(tmp_path).processes() == []


@pytest.mark.measures
def test_rebid_example_moves_the_shares_and_cancels_its_jobs(cluster):
    example = Path(__file__).parent.parent / "examples/rebid.py"
    text = subprocess.check_output([sys.executable, example], env=cluster.env, text=True)
    assert re.findall(r"buys ([\d.]+)", text) == ["0.50", "0.50", "0.20", "0.80"]
    assert cluster.client().jobs(finished=0) == []
