"""Brief tasks run in batches, and each is still a task of its own. Those of one batch have one parent."""

import pytest

from harness import BUSY, eventually, is_alive


@pytest.fixture(autouse=True)
def _needs_a_pids_controller(market):
    if not market.hosts()[0].driver.startswith("cgroup"):
        pytest.skip("a host without cgroups runs no batches")


def shell(market, code, tasks, **options):
    return market.submit(["sh", "-c", f"n=$TYCOON_TASK_ID; {code}"], array=range(tasks), **options)


def test_each_task_has_its_own_output_exit_and_charge(cluster, market):
    rival, user = market.submit(BUSY, bid=100), cluster.user()
    job = shell(user, "echo out $n; [ $((n % 7)) = 0 ] && echo $PPID >&2; exit $((n == 150))", 200, bid=5000)
    info, tasks = job.wait(), job.tasks()
    rival.cancel()
    assert [task.task for task in tasks if task.state != "succeeded"] == [150]
    assert job.logs(stream="stdout") == "".join(f"out {n}\n" for n in range(200))
    assert job.logs(task=101) == "out 101\n"
    assert len(set(job.logs(stream="stderr").split())) < 29, "no two tasks had one parent"
    assert len({task.pid for task in tasks}) == 200
    assert all(info.submitted_at < task.started_at <= task.ended_at for task in tasks)
    assert sum(task.spent for task in tasks) == pytest.approx(info.spent)
    assert [line.jobs for line in user.usage() if line.user == user.account] == [200]


def test_what_a_task_leaves_running_is_ended_before_the_next(market, tmp_path):
    code = (
        "[ $n = 30 ] && { sleep 60 >/dev/null 2>&1 & echo $! >left; }; [ $n = 31 ] && ! kill -0 $(cat left)"
    )
    job = shell(market, f"{code} 2>/dev/null && echo gone; true", 40, throttle=1, cwd=tmp_path)
    assert (job.wait().state, job.logs()) == ("succeeded", "gone\n")


def test_long_task_hands_back_those_behind_it_and_can_be_cancelled(market):
    job = shell(market, "echo $n; [ $n != 40 ] || exec sleep 60", 120, cpus=0.5)
    eventually(lambda: job.show().tasks.succeeded == 119)
    (running,) = eventually(lambda: [task for task in job.tasks("running") if task.pid])
    assert (running.task, is_alive(running.pid), job.logs(task=40)) == (40, True, "40\n")
    assert job.cancel().tasks.cancelled == 1
    assert not is_alive(running.pid)


def test_lines_scripts_retries_and_output_files_are_each_tasks_own(market, tmp_path):
    (script := tmp_path / "job.sh").write_text(
        "#!/bin/sh\n#SBATCH --output=out-%a\n"
        'echo "$1 $SLURM_ARRAY_TASK_ID ${SLURM_RESTART_COUNT-0}"\n'
        "[ $((TYCOON_TASK_ID % 20)) != 0 ] || [ $TYCOON_ATTEMPT = 2 ]\n"
    )
    job = market.submit(script=script, each_line=[f"line{n}" for n in range(1, 61)], retries=1, cwd=tmp_path)
    assert job.wait().state == "succeeded"
    for n in range(1, 61):
        tries = range(1 + (n % 20 == 0))
        assert (tmp_path / f"out-{n}").read_text() == "".join(f"line{n} {n} {each}\n" for each in tries)


def test_task_that_outlives_its_parent_succeeds_and_no_other_runs_twice(market, tmp_path):
    code = "echo $n >>ran; [ $n != 30 ] || { sleep 0.1; kill -9 $PPID; sleep 0.05; }"
    assert shell(market, code, 40, throttle=1, cwd=tmp_path).wait().state == "succeeded"
    assert (tmp_path / "ran").read_text().split() == list(map(str, range(40)))


def test_task_finds_its_script_and_its_folder_whatever_the_last_did_to_them(market, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (script := tmp_path / "job.sh").write_text(
        f"#!/bin/sh\ntouch here && rm -r {folder} && mkdir {folder} || exit\n"
        '[ $((TYCOON_TASK_ID % 7)) != 6 ] || rm -f "$0" || true\n'
    )
    assert market.submit(script=script, array=range(20), throttle=1, cwd=folder).wait().state == "succeeded"
