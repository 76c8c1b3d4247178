"""Scripts written for Slurm, run as real jobs."""

import pytest

SWEEP = """#!/bin/bash
#SBATCH -J sweep --array=3-5   # three tasks
#SBATCH --partition=short
#SBATCH -o %x_%3a.out -e %A.err
echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT line $LINENO
srun -u sh -c 'echo exported:$SLURM_NTASKS' && echo $SLURM_NTASKS
echo $SLURM_JOB_ID >&2
"""


def test_array_script_writes_its_files_and_sees_its_variables(cluster, market, tmp_path):
    (tmp_path / "sweep.sh").write_bytes(SWEEP.replace("\n", "\r\n").encode())
    (tmp_path / "sweep_003.out").write_text("from an earlier run\n")
    done = cluster.cli("submit", "sweep.sh", cwd=tmp_path)
    assert b"Line 3, #SBATCH --partition=short, is not applied" in done.stderr
    job = market.wait(int(done.stdout), 60)
    assert (job.state, job.name) == ("succeeded", "sweep")
    for task in (3, 4, 5):
        assert (
            tmp_path / f"sweep_00{task}.out"
        ).read_text() == f"{job.id} {task} of 3 line 5\nexported:\n1\n"
    assert len(set(map(int, (tmp_path / f"{job.id}.err").read_text().split()))) == 3
    assert f"output goes to '{tmp_path}/sweep_004.out'" in market.logs(job.id, task=4)


def test_retry_adds_to_the_file_of_the_attempt_before(market, tmp_path):
    command = ["sh", "-c", "echo $TYCOON_ATTEMPT; echo oops >&2; exit 1"]
    market.submit(command, cwd=tmp_path, output="out", retries=1).wait(60)
    assert (tmp_path / "out").read_text() == "1\noops\n2\noops\n"


def test_output_folder_that_is_missing_is_a_launch_failure_that_names_it(market, tmp_path):
    ended = market.submit(["true"], cwd=tmp_path, output="missing/%j.out").wait(60)
    assert (ended.reason, f"{tmp_path}/missing/{ended.id}.out" in ended.detail) == ("launch_failed", True)


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("exec srun -n1 -N 1 --exclusive -c 2 --mem=1G --export=ALL touch ran", True),
        ("timeout 60 srun --ntasks 1 --mpi=none -- touch ran", True),
        ("srun -n 2 touch ran", False),
        ("srun --bcast=/x -n1 touch ran", False),
    ],
)
def test_srun_does_its_work_or_fails_the_job(market, tmp_path, line, runs):
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -J step\n{line}\ntrue\n")
    job = market.submit(script=tmp_path / "job.sh", cwd=tmp_path)
    assert (job.wait(60).state == "succeeded", (tmp_path / "ran").exists()) == (runs, runs)
    assert ("cannot honour" in job.logs()) != runs


def test_chain_of_dependencies_is_typed_as_for_sbatch(cluster, market):
    first = cluster.cli("submit", "--parsable", "-J", "first", "--", "false").stdout.decode().strip()
    second = cluster.cli("submit", f"--dependency=afternotok:{first}", "--", "true").stdout
    assert (market.wait(int(second), 60).state, market.show(int(first)).name) == ("succeeded", "first")
