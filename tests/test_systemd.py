"""The units are valid, their commands work, and the other commands stay truthful under them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Cluster, eventually, is_alive


@pytest.fixture
def cluster(tmp_path):
    """In a home with an awkward name, with a double in place of systemctl."""
    systemctl = tmp_path / "bin/systemctl"
    systemctl.parent.mkdir()
    double = shlex.join([sys.executable, str(Path(__file__).with_name("systemctl_double.py"))])
    systemctl.write_text(f'#!/bin/sh\nexec {double} "$@"\n')
    systemctl.chmod(0o755)
    cluster = Cluster(tmp_path / '100% "my" $HOME é')
    cluster.env |= {"PATH": f"{systemctl.parent}:{os.environ['PATH']}", "XDG_CONFIG_HOME": str(tmp_path)}
    cluster.cli("up", "--port", "0", "--cpus", "1")
    yield cluster
    cluster.cli("down", "--force")
    cluster.close()
    assert cluster.processes() == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units_and_reads_the_home_as_it_is(cluster, tmp_path):
    units = cluster.cli("systemd", "--dir", tmp_path / "units").stdout.splitlines()
    verify = ["systemd-analyze", "verify", *units]
    done = subprocess.run(verify, capture_output=True, check=True)
    assert (len(units), b"tycoon-" in done.stderr) == (5, False)

    env = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    parsed = subprocess.run(verify, capture_output=True, check=True, text=True, env=env).stdout
    line = next(line for line in parsed.splitlines() if "cluster.launch agent" in line)
    assert shlex.split(line)[-1].replace("\\$\\$", "$") == str(cluster.home)
    assert "KillMode: process" in parsed


def test_services_are_handed_to_systemd_and_back_while_a_job_runs(cluster, tmp_path):
    job = cluster.client().submit(["sleep", "600"])
    job_pid = job.wait(until="started").pid

    def supervised():
        return {int(record.read_text()) for record in tmp_path.glob("*.pid")}

    cluster.cli("systemd", "--install", "--user")
    cluster.kill("agent")
    assert cluster.service("agent")["state"] == "down"
    cluster.cli("up")
    status = cluster.json("status")
    assert {service["pid"] for service in status["services"]} == supervised()
    assert (tmp_path / "systemd/user" / status["systemd"]).exists()
    assert eventually(lambda: job.show().reason is None)
    assert job.show().state == "running"

    cluster.cli("down", "--keep-jobs")
    assert (supervised(), is_alive(job_pid)) == (set(), True)
    cluster.cli("systemd", "--uninstall")
    assert list(tmp_path.glob("systemd/user/*")) == []
