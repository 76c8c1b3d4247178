"""What a job of an ordinary Unix user cannot do to a root agent, or to another user's job."""

import os
import pwd
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import eventually

OWNER, OTHER = "daemon", "nobody"
pytestmark = as_root = pytest.mark.skipif(
    os.geteuid() != 0 or not {OWNER, OTHER} <= {user.pw_name for user in pwd.getpwall()},
    reason=f"only root can run jobs as {OWNER} and {OTHER}",
)
CONNECT = "socket(S, AF_UNIX, SOCK_STREAM, 0); connect(S, sockaddr_un($ARGV[0])) or die qq($!\\n)"


@pytest.fixture
def open_cluster(cluster):
    """Anyone may enter its home, as with one that an administrator has made."""
    cluster.home.chmod(0o755)
    yield cluster
    cluster.home.chmod(0o700)


@pytest.fixture
def yard():
    with tempfile.TemporaryDirectory(prefix="tycoon-test-", dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def run(client, script, *words, cwd="/", **options):
    job = client.submit(["sh", "-c", script, "-", *words], cwd=cwd, env={"LC_ALL": "C"}, **options)
    return job.wait(30), job.logs()


def allowed(client, attempt, paths):
    """Those paths with which the attempt, which names one as $p, is not denied."""
    script = f'for p; do echo "$p: $( ({attempt}) 2>&1 >/dev/null | head -1)"; done'
    lines = run(client, script, *paths)[1].splitlines()
    assert len(lines) == len(paths)
    return [line for line in lines if not line.endswith(("Permission denied", "Operation not permitted"))]


def test_job_cannot_read_anothers_job_nor_anything_of_the_services(open_cluster, yard):
    cluster = open_cluster
    (script := yard / "job.sh").write_text('echo "$0" "$TYCOON_PROGRESS" $PPID; exec sleep 600')
    job = cluster.user(unix_user=OWNER).submit(script=script, cwd="/", env={"TOKEN": "secret"})
    copy, progress, parent = eventually(job.logs).split()
    pids = [job.wait(30, until="started").pid, parent, cluster.keeper()]
    pids += [service["pid"] for service in cluster.json("status")["services"]]
    own = [path for path in cluster.home.rglob("*") if path.is_file() and path.name != "cluster.json"]
    assert {"local.json", "root.json", "state.sqlite", f"{job.id}.1.v1"} <= {path.name for path in own}
    secrets = [*own, copy, os.path.dirname(copy), progress, os.path.dirname(progress)]
    secrets += [f"/proc/{pid}/{name}" for pid in pids for name in ("environ", "mem", "fd/1", "cwd/.")]
    other = cluster.user(unix_user=OTHER)
    assert allowed(other, 'true < "$p"', [*secrets, "/etc/passwd"]) == ["/etc/passwd: "]
    assert allowed(other, "kill -0 $p", list(map(str, pids))) == []
    # Its own parent runs as its user, but is a copy of the keeper, which has seen every job's variables.
    assert allowed(other, "true < /proc/$PPID/$p", ["mem", "environ", "fd/5"]) == []


@pytest.mark.skipif(not shutil.which("perl"), reason="there is no perl to connect with")
def test_job_reaches_neither_the_keeper_nor_redis(open_cluster):
    sockets = [path for path in open_cluster.home.rglob("*") if path.is_socket()]
    assert {path.parent.name for path in sockets} == {"agent", "redis"}
    assert allowed(open_cluster.user(unix_user=OTHER), f"perl -MSocket -e '{CONNECT}' $p", sockets) == []


def test_job_inherits_no_open_file_and_no_privilege(cluster):
    script = "ls /proc/$$/fd; id -u; id -G; grep -E '^Cap(Prm|Eff|Amb)' /proc/$$/status | cut -f2; true"
    user = pwd.getpwnam(OTHER)
    ids = [user.pw_uid, *os.getgrouplist(OTHER, user.pw_gid)]
    assert run(cluster.user(unix_user=OTHER), script)[1].split() == [*"012", *map(str, ids), *["0" * 16] * 3]


def test_job_cannot_put_a_link_or_fifo_where_root_will_write(open_cluster, yard):
    (target := yard / "target").write_text("0.5\n")
    (script := yard / "job.sh").write_text(
        f"""for p in "$TYCOON_PROGRESS" "$0" {open_cluster.home}/agent/logs/$TYCOON_JOB_ID.1.v1; do
            for q in "$p" "$p.tail" "$(dirname "$p")"; do
                ln -sfT {target} "$q" && echo "linked $q"
                mv "$q" "$q.old" && echo "moved $q"
            done
            mkfifo "$p.fifo" && echo "made $p.fifo"
        done 2>/dev/null; echo done"""
    )
    job = open_cluster.user(unix_user=OTHER).submit(script=script, cwd="/")
    assert (job.wait(30).progress, job.logs(), target.read_text()) == (None, "done\n", "0.5\n")


def test_paths_that_a_job_names_are_followed_with_its_own_rights(cluster, yard):
    (closed := yard / "closed").mkdir(0o700)
    (closed / "open").mkdir()
    shutil.copy(shutil.which("true"), closed / "program")
    (yard / "link").symlink_to(closed / "open")
    other = cluster.user(unix_user=OTHER)
    for argv, cwd in [(["true"], yard / "link"), ([closed / "program"], "/")]:
        ended = other.submit(argv, cwd=cwd).wait(30)
        assert (ended.reason, "Permission denied" in ended.detail) == ("launch_failed", True)


def test_progress_file_does_not_grow_with_what_is_appended(cluster):
    script = 'echo $TYCOON_PROGRESS; yes 0.25 | head -n 500000 >> "$TYCOON_PROGRESS"; echo full; sleep 600'
    job = cluster.user(unix_user=OTHER).submit(["sh", "-c", script], cwd="/")
    file = Path(eventually(lambda: "full" in job.logs() and job.logs()).split()[0])
    eventually(lambda: file.stat().st_size <= 1 << 20 and job.show().progress == 0.25)
