"""No job takes its host: caps on its log and its processes, a full disk, old logs, and a reboot."""

import contextlib
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

import tycoon
from harness import TYCOON, eventually, family, is_alive, kill, running_cluster
from tycoon_hostagent import procfs
from tycoon_hostagent.state import HostState, JobState, StateFile

MIB = 1 << 20
CAPS = ["--cpus", "1", "--max-log", "1M", "--max-processes", "12"]
# The loop's shell gives up at the first process that it is refused.
TOO_MANY = ["sh", "-c", "(for n in $(seq 20); do sleep 600 & echo $!; done; wait); exec sleep 600"]


@pytest.fixture(scope="module")
def head():
    with running_cluster(*CAPS, "--driver", "duty-cycle", "--label", "role=head") as cluster:
        yield cluster


@pytest.fixture
def market(head):
    yield head.client()
    head.cancel_all()


class SmallHost:
    """A joined host in a mount namespace of its own, where its agent's folder is a disk of 12 MiB."""

    def __init__(self, head, holder):
        self._prefix = ["nsenter", f"--mount=/proc/{holder}/ns/mnt"]
        self.home = head.guest(self._prefix)
        (self.home.home / "agent").mkdir()
        self.mount("-t", "tmpfs", "-o", "size=12M,mode=700", "small", self.home.home / "agent")
        self.folder = Path(f"/proc/{holder}/root{self.home.home}/agent")
        self.home.cli("join", head.invite("--host"), "--name", "small", "--port", "0", *CAPS)

    def mount(self, *words):
        subprocess.run([*self._prefix, "mount", *words], check=True)

    @contextlib.contextmanager
    def stored_jobs(self, scratch):
        """To be changed, and their groups. SQLite would follow the folder's link out of the namespace."""
        for path in list(self.folder.glob("state.sqlite*")):
            shutil.move(path, scratch)
        with contextlib.closing(StateFile(scratch / "state.sqlite")) as state:
            yield (jobs := state.load(JobState)), state.load(HostState)[0].driver_roots
            state.touch(*jobs)
        shutil.move(scratch / "state.sqlite", self.folder)

    @contextlib.contextmanager
    def filled(self, leaving_bytes):
        disk, filler = os.statvfs(self.folder), self.folder / "filler"
        try:
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(disk.f_bavail * disk.f_frsize - leaving_bytes))
            yield
        finally:
            filler.unlink()


@pytest.fixture(scope="module")
def small(head):
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("only root can make a mount namespace")
    words = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        host = SmallHost(head, holder.pid)
        yield host
        host.home.cli("down", "--force")
        host.home.prefix = []


def gated(market, folder, script, where="host=small", **options):
    """A job that has started, and runs `script` once the returned function is called."""
    os.mkfifo(gate := folder / uuid.uuid4().hex)
    job = market.submit(["sh", "-c", f"echo before; read _ < {gate}; {script}"], require=where, **options)
    eventually(job.logs)
    return job, lambda: gate.write_text("\n")


def test_long_log_keeps_both_ends_and_says_what_is_missing_also_to_a_follower(head, market, tmp_path):
    job, go = gated(market, tmp_path, "seq 500000; echo failed >&2", "role=head")
    follower = job.output(follow=True)
    assert next(follower).data == b"before\n"
    go()
    ended = job.wait(60)
    assert (ended.state, "only its start and its end are kept" in ended.detail) == ("succeeded", True)
    for text in (job.logs(), b"".join(piece.data for piece in follower).decode()):
        start, notice, end = text.partition(" of this log was dropped here")
        assert notice
        assert "1\n2\n3\n" in start[:20]
        assert end.replace("failed\n", "").endswith("\n499999\n500000\n")
        assert "failed\n" in end
    files = (head.home / "agent/logs").rglob("*")
    kept = sum(path.stat().st_size for path in files if path.is_file() and f"/{job.id}.1.v1" in str(path))
    assert 0.8 * MIB < kept <= MIB


def test_removed_log_is_not_taken_for_an_empty_one(head, market):
    job, silent = (market.submit(argv, require="role=head") for argv in (["echo", "hi"], ["true"]))
    array = market.submit(["printenv", "TYCOON_TASK_ID"], array="1-2", require="role=head")
    assert {each.wait(30).state for each in (job, silent, array)} == {"succeeded"}
    for name in (f"{job.id}.1.v1", f"{array.id}_1.1.v1"):
        (head.home / "agent/logs" / name).unlink()
    with pytest.raises(tycoon.NotFound, match="has been removed"):
        job.logs()
    notice, rest = array.logs().split("\n", 1)
    assert ("task 1" in notice, "has been removed" in notice, rest) == (True, True, "2\n")
    assert silent.logs() == ""


def test_without_a_pids_controller_a_job_over_the_cap_ends_and_is_told_why(market):
    modest = market.submit(["sh", "-c", "sleep 600 & sleep 600"], require="role=head")
    job = market.submit(TOO_MANY, require="role=head")
    ended = job.wait(30)
    assert (ended.reason, "cap of 12 processes" in ended.detail) == ("too_many_processes", True)
    assert not any(map(is_alive, job.logs().split()))
    assert modest.show().state == "running"
    limits = Path(f"/proc/{modest.show().pid}/limits").read_text()
    assert (
        int(limits.partition("Max processes")[2].split()[1]) < procfs.read_ids("/proc/sys/kernel/pid_max")[0]
    )


