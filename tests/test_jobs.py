"""Real commands through the library: what they see, how they end, and what is left of them."""

import asyncio
import contextlib
import getpass
import hashlib
import inspect
import os
import pwd
import random
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tycoon
from harness import eventually, is_alive, running_cluster


def output(job, stream=None):
    return b"".join(piece.data for piece in job.output() if stream in (None, piece.stream))


def run(client, command=(), **options):
    """The output of a job that must succeed."""
    job = client.submit(command, **options)
    assert job.wait().state == "succeeded", (job.show().detail, job.logs())
    return output(job)


def environment(client, **options):
    variables = run(client, ["env", "-0"], **options).split(b"\0")[:-1]
    return dict(os.fsdecode(variable).split("=", 1) for variable in variables)


def launch_failure(client, command, **options):
    ended = client.submit(command, **options).wait()
    assert (ended.state, ended.reason, ended.exit_code) == ("failed", "launch_failed", None)
    return ended.detail


def printed_pids(job, count):
    eventually(lambda: job.logs().count("\n") == count)
    return [int(line) for line in job.logs().split()]


def test_arguments_variables_and_folder_keep_their_bytes(market, tmp_path):
    words = [b"two words", b"{'k':{'n':1}}", b"", b"\xff\xfe caf\xe9", "€\n$HOME *".encode()]
    folder = os.fsencode(tmp_path) + b"/\xff"
    os.mkdir(folder)
    command = ["sh", "-c", r'printf "%s\0" "$@" "$RAW" "$(pwd -P)"', "sh", *words]
    printed = run(market, command, env={"RAW": b"\x80"}, cwd=folder)
    assert printed.split(b"\0")[:-1] == [*words, b"\x80", os.path.realpath(folder)]


