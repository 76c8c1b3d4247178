"""Arrays, retries and dependencies, on real processes."""

import json
import os
import pty
import resource
import subprocess
from collections import Counter

import pytest

import tycoon
from harness import BUSY, TYCOON, eventually, is_alive, running_cluster

ECHO_TASK = ["sh", "-c", "echo $TYCOON_TASK_ID"]


def submit(cluster, *words, **options):
    return int(cluster.cli("submit", *words, **options).stdout)


@pytest.mark.parametrize(
    ("spec", "ids"),
    [("0-15:4", [0, 4, 8, 12]), ("3-5,9,20-21", [3, 4, 5, 9, 20, 21]), ("20240131", [20240131])],
)
def test_each_task_runs_once_and_run_streams_them_in_order(cluster, spec, ids, tmp_path):
    done = cluster.cli("run", "--array", spec, "--", *ECHO_TASK, cwd=tmp_path)
    assert [int(line) for line in done.stdout.split()] == ids
    assert list(tmp_path.iterdir()) == []


@pytest.mark.measures
def test_throttle_in_the_range_runs_four_at_a_time(market):
    job = market.submit(["sleep", "0.4"], array="0-15%4", cpus=0.1)
    assert job.wait().tasks.succeeded == 16
    tasks = job.tasks()
    together = [sum(t.started_at <= each.started_at < t.ended_at for t in tasks) for each in tasks]
    assert max(together) == 4


def test_array_is_one_line_in_jobs_and_one_in_the_statement(cluster):
    user = cluster.user()
    cluster.client().submit(BUSY, bid=500)
    job = user.submit(
        ["sh", "-c", "i=0; while [ $i -lt 60000 ]; do i=$((i+1)); done"], array=range(4), bid=500
    )
    info = job.wait()
    table = cluster.cli("jobs", "--as", user.account).stdout.decode().splitlines()
    assert len(table) == 2
    assert "4/4 done" in table[1]
    charges = [(line.job, -line.credits) for line in user.statement().lines if line.kind == "job"]
    assert charges == [(job.id, info.spent)]
    assert 0 < info.spent == pytest.approx(sum(task.spent for task in job.tasks()))


@pytest.mark.measures
def test_array_spends_its_one_budget_exactly_and_goes_on(cluster):
    user = cluster.user()
    rival = cluster.client().submit(BUSY, bid=1000)
    job = user.submit(BUSY, array="1-3", cpus=0.4, bid=2000, budget=0.5)
    eventually(lambda: job.show().spent == 0.5)
    assert "--budget" in job.why().lines[-1]
    with pytest.raises(tycoon.Conflict, match="only be raised"):
        job.set_bid(budget=0.1)
    job.set_bid(budget=0.75)
    eventually(lambda: job.show().spent == 0.75)
    rival.cancel()
    eventually(lambda: job.show().measured_cores > 0.5)
    assert job.cancel().spent == 0.75


def test_each_line_gives_a_line_as_data_however_the_file_was_saved(cluster, tmp_path):
    lines = ["plain", "two words", "$(touch pwned); '", "caf\xe9"]
    listing = tmp_path / "inputs.txt"
    listing.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())

    def run(*command, options=()):
        done = cluster.cli("run", "--each-line", "inputs.txt", *options, "--", *command, cwd=tmp_path)
        return done.stdout.decode().splitlines()

    assert run("echo") == lines
    assert run("sh", "-c", 'echo "$1"') == lines
    assert run("echo", "my out/{}.gz", options=["--array", "2"]) == ["my out/two words.gz"]
    assert run("sh", "-c", 'echo "$TYCOON_TASK_ID $TYCOON_LINE"')[2] == f"3 {lines[2]}"
    refused = cluster.cli("submit", "--each-line", listing, "--", "sh", "-c", "echo {}", check=False)
    assert b"TYCOON_LINE" in refused.stderr
    assert list(tmp_path.iterdir()) == [listing]


def test_rerun_runs_only_what_failed_and_keeps_each_attempts_log(cluster, market, tmp_path):
    script = "echo $1 try $TYCOON_ATTEMPT; [ $1 = b ] && [ ! -e fixed ] && exit 7; echo $1 >> ran"
    job = market.submit(["sh", "-c", script, "sh"], each_line=["a", "b", "c"], cwd=tmp_path)
    waited = cluster.cli("wait", str(job.id), check=False)
    assert (waited.returncode, job.show().reason) == (7, "tasks_failed")
    assert b"1 of 3 tasks failed: 2." in waited.stderr
    failed = json.loads(cluster.cli("tasks", str(job.id), "--state", "failed", "--json").stdout)
    assert [(task["task"], task["line"], task["exit_code"]) for task in failed] == [(2, "b", 7)]
    with pytest.raises(tycoon.Forbidden):
        cluster.user(admin=True).rerun(job.id)
    (tmp_path / "fixed").touch()
    cluster.cli("rerun", str(job.id))
    assert job.wait().state == "succeeded"
    assert sorted((tmp_path / "ran").read_text().split()) == ["a", "b", "c"]
    assert job.logs() == "a try 1\nb try 2\nc try 1\n"
    assert cluster.cli("logs", str(job.id), "--task", "2", "--attempt", "1").stdout == b"b try 1\n"
    assert [each.id for each in market.jobs()].count(job.id) == 1


