"""The doctor finds real faults, says what to do about each, and changes nothing."""

import json
import os
import shlex
import subprocess

from harness import Cluster, eventually, running_cluster


def examine(cluster, **options):
    done = cluster.cli("doctor", "--json", check=False, **options)
    report = json.loads(done.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert all(check["hint"] for check in checks.values() if check["status"] != "ok")
    assert (done.returncode, report["ok"]) == ((1, False) if faults(checks) else (0, True))
    return checks


def faults(checks):
    return {name for name, check in checks.items() if check["status"] == "fail"}


def probe_groups():
    """Unlike a glob, a walk passes over groups that are removed under it."""
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if "/tycoon-probe-" in path]


def test_machine_without_a_cluster_is_healthy_and_left_as_it_was(tmp_path, market):
    checks = examine(Cluster(tmp_path / "home"))
    assert faults(checks) == set()
    assert "tycoon up" in checks["services"]["hint"]
    assert checks["driver"]["detail"] == f"`tycoon up` would use {market.hosts()[0].driver}."
    assert list(tmp_path.iterdir()) == []
    eventually(lambda: not probe_groups(), every_s=0.2)  # Another test's probe has groups for a moment.


def test_missing_redis_is_only_a_warning(tmp_path):
    checks = examine(Cluster(tmp_path), env={"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)})
    assert (checks["redis"]["status"], faults(checks)) == ("warn", set())


def test_home_that_is_a_file_is_a_fault(tmp_path):
    (tmp_path / "home").touch()
    assert "home" in faults(examine(Cluster(tmp_path / "home")))


def test_damaged_settings_are_reported_in_words(tmp_path):
    (tmp_path / "local.json").touch(mode=0o600)
    done = Cluster(tmp_path).cli("doctor", check=False)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"local.json is not in the format" in done.stdout
    assert b"Next: " in done.stdout


def test_faults_of_a_running_cluster_are_found_and_their_next_steps_work():
    with running_cluster("--cpus", "1", "--driver", "duty-cycle") as cluster:
        cluster.client().add_account("ghost", unix_user="no-such-unix-user")
        checks = examine(cluster)
        assert faults(checks) == set()
        assert {checks[name]["status"] for name in ("redis", "bank", "broker", "agent")} == {"ok"}
        assert checks["driver"]["detail"] == "duty-cycle is active, as --driver asked."
        assert checks["accounts"]["notes"] == ["ghost: there is no Unix user no-such-unix-user."]

        (cluster.home / "identities/ghost.json").chmod(0o644)
        cluster.kill("broker")
        checks = examine(cluster)
        assert faults(checks) == {"keys", "broker"}

        subprocess.run(shlex.split(checks["keys"]["hint"]), check=True)
        assert checks["broker"]["hint"].startswith("Run `tycoon up`")
        cluster.cli("up")
        assert faults(examine(cluster)) == set()

        cluster.cli("down")
        assert faults(examine(cluster)) == set()
