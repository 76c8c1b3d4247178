"""A backup of a running cluster brings back its books, its keys and its waiting jobs."""

import zipfile

import pytest

import tycoon
from harness import running_cluster


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A cluster, its backup, and a user with a job that has failed and one that waits."""
    path = tmp_path_factory.mktemp("backups") / "lab.zip"
    with running_cluster("--cpus", "1") as cluster:
        admin, user = cluster.client(), cluster.user(income=0, balance=100)
        user.transfer(admin.account, 10, memo="before", idempotency_key="before")
        assert user.submit(["sh", "-c", "exit 3"]).wait().exit_code == 3
        admin.drain(admin.hosts()[0].name, wait=False)
        user.submit(["sh", "-c", "echo $WORD"], env={"WORD": "kept"})
        cluster.cli("backup", path)
        user.transfer(admin.account, 20, memo="after")
        yield cluster, path, user.account


def check_restored(cluster, name):
    admin, user = cluster.client(), cluster.client(name)
    user.transfer(admin.account, 10, memo="before", idempotency_key="before")
    assert (user.balance().balance, user.show(1).exit_code, user.show(2).state) == (90, 3, "pending")
    cluster.cli("drain", "--undo", admin.hosts()[0].name)
    assert (user.wait(2, 30).exit_code, user.logs(2)) == (0, "kept\n")
    assert user.submit(["true"]).id > 10_000


def test_backup_is_private_and_restores_into_a_new_home(saved):
    cluster, path, name = saved
    assert path.stat().st_mode & 0o077 == 0
    copy = cluster.guest()
    assert b"The audit passes" in copy.cli("restore", path, "--port", "0").stdout
    check_restored(copy, name)
    assert cluster.client(name).balance().balance == 70


def test_backup_replaces_only_an_earlier_backup(saved, tmp_path):
    cluster, path, _ = saved
    (thesis := tmp_path / "thesis.tex").write_text("years of work")
    assert b"not a backup of this cluster" in cluster.cli("backup", thesis, check=False).stderr
    assert thesis.read_text() == "years of work"
    (earlier := tmp_path / "earlier.zip").write_bytes(path.read_bytes())
    cluster.cli("backup", earlier)
    assert earlier.read_bytes() != path.read_bytes()


def test_damaged_backup_is_refused_and_changes_nothing(saved, tmp_path):
    cluster, path, _ = saved
    whole, home = path.read_bytes(), cluster.guest()
    with zipfile.ZipFile(path) as archive:
        inside = archive.getinfo("redis.msgpack").header_offset + 200
    for data in (b"", whole[:-100], whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :]):
        (tmp_path / "bad.zip").write_bytes(data)
        assert b"not a whole backup" in home.cli("restore", tmp_path / "bad.zip", check=False).stderr
    assert list(home.home.iterdir()) == []


def test_standby_needs_a_redis_that_it_can_reach(saved):
    cluster, path, _ = saved
    assert b"--redis unix://" in cluster.guest().cli("standby", path, check=False).stderr


def test_restore_takes_the_place_of_damaged_data_only_when_forced_and_keeps_it(saved):
    cluster, path, name = saved
    assert b"is running" in cluster.cli("restore", path, "--force", check=False).stderr
    cluster.cli("down", "--keep-jobs")
    [log] = cluster.home.glob("redis/appendonlydir/*.incr.aof")
    log.write_bytes(damaged := b"nonsense" + log.read_bytes()[8:])
    assert b"redis did not start" in cluster.cli("up", check=False).stderr
    assert b"--force" in cluster.cli("restore", path, check=False).stderr
    cluster.cli("restore", path, "--force")
    assert [each.read_bytes() for each in cluster.home.glob("redis-until-*/*/*.incr.aof")] == [damaged]
    check_restored(cluster, name)
    with pytest.raises(tycoon.NotFound):
        cluster.client().show(3)