def test_array_stops_after_so_many_failures(market):
    job = market.submit(["false"], array="1-1000", max_failures=3, throttle=1)
    info = job.wait()
    assert (info.reason, info.tasks.failed, info.tasks.cancelled) == ("too_many_failures", 3, 997)
    assert [task.task for task in job.tasks("cancelled", limit=2)] == [4, 5]


def test_retries_repeat_a_failure_and_run_shows_every_attempt(cluster, market):
    script = "echo $TYCOON_ATTEMPT; [ $TYCOON_ATTEMPT = 3 ]"
    assert cluster.cli("run", "--retries", "5", "--", "sh", "-c", script).stdout == b"1\n2\n3\n"
    job = market.submit(["sh", "-c", script], retries=1)
    info = job.wait()
    assert (info.state, info.attempt, job.logs(), job.logs(attempt=1)) == ("failed", 2, "2\n", "1\n")
    with pytest.raises(tycoon.NotFound, match="no attempt 3"):
        job.logs(attempt=3)


def test_cancel_stops_every_task_and_starts_no_more(market):
    job = market.submit(["sleep", "60"], array="1-1000000", cpus=0.25, retries=3)
    eventually(lambda: job.show().state == "running" and all(task.pid for task in job.tasks("running")))
    pids = [task.pid for task in job.tasks("running") if task.pid]
    info = job.cancel()
    assert (info.state, info.tasks.cancelled) == ("cancelled", 1_000_000)
    assert not any(map(is_alive, pids))


def test_workflow_runs_in_order_and_a_failure_cancels_what_needed_it(cluster, market, tmp_path):
    def step(word, *options):
        return submit(cluster, *options, "--", "sh", "-c", f"sleep 0.1; echo {word} >> order", cwd=tmp_path)

    gate = market.submit(["sh", "-c", "while [ ! -e go ]; do sleep 0.02; done"], cwd=tmp_path)
    sweep = step("sweep", "--array", "1-3", "--after", str(gate.id))
    broken = submit(cluster, "--after", str(sweep), "--", "false")
    skipped, cleanup = (
        step("never", "--after", f"{sweep},{broken}"),
        step("cleanup", "--after", f"any:{broken}"),
    )
    assert f"job {gate.id} to succeed" in cluster.cli("why", str(sweep)).stdout.decode()
    (tmp_path / "go").touch()
    market.wait(cleanup)
    assert (tmp_path / "order").read_text().split() == ["sweep"] * 3 + ["cleanup"]
    assert market.show(skipped).reason == "dependency_failed"


def test_plain_job_submitted_from_a_task_inherits_no_task_id_or_line(market):
    inner = [TYCOON, "run", "--", "sh", "-c", "echo ${TYCOON_TASK_ID-none} ${TYCOON_LINE-none}"]
    job = market.submit(inner, each_line=["x"], env={"TYCOON_HOME": market._operations.home.path})
    assert (job.wait().state, job.logs()) == ("succeeded", "none none\n")


def test_wait_draws_a_progress_bar_on_a_terminal(cluster):
    job, (ours, theirs) = submit(cluster, "--array", "1-8", "--", "sleep", "0.1"), pty.openpty()
    subprocess.run([TYCOON, "wait", str(job)], env=cluster.env, stderr=theirs, check=True)
    screen = os.read(ours, 65536)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert f"Job {job} [{'#' * 20}] 8/8 done".encode() in screen


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        (["--array", "1-5,9-7"], "character 5"),
        (["--array", "1-5%0"], "%0"),
        (["--require", "arch=x86_64,cores=>2"], "character 18"),
        (["--prefer", "101:avx"], "character 1"),
        (["--require", "gpu.model=h9000"], "needs gpu.model=h9000"),
        (["--after", "1,two"], "character 3"),
        (["--after", "999999"], "no job 999999 to wait for"),
        (["--spread", "rack"], "no label rack"),
        (["--throttle", "2"], "Only an array"),
        (["--retries", "-1"], "whole number"),
        (["--deadline", "60"], "unit"),
        (["--max-price", "1"], "goes with a share"),
    ],
)
def test_bad_request_is_refused_at_submit_with_its_fault(cluster, market, options, fault):
    refused = cluster.cli("submit", *options, "--", "true", check=False)
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert fault in refused.stderr.decode()
    assert market.jobs(finished=0) == []


def test_each_task_runs_once_through_deaths_of_every_service_with_few_files(tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

    with running_cluster() as cluster:
        cluster.kill("agent")
        cluster.cli("up", preexec_fn=few_files)
        market = cluster.client()
        job = market.submit(["sh", "-c", "echo $TYCOON_TASK_ID >> ran"], array="1001-2000", cwd=tmp_path)
        after = market.submit(["wc", "-l", "ran"], after=job, cwd=tmp_path)
        for step, service in enumerate(["broker", "agent", "redis", "broker"], 1):
            eventually(lambda: job.show().tasks.succeeded > 150 * step, 60)  # noqa: B023
            cluster.kill(service)
            cluster.cli("up", preexec_fn=few_files)
        assert job.wait().tasks.succeeded == 1000
        assert Counter((tmp_path / "ran").read_text().split()) == Counter(map(str, range(1001, 2001)))
        assert (after.wait().state, after.logs()) == ("succeeded", "1000 ran\n")
