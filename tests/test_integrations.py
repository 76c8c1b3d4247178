"""joblib, Dask and Snakemake give the answers that they give locally, and the account pays for the work."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import tycoon
from harness import BUSY, eventually, is_alive, kill


@contextlib.contextmanager
def billed(cluster, user, name):
    """The block's jobs of that name must come to the statement. Without a rival they would be free."""
    rival = cluster.user().submit(BUSY, bid=1)
    rival.wait(until="started")
    yield
    rival.cancel()
    jobs = {job.id for job in user.jobs() if job.name == name and job.id > rival.id}
    eventually(lambda: any(line.job in jobs and line.credits < 0 for line in user.statement().lines), 30, 0.1)


def test_grid_search_through_joblib(cluster):
    import joblib
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    import tycoon.joblib  # noqa: F401

    def search():
        grid = GridSearchCV(SVC(), {"C": [0.01, 0.1, 1], "kernel": ["linear", "rbf"]}, cv=3)
        grid.fit(*load_iris(return_X_y=True))
        return grid.best_params_, list(grid.cv_results_["mean_test_score"])

    user = cluster.user()
    with billed(cluster, user, "joblib"), joblib.parallel_config("tycoon", client=user) as config:
        remote = search()
        executor = config["backend"].executor
        places = joblib.Parallel()(joblib.delayed(os.getenv)("TYCOON_JOB_ID") for _ in range(50))
        executor.shutdown()
    assert remote == search()
    assert set(places) == {str(executor.job.id)}


def test_joblib_loop_that_fails_stops_its_workers_and_the_next_one_runs(market):
    from joblib import Parallel, delayed, parallel_config

    import tycoon.joblib

    with parallel_config("tycoon", n_jobs=2, client=market, cpus=0.25) as config:
        with pytest.raises(tycoon.WorkerLost):
            Parallel()([delayed(os._exit)(3), delayed(time.sleep)(1000)])
        assert market.jobs(finished=0) == []
        assert Parallel()(delayed(abs)(-number) for number in range(5)) == list(range(5))
        config["backend"].executor.shutdown()
    with parallel_config("tycoon", client=market, cpus=512), pytest.raises(tycoon.TycoonError, match="512"):
        Parallel()([delayed(abs)(1)])


def listening(pid):
    import psutil

    return [port.laddr for port in psutil.Process(pid).net_connections() if port.status == "LISTEN"]


@pytest.mark.usefixtures("cluster")
def test_dask_array_on_a_cluster_that_scales_and_adapts(shared_cluster):
    import dask.array
    from distributed import Client

    from tycoon.dask import TycoonCluster

    numbers = dask.array.random.default_rng(1).integers(100, size=(400, 400), chunks=200)
    answer, before = (numbers @ numbers.T).sum(axis=0), set(listening(os.getpid()))
    user = shared_cluster.user()
    with TycoonCluster(client=user) as cluster, Client(cluster) as client:
        with billed(shared_cluster, user, "dask"):
            cluster.scale(1)
            remote = answer.compute()
        assert (remote == answer.compute(scheduler="sync")).all()
        (job,) = cluster.jobs
        cluster.set_bid(77)
        pid = client.submit(os.getpid).result()
        ports = [*set(listening(os.getpid())) - before, *listening(pid)]
        assert {f"tls://{ip}:{port}" for ip, port in ports} == {cluster.scheduler_address, *client.nthreads()}
        assert {ip for ip, _ in ports} == {"127.0.0.1"}

        kill(pid)
        eventually(lambda: [other for other in cluster.jobs if other is not job])
        assert cluster.jobs[0].show().bid == 77
        cluster.adapt(maximum=1, interval="100ms")
        eventually(lambda: not user.jobs(finished=0), 60)
        assert client.submit(abs, -3).result() == 3
    assert user.jobs(finished=0) == []


def test_dask_raises_when_no_worker_can_start(market):
    from distributed import Client

    from tycoon.dask import TycoonCluster

    with pytest.raises(tycoon.TycoonError, match="512"):
        TycoonCluster(client=market, cpus=512)
    with (
        TycoonCluster(client=market, python="/no/such/python") as cluster,
        Client(cluster, timeout=2) as client,
    ):
        call = client.submit(abs, 1)
        cluster.adapt(minimum=2, interval="50ms")
        with pytest.raises(BaseException, match=r"(?i)cancelled|closed"):
            call.result(60)
        assert "/no/such/python" in cluster.failure


WORKFLOW = """
rule total:
    input: "squares.txt"
    output: "total.txt"
    localrule: True
    shell: "awk '{{ sum += $1 }} END {{ print sum }}' {input} > {output}"

rule squares:
    output: "squares.txt"
    resources: mem_mb=400, runtime=5
    shell: "seq 10 | awk '{{ print $1 * $1 }}' > {output}"

rule broken:
    output: "broken.txt"
    resources: mem_mb=400
    shell: "echo no such sample >&2; exit 3"

rule huge:
    output: "huge.txt"
    resources: gpus=200
    shell: "touch {output}"

rule endless:
    output: "endless.txt"
    resources: mem_mb=400
    shell: "echo $$ > pid.draft; mv pid.draft pid; touch {output}; sleep 1000"
"""


def snakemake(folder, cluster, *words):
    folder.mkdir(exist_ok=True)
    (folder / "Snakefile").write_text(WORKFLOW)
    argv = [sys.executable, "-m", "snakemake", "--scheduler", "greedy", "--jobs", "3", *words]
    env = cluster.env | {"XDG_CACHE_HOME": str(folder / "cache")}
    return subprocess.Popen(
        argv, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_snakemake_workflow(cluster, market, tmp_path):
    def total(folder, *words):
        run = snakemake(tmp_path / folder, cluster, *words)
        output = run.communicate()[0]
        assert run.returncode == 0, output
        return (tmp_path / folder / "total.txt").read_text()

    with billed(cluster, market, "squares"):
        remote = total("remote", "--executor", "tycoon", "--tycoon-urgency", "high")
    assert remote == total("local") == "385\n"
    job = market.jobs()[-1]
    assert (job.name, job.urgency, job.mem_bytes, job.time_s) == ("squares", "high", 400_000_000, 300)


def test_snakemake_reports_failures_and_cancels_on_ctrl_c(cluster, market, tmp_path):
    run = snakemake(tmp_path, cluster, "broken", "huge", "endless", "--keep-going", "--executor", "tycoon")
    output = ""
    while "shows all its output" not in output or "Tycoon refused" not in output:
        line = run.stdout.readline()
        assert line, output
        output += line
    eventually((tmp_path / "pid").exists, 60)
    run.send_signal(signal.SIGINT)
    run.communicate()
    assert "| no such sample" in output
    assert run.returncode != 0
    assert market.jobs(finished=0) == []
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_snakemake_rule_comes_before_the_command_line():
    from snakemake_executor_plugin_tycoon import ExecutorSettings, job_options

    def options(**resources):
        job = SimpleNamespace(name="fit", wildcards=["a"], threads=4, resources=resources, is_group=bool)
        given = job_options(job, ExecutorSettings(urgency="low", team="lab"))
        return {name: value for name, value in given.items() if value is not None}

    assert options() == {"name": "fit a", "cpus": 4, "urgency": "low", "team": "lab"}
    assert options(gpu=2, bid="1.5", team="x") == {
        "name": "fit a",
        "cpus": 4,
        "gpus": 2,
        "bid": 1.5,
        "team": "x",
    }
    with pytest.raises(tycoon.InvalidInput, match="bid must be a number"):
        options(bid="much")
