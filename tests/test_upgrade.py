"""A home that the first release wrote opens whole.

`stored/format-1` is such a home, with throwaway keys. On its host `lab`, alice's job 1 has failed, her job 2
was killed while the cluster was down, root's job 3 was cancelled, and her job 4 waits with WORD=kept.
"""

import os
import shutil
from pathlib import Path

import pytest

from harness import Cluster

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def upgraded(tmp_path):
    cluster = Cluster(shutil.copytree(STORED / "format-1", tmp_path / "home"))
    cluster.cli("up", "--port", "0")
    yield cluster
    cluster.cli("down", "--force")
    assert cluster.processes() == []


def test_jobs_logs_keys_and_books_of_the_first_release_survive_the_upgrade(upgraded):
    alice = upgraded.client("alice")
    killed, waiting = alice.wait(2, 30), alice.wait(4, 30)
    assert (killed.reason, killed.exit_code, killed.budget) == ("signal", 137, 50)
    assert killed.spent > 0.3
    if os.geteuid() == 0:  # Alice's jobs run as root.
        assert (waiting.state, alice.logs(4)) == ("succeeded", "kept\n")
    for _ in range(2):
        first = alice.show(1)
        assert (first.exit_code, first.host, first.attempt) == (3, "lab", 1)
        assert [alice.logs(1, "stdout"), alice.logs(1, "stderr"), alice.logs(2)] == [
            "out\n",
            "err\n",
            "begun\n",
        ]
        assert [job.state for job in alice.jobs(everyone=True)][:3] == ["failed", "failed", "cancelled"]
        assert alice.hosts()[0].labels["rack"] == "r1"
        upgraded.kill("broker")
        upgraded.cli("up")
    command = ["sh", "-c", "echo out; echo err >&2; exit 3"]
    assert "lunch" in [line.memo for line in alice.statement().lines]
    assert upgraded.client().transfer("alice", 12.5, memo="lunch", idempotency_key="lunch").entry < 10
    umask = os.umask(0o022)
    try:
        assert alice.submit(command, idempotency_key="first", inherit_env=False, cwd="/").id == 1
    finally:
        os.umask(umask)
    assert alice.audit().problems == []
    upgraded.client().add_team("lab", members=["alice"])
    assert (alice.balance().team, alice.audit().problems) == ("lab", [])
