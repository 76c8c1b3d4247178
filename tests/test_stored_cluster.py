"""Homes and backups of 0.2.0 and 0.3.0 open whole. `stored/store.py` made them, and tells what is in them."""

import os
import shutil
from pathlib import Path

import pytest

from harness import Cluster
from keeping import redis_version
from tycoon_cli.cluster import backups
from tycoon_core.service.redis_urls import parse_version

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=["format-2 home", "format-2 backup", "format-3 home", "format-3 backup"])
def opened(request, tmp_path):
    cluster, (name, kind) = Cluster(tmp_path / "home"), request.param.split()
    if kind == "home":
        shutil.copytree(STORED / name, cluster.home)
        cluster.cli("up", "--port", "0")
    else:
        made_by = backups.read_contents(STORED / name / "backup.zip").redis_version
        if redis_version() < parse_version(made_by):
            pytest.skip(f"the backup takes Redis {made_by}")
        cluster.cli("restore", STORED / name / "backup.zip", "--port", "0")
    cluster.is_whole_home = kind == "home"
    yield cluster
    cluster.close()
    cluster.cli("down", "--force")
    assert cluster.processes() == []


def test_books_teams_keys_and_jobs_are_all_there(opened):
    admin, alice = opened.client(), opened.client("alice")
    report = admin.audit()
    assert (report.problems, report.checkpoint > 0) == ([], True)
    assert admin.transfer("alice", 12.5, memo="lunch", idempotency_key="lunch").entry <= report.entries
    assert (admin.balance().team, [each.name for each in admin.invitations()]) == ("vision", ["bob"])
    assert [alice.show(job).reason for job in (1, 2, 4)] == ["exit_code", "tasks_failed", "cancelled"]
    charged = alice.wait(3, 60)
    if opened.is_whole_home:
        assert (charged.exit_code, charged.spent > 0.5) == (137, True)
        assert (alice.logs(1, "stderr"), alice.logs(2)) == ("err\n", "a\nb\nc\n")
        assert alice.balance().balance == pytest.approx(1012.5 - charged.spent)
    else:
        assert charged.reason == "host_lost"
    assert [alice.show(job).state for job in (5, 6)] == ["pending"] * 2
    if os.geteuid() == 0:  # Alice's jobs run as root.
        opened.cli("drain", "--undo", "lab")
        alice.rerun(2)
        assert [alice.wait(job, 60).state for job in (2, 5, 6)] == ["succeeded"] * 3
        assert (alice.logs(2, task=2), alice.logs(5)) == ("b\n", "kept\nkept\n")
    assert admin.audit().problems == []