def test_script_runs_as_it_was_at_submit_and_is_cleared_away(market, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/sh -u\necho "$0"\necho "$1"\n')
    job = market.submit(["two words"], script=script)
    script.unlink()
    assert job.wait().exit_code == 0
    copy, argument = job.logs().splitlines()
    assert argument == "two words"
    eventually(lambda: not Path(copy).parent.exists())


def test_job_sees_the_submitters_environment_and_none_of_the_agents(monkeypatch):
    cpus = min(2, len(os.sched_getaffinity(0)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with running_cluster(env={"SECRET": "x"}) as cluster:
        monkeypatch.setenv("MINE", "a b")
        monkeypatch.setenv("TYCOON_TASK_ID", "7")
        seen = environment(cluster.client(), cpus=cpus, env={"GIVEN": "1"})
        assert not {"SECRET", "TYCOON_TASK_ID"} & seen.keys()
        assert (seen["MINE"], seen["GIVEN"], seen["OMP_NUM_THREADS"]) == ("a b", "1", str(cpus))
        assert (seen["TYCOON_JOB_ID"], seen["TYCOON_ATTEMPT"]) == ("1", "1")
        monkeypatch.setenv("OMP_NUM_THREADS", "5")
        assert environment(cluster.client(), cpus=cpus)["OMP_NUM_THREADS"] == "5"
        assert not {"SECRET", "MINE"} & environment(cluster.client(), inherit_env=False).keys()


def test_job_inherits_no_file_or_signal_setting_from_the_services(market):
    assert run(market, ["sh", "-c", "ls /proc/$$/fd; cat"]).split() == [b"0", b"1", b"2"]
    masks = run(market, ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]


@pytest.fixture
def unix_user():
    """A new Unix user, and its groups."""
    if os.geteuid():
        pytest.skip("only root can add a Unix user")
    name = f"tycoon-{secrets.token_hex(4)}"
    groups = [f"{name}-a", f"{name}-b"]
    with contextlib.ExitStack() as undo:
        for group in groups:
            subprocess.run(["groupadd", group], check=True)
            undo.callback(subprocess.run, ["groupdel", group], check=True)
        subprocess.run(["useradd", "-M", "-N", "-l", "-g", groups[0], "-G", groups[1], name], check=True)
        undo.callback(subprocess.run, ["userdel", name], check=True)
        yield pwd.getpwnam(name), groups


def test_job_runs_as_its_unix_user_and_cannot_read_the_keys(unix_user, cluster, tmp_path):
    user, groups = unix_user
    client = cluster.user(unix_user=user.pw_name)
    seen = environment(client, cwd="/")
    assert (seen["HOME"], seen["USER"], seen["LOGNAME"]) == (user.pw_dir, user.pw_name, user.pw_name)
    script = tmp_path / "who.sh"
    script.write_text("id -un > /dev/stdout; id -run; id -Gn")
    assert run(client, script=script, cwd="/").decode().split() == [user.pw_name, user.pw_name, *groups]
    assert "Permission denied" in launch_failure(client, ["true"], cwd=cluster.home)

    private = [cluster.home / "local.json", cluster.home / "identities" / f"{getpass.getuser()}.json"]
    private.append(Path(f"/proc/{cluster.service('agent')['pid']}/cwd/local.json"))
    cluster.home.chmod(0o755)  # As when the user made the folder themselves.
    try:
        for path in private:
            job = client.submit(["cat", path], cwd="/", env={"LC_ALL": "C"})
            assert job.wait().exit_code == 1
            assert (job.logs("stdout"), "Permission denied" in job.logs("stderr")) == ("", True)
    finally:
        cluster.home.chmod(0o700)


def test_account_without_a_unix_user_is_refused_until_it_gets_one(cluster, market, tmp_path):
    client = cluster.user(unix_user="no-such-user")
    assert "no-such-user" in launch_failure(client, ["touch", tmp_path / "ran"])
    assert not (tmp_path / "ran").exists()
    market.change_account(client.account, unix_user=getpass.getuser())
    eventually(lambda: client.submit(["true"]).wait().state == "succeeded")


def test_launch_failures_name_their_cause(market, tmp_path):
    assert str(tmp_path / "gone") in launch_failure(market, ["true"], cwd=tmp_path / "gone")
    assert "no-such-program" in launch_failure(market, ["no-such-program"])
    assert "sh -c" in launch_failure(market, ["echo hi > out.txt"], cwd=tmp_path)
    assert "too long" in launch_failure(market, ["echo", "x" * 3_000_000])


@pytest.mark.parametrize(
    ("script", "reason", "code"), [("exit 3", "exit_code", 3), ("ulimit -c 0; kill -SEGV $$", "signal", 139)]
)
def test_failure_keeps_its_exit_code(market, script, reason, code):
    ended = market.submit(["sh", "-c", script]).wait()
    assert (ended.state, ended.reason, ended.exit_code) == ("failed", reason, code)


NESTED = f"""echo $$; sh -c 'echo $$; "{sys.executable}" -uc "
import os, time; print(os.getpid()); time.sleep(600)"; :'; :"""
DAEMON = "echo $$; (setsid sh -c 'echo $$; exec sleep 600 >&- 2>&-' &); sleep 600"


@pytest.mark.parametrize(
    ("script", "processes", "code"),
    [
        pytest.param(NESTED, 3, 143, id="nested shells"),
        pytest.param(DAEMON, 2, 143, id="daemon"),
        pytest.param("trap '' TERM; echo $$; sleep 600 & echo $!; wait", 2, 137, id="ignores SIGTERM"),
        pytest.param("trap 'exit 7' TERM; echo $$; kill -STOP $$; sleep 600 & wait", 1, 7, id="stopped"),
    ],
)
def test_cancel_leaves_no_survivor(market, script, processes, code):
    job = market.submit(["sh", "-c", script])
    pids = printed_pids(job, processes)
    job.cancel()
    ended = job.wait()
    assert (ended.state, ended.exit_code, ended.paying) == ("cancelled", code, 0)
    assert not any(map(is_alive, pids))
    assert job.cancel() == ended
    with pytest.raises(tycoon.Conflict):
        job.set_bid(1)


def test_what_a_job_leaves_in_the_background_ends_with_it(market):
    pid = int(run(market, ["sh", "-c", "setsid sleep 600 & echo $!"]))
    assert not is_alive(pid)


@pytest.mark.parametrize("driver", ["auto", "duty-cycle"])
def test_jobs_cancelled_as_they_start_all_end(driver):
    with running_cluster("--cpus", "1", "--driver", driver) as cluster:
        jobs = []
        for _ in range(15):
            jobs.append(cluster.client().submit(["sleep", "100"]))
            jobs[-1].cancel(wait=False)
        for ended in (job.wait(30) for job in jobs):
            assert ended.state == "cancelled"
            assert not (ended.pid and is_alive(ended.pid))


def test_every_line_written_before_a_cancel_can_be_read(market, tmp_path):
    counter = "i=0; while :; do i=$((i+1)); echo $i; echo $i >> witness; sleep 0.02; done"
    job = market.submit(["sh", "-c", counter], cwd=tmp_path)
    eventually(lambda: "5\n" in job.logs())
    job.cancel()
    lines = job.logs("stdout").split()
    assert lines == [str(number + 1) for number in range(len(lines))]
    assert len(lines) >= len((tmp_path / "witness").read_text().split())


def peak_memory_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def test_200_megabytes_arrive_exactly_and_services_stay_small(cluster, market):
    services = [cluster.service(name)["pid"] for name in ("redis", "broker", "agent")]
    peaks = {pid: peak_memory_mb(pid) for pid in (cluster.keeper(), *services)}
    writer = (
        "import random, sys; block = random.Random(1).randbytes(999_999)\n"
        "for i in range(200): sys.stdout.buffer.write(bytes([i]) + block)"
    )
    job = market.submit([sys.executable, "-c", writer])
    block, written, read = random.Random(1).randbytes(999_999), hashlib.sha256(), hashlib.sha256()
    for number in range(200):
        written.update(bytes([number]) + block)
    for piece in job.output(follow=True):
        read.update(piece.data)
    assert (job.wait().exit_code, read.digest()) == (0, written.digest())
    assert max(peak_memory_mb(pid) - peak for pid, peak in peaks.items()) < 50


def test_characters_split_between_reads_stay_whole(market):
    job = market.submit([sys.executable, "-X", "utf8", "-c", r"print('\u20ac' * 100_000, end='')"])
    job.wait()
    assert job.logs() == "€" * 100_000


def test_streams_stay_apart_and_reopening_one_loses_nothing(market):
    job = market.submit(["sh", "-c", "echo a; echo b >&2; echo c > /dev/stderr; echo d > /dev/stdout"])
    job.wait()
    assert (job.logs("stdout"), job.logs("stderr")) == ("a\nd\n", "b\nc\n")


def test_follow_shows_output_as_it_comes_and_ends_with_the_job(market, tmp_path):
    os.mkfifo(tmp_path / "gate")
    job = market.submit(["sh", "-c", "printf first; cat gate"], cwd=tmp_path)
    pieces = job.output(follow=True)
    assert next(pieces).data == b"first"
    (tmp_path / "gate").write_text("second")
    assert [piece.data for piece in pieces] == [b"second"]
    assert job.wait().state == "succeeded"


def test_job_is_stopped_at_its_time_limit(market):
    ended = market.submit(["sleep", "600"], time="0.5s").wait()
    assert (ended.state, ended.reason, ended.time_s) == ("failed", "timeout", 0.5)
    assert not is_alive(ended.pid)


@pytest.mark.parametrize(("size", "miss"), [({"cpus": 64}, "has 1 core"), ({"mem": "900T"}, "of memory")])
def test_request_that_no_host_could_meet_is_refused_naming_the_nearest(cluster, size, miss):
    client = cluster.user()
    with pytest.raises(tycoon.InvalidInput, match=f"{client.hosts()[0].name}.*{miss}"):
        client.submit(["true"], **size)
    assert client.jobs() == []


def test_async_client_has_the_same_methods():
    def methods(client):
        public = (name for name in dir(client) if not name.startswith("_"))
        return {name: list(inspect.signature(getattr(client, name)).parameters) for name in public}

    assert methods(tycoon.AsyncClient) == methods(tycoon.Client)


def test_async_client_gives_the_same_answers(cluster):
    blocking = cluster.user(income=0, balance=100)

    async def scenario():
        async with tycoon.AsyncClient(home=cluster.home, account=blocking.account) as client:
            jobs = await asyncio.gather(*(client.submit(["echo", str(number)]) for number in range(8)))
            for number, job in enumerate(jobs):
                assert [piece.data async for piece in job.output(follow=True)] == [b"%d\n" % number]
                assert await job.wait() == blocking.show(job.id)
            sleeper = await client.submit(["sleep", "600"], urgency="low")
            assert (await sleeper.set_bid(40)).bid == 40
            with pytest.raises(TimeoutError):
                await sleeper.wait(0.01)
            assert (await sleeper.cancel()).state == "cancelled"
            assert await client.jobs() == blocking.jobs()
            with pytest.raises(tycoon.NotFound):
                await client.job(10**9)

    asyncio.run(scenario())


def test_a_program_that_dies_with_its_parent_lives(market):
    jobs = [market.submit(["setpriv", "--pdeathsig", "KILL", "sleep", "0.05"]) for _ in range(10)]
    assert [job.wait(30).state for job in jobs] == ["succeeded"] * 10


def test_a_job_inherits_no_ignored_or_blocked_signal(market):
    job = market.submit(["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"])
    job.wait(30)
    usable = sum(1 << number - 1 for number in signal.valid_signals())  # The C library keeps two to itself.
    assert [int(line.split()[1], 16) & usable for line in job.logs().splitlines()] == [0, 0]
