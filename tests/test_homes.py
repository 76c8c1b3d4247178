"""What people do to the folder that a cluster lives in, and to the keys in it."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

import tycoon
from harness import TYCOON, Cluster, eventually, is_alive


def test_lost_books_are_never_begun_afresh(own_cluster, tmp_path):
    own_cluster.cli("run", "--", "echo", "secret")
    own_cluster.cli("down")
    shutil.move(own_cluster.home / "redis", tmp_path / "saved")
    assert b"does not hold the cluster's books" in own_cluster.cli("up", check=False).stderr

    shutil.rmtree(own_cluster.home / "redis")
    shutil.move(tmp_path / "saved", own_cluster.home / "redis")
    own_cluster.cli("up")
    assert own_cluster.client().logs(1) == "secret\n"


def test_an_id_handed_out_again_shows_no_earlier_output(own_cluster, tmp_path):
    own_cluster.cli("down")
    shutil.copytree(own_cluster.home / "redis", tmp_path / "old")
    own_cluster.cli("up")
    own_cluster.cli("run", "--", "echo", "secret")
    own_cluster.cli("down")
    shutil.rmtree(own_cluster.home / "redis")
    shutil.move(tmp_path / "old", own_cluster.home / "redis")
    own_cluster.cli("up")
    assert own_cluster.cli("run", "--", "echo", "mine").stdout == b"mine\n"


def test_a_copied_home_leaves_the_originals_jobs_alone(own_cluster, tmp_path):
    own_cluster.cli("down")
    copy = Cluster(tmp_path / os.fsdecode(b"odd \xff name"))
    shutil.copytree(own_cluster.home, copy.home, ignore=shutil.ignore_patterns("*.sock"))
    own_cluster.cli("up")
    pid = own_cluster.client().submit(["sleep", "600"]).wait(until="started").pid

    assert b"cannot listen on port" in copy.cli("up", check=False).stderr
    copy.cli("up", "--port", "0")
    try:
        assert copy.cli("run", "--", "echo", "copy").stdout == b"copy\n"
    finally:
        copy.cli("down", "--force")
    assert is_alive(pid)
    assert own_cluster.cli("run", "--", "echo", "original").stdout == b"original\n"


def test_services_stop_when_their_home_is_deleted(tmp_path):
    cluster = Cluster(tmp_path / "home")
    cluster.cli("up", "--port", "0")
    pids = cluster.processes()
    shutil.rmtree(cluster.home)
    assert eventually(lambda: pids and not any(map(is_alive, pids)))


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert port.encode() in Cluster(tmp_path).cli("up", "--port", port, check=False).stderr


def test_a_new_key_replaces_the_old_one(cluster):
    old = cluster.user()
    cluster.cli("account", "set", old.account, "--new-key")
    with pytest.raises(tycoon.Unauthenticated):
        old.balance()
    assert old.account.encode() in cluster.cli("--as", old.account, "balance").stdout


def test_the_founder_stays_an_administrator(cluster, market):
    with pytest.raises(tycoon.Conflict, match="starts and stops"):
        cluster.user(admin=True).change_account(market.account, admin=False)


def test_an_empty_account_name_is_not_the_default_account(cluster):
    assert cluster.cli("--as", "", "balance", check=False).returncode == 1


def test_output_goes_nowhere_when_stdout_is_closed(cluster):
    done = subprocess.run(
        ["sh", "-c", '"$0" run -- echo hi >&-', TYCOON], env=cluster.env, capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_python_script_finds_the_modules_beside_it(cluster, tmp_path):
    (tmp_path / "helper.py").write_text("ANSWER = 42")
    (tmp_path / "main.py").write_text(f"#!{sys.executable}\nimport helper; print(helper.ANSWER)")
    assert cluster.cli("run", str(tmp_path / "main.py")).stdout == b"42\n"