def test_kernel_refuses_processes_over_the_cap_and_the_job_lives_on_and_is_told(small, market):
    if market.host("small").driver == "duty-cycle":
        pytest.skip("there are no cgroups here")
    job = market.submit(TOO_MANY, require="host=small")
    info = eventually(lambda: (info := job.show()).detail and info)
    assert (info.state, "cap of 12 processes" in info.detail) == ("running", True)
    assert len([word for word in job.logs().splitlines() if word.isdigit()]) < 12
    assert "cap of 12 processes" in job.cancel().detail


def test_output_leaves_a_reserve_and_jobs_wait_for_room_and_lose_nothing(small, market, tmp_path):
    loud, go = gated(market, tmp_path, "seq 100000")
    brief, end = gated(market, tmp_path, "echo last words")
    with small.filled(leaving_bytes=3 * MIB):
        waiting = market.submit(["echo", "hi"], require="host=small")
        go()
        end()
        eventually(lambda: loud.show().reason == "disk_full")
        assert (brief.wait(30).state, brief.logs()) == ("succeeded", "before\nlast words\n")
        eventually(lambda: "small is short of disk space" in (waiting.show().detail or ""))
        assert (waiting.show().state, loud.logs()) == ("pending", "before\n")
        assert market.host("small").trouble == "short of disk space"
    assert [job.wait(30).state for job in (loud, waiting)] == ["succeeded"] * 2
    assert loud.logs().split() == ["before", *map(str, range(1, 100001))]
    assert (waiting.show().attempt, waiting.logs()) == (1, "hi\n")


def test_disk_that_others_fill_to_the_last_byte_costs_no_output_nor_a_restarted_agent(
    small, market, tmp_path
):
    job, go = gated(market, tmp_path, "seq 5000; exit 3")
    pid = job.show().pid
    with small.filled(leaving_bytes=0):
        go()
        eventually(lambda: not is_alive(pid))
        small.home.kill("agent")
        small.home.cli("up")
        eventually(lambda: job.show().reason == "disk_full")
    assert job.wait(30).exit_code == 3
    assert job.logs().split() == ["before", *map(str, range(1, 5001))]
    assert market.submit(["true"], require="host=small").wait(30).state == "succeeded"


def test_after_a_reboot_jobs_are_lost_or_retried_and_no_stranger_is_touched(small, market, tmp_path):
    once = market.submit(["sleep", "600"], require="host=small")
    retried = market.submit(
        ["sh", "-c", "[ $TYCOON_ATTEMPT = 2 ] || exec sleep 600"], require="host=small", retries=1
    )
    done, go = gated(market, tmp_path, "exit 3")
    pids = [job.wait(30, until="started").pid for job in (once, retried, done)]
    keeper = procfs.process(procfs.process(pids[0]).parent).parent
    small.home.kill("agent")
    go()
    eventually(lambda: b'"code": 3' in (small.folder / "keeper.json").read_bytes())
    for pid in family(keeper):
        with contextlib.suppress(ProcessLookupError):
            kill(pid)

    (boot_id := tmp_path / "boot_id").write_text(str(uuid.uuid4()))
    small.mount("--bind", boot_id, "/proc/sys/kernel/random/boot_id")
    # It has a job's pid and even its variables, as one of another cluster's jobs might.
    marks = {"TYCOON_JOB_ID": str(once.id), "TYCOON_ATTEMPT": "1"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=marks, start_new_session=True) as stranger:
        with small.stored_jobs(tmp_path) as (stored, roots):
            assert {job.terms.id for job in stored} >= {once.id, retried.id, done.id}
            for job in stored:
                job.status.pid, job.metered_at = stranger.pid, job.metered_at + 1e7
        small.home.cli("up", "--driver", "duty-cycle", "--keep-records", "1s")
        ends = [job.wait(30) for job in (once, retried, done)]
        assert procfs.process(stranger.pid).state == b"S"
    assert [(end.reason, end.attempt) for end in ends] == [("host_lost", 1), (None, 2), ("exit_code", 1)]
    assert all(end.started_at <= end.ended_at and end.spent < 1 for end in ends)
    assert not any(map(os.path.exists, roots))

    running, go = gated(market, tmp_path, "true")
    assert market.submit(["echo", "later"], require="host=small").wait(30).exit_code == 0
    eventually(lambda: os.listdir(small.folder / "logs") == [f"{running.id}.1.v1"])
    assert running.logs() == "before\n"


def test_run_fails_if_its_reader_has_missed_output(head, market):
    argv = [TYCOON, "run", "-n", "--", "head", "-c", str(8 * MIB), "/dev/zero"]
    with subprocess.Popen(argv, env=head.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.peek(1)
        eventually(lambda: not market.jobs(finished=0), 60)
        output, notes = run.communicate()
    assert (len(output) < 8 * MIB, run.returncode) == (True, 125)
    assert b"part of its output was dropped" in notes
