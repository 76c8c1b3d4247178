"""The head's disk fills up. Changes are refused with the cause, and all goes on once there is room."""

import contextlib
import os
import shutil
import subprocess

import pytest

import tycoon
from harness import Cluster, eventually, is_alive
from monitoring import failing


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4g", "disk", folder], check=False).returncode:
        pytest.skip("mounting a small disk takes root")
    cluster = Cluster(folder / "home")
    try:
        cluster.cli("up", "--port", "0", "--cpus", "1")
        yield cluster
        assert cluster.client().audit().problems == []
        assert not any("Traceback" in log.read_text() for log in cluster.home.glob("run/*.log"))
    finally:
        cluster.close()
        cluster.cli("down", "--force", check=False)
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def full(head):
    def resize(size):
        return subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=False).returncode == 0

    disk = head.home.parent
    eventually(lambda: resize(shutil.disk_usage(disk).used))
    try:
        yield
    finally:
        assert resize("4g")


def once_possible(call):
    def attempt():
        with contextlib.suppress(tycoon.Unavailable):
            return call()

    return eventually(attempt, 60)


def test_changes_are_refused_and_jobs_run_on(head, tmp_path):
    user, admin, redis = head.user(income=0, balance=100), head.client().account, head.service("redis")["pid"]
    os.mkfifo(tmp_path / "gate")
    job = user.submit(["sh", "-c", "cat gate; exit 3"], cwd=tmp_path)
    job.wait(until="started")
    with full(head):
        for change in (lambda: user.submit(["true"]), lambda: user.transfer(admin, 1)):
            with pytest.raises(tycoon.Unavailable, match=r"disk is full\. Nothing was changed") as refusal:
                change()
            assert refusal.value.code == "disk_full"
        assert all("disk" in failing(head, service) for service in ("bank", "broker", "agent"))
        (tmp_path / "gate").write_text("written while it was full\n")
    assert (job.wait(60).exit_code, job.logs()) == (3, "written while it was full\n")
    assert once_possible(lambda: user.submit(["true"])).wait(60).exit_code == 0
    assert (user.balance().balance, len(user.jobs()), is_alive(redis)) == (100, 2, True)


def test_redis_that_a_full_disk_has_ended_is_started_again(head):
    user, admin = head.user(income=0, balance=100), head.client().account
    user.transfer(admin, 1)
    with full(head):
        head.kill("redis")
        with pytest.raises(tycoon.Unavailable, match="disk is full"):
            user.jobs()
    once_possible(lambda: user.transfer(admin, 2, idempotency_key="after"))
    assert user.balance().balance == 97
