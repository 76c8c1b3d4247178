"""`tycoon.Executor` on a real cluster."""

import concurrent.futures as futures
import os
import pickle
import signal
import socket
import ssl
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from pathlib import Path

import pytest

import tycoon
from harness import eventually, is_alive, kill, running_cluster
from network import machines
from tycoon.futures.channel import Briefing, tls_context
from tycoon.workers import new_credentials


def gate(folder):
    """A function that says where it runs and then waits for the test. Workers need not import this module."""

    def wait(name="call"):
        (folder / f"{name}.draft").write_text(str(os.getpid()))
        (folder / f"{name}.draft").rename(folder / name)
        while not (folder / "open").exists():
            time.sleep(0.01)
        return name

    return wait


def pid_at(folder, name="call"):
    eventually((folder / name).exists, 60)
    return int((folder / name).read_text())


def program(cluster, text):
    argv = [*cluster.prefix, sys.executable, "-c", textwrap.dedent(text)]
    return subprocess.Popen(argv, env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_importing_tycoon_leaves_the_executor_out():
    code = "import sys, tycoon; print({'cloudpickle', 'concurrent.futures', 'ssl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_calls_run_in_one_array_that_can_be_rebid(market):
    offset = 10
    with tycoon.Executor(2, client=market, cpus=0.25, bid=3) as pool:
        assert isinstance(pool, futures.Executor)
        assert list(pool.map(lambda x, y: x * y + offset, range(3000), range(9000))) == [
            x * x + offset for x in range(3000)
        ]
        assert list(pool.map(abs, range(0, -10, -1), chunksize=3)) == list(range(10))
        calls = [pool.submit(int, "11", base=base) for base in (2, 3, 4)]
        assert sorted(call.result() for call in futures.as_completed(calls)) == [3, 4, 5]
        large = os.urandom(1 << 20) * 20
        assert pool.submit(lambda data: data[::-1], large).result() == large[::-1]
        assert pool.submit(lambda: os.environ["TYCOON_JOB_ID"]).result() == str(pool.job.id)
        assert pool.job.set_bid(7).bid == 7
        assert [(job.name, job.tasks.total) for job in market.jobs(finished=0)] == [("executor", 2)]
        last = pool.submit(lambda: print("hello") or 1)
    assert last.result(0) == 1
    assert pool.job.show().state == "succeeded"
    assert "hello" in pool.job.logs()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_failures_of_one_call_are_clear_and_spare_the_others(market):
    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def throw(make):
        raise make()

    with tycoon.Executor(1, client=market) as pool:
        error = pool.submit(throw, lambda: KeyError("k")).exception()
        assert (type(error), error.args) == (KeyError, ("k",))
        assert "in throw\n    raise make()" in "".join(traceback.format_exception(error))
        for call, kind, words in [
            (pool.submit(sys.exit, 3), SystemExit, "3"),
            (pool.submit(threading.Lock), pickle.PicklingError, "result cannot be pickled.*lock"),
            (pool.submit(id, threading.Lock()), pickle.PicklingError, "argument cannot be pickled.*lock"),
            (pool.submit(id, Unreadable()), pickle.UnpicklingError, "worker cannot unpickle.*not a number"),
            (pool.submit(Unreadable), pickle.UnpicklingError, "result cannot be unpickled.*not a number"),
            (pool.submit(throw, lambda: Picky("a", "b")), tycoon.RemoteError, "Picky: ab"),
            (pool.submit(throw, lambda: OSError(threading.Lock())), tycoon.RemoteError, "OSError: <unlocked"),
        ]:
            with pytest.raises(kind, match=words):
                call.result()
        assert pool.submit(abs, -1).result() == 1
    assert pool.job.show().state == "succeeded"


def test_job_succeeds_though_a_worker_comes_only_after_the_last_call(market, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f"#!/bin/sh\nuntil [ $TYCOON_TASK_ID = 0 -o -e {tmp_path}/open ]; do sleep 0.02; done\n"
        f'exec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    pool = tycoon.Executor(2, client=market, cpus=0.25, python=python)
    assert pool.submit(abs, -1).result() == 1
    eventually(lambda: pool.job.show().tasks.running == 2)
    pool.shutdown(wait=False)
    eventually(lambda: pool.job.show().tasks.succeeded)
    (tmp_path / "open").touch()
    assert pool.job.wait(30).state == "succeeded"


def test_waiting_calls_can_be_cancelled_or_time_out(market, tmp_path):
    pool = tycoon.Executor(1, client=market)
    running = pool.submit(gate(tmp_path))
    pid_at(tmp_path)
    cancelled, dropped = pool.submit((tmp_path / "ran").touch), pool.submit((tmp_path / "ran").touch)
    assert (running.cancel(), cancelled.cancel()) == (False, True)
    with pytest.raises(TimeoutError):
        next(pool.map(abs, range(4), timeout=0.01, chunksize=2))
    pool.shutdown(wait=False, cancel_futures=True)
    assert futures.wait([running, cancelled, dropped], 0).done == {cancelled, dropped}
    (tmp_path / "open").touch()
    pool.shutdown()
    assert running.result(0) == "call"
    assert dropped.cancelled()
    assert not (tmp_path / "ran").exists()


def test_slow_call_in_a_batch_holds_up_no_other_and_none_runs_twice(market, tmp_path):
    wait = gate(tmp_path)

    def note(number):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{number}\n")
        return wait() if number == 700 else number

    with tycoon.Executor(2, client=market, cpus=0.25) as pool:
        calls = [pool.submit(note, number) for number in range(1000)]
        late = futures.wait(calls[:700] + calls[701:], 60).not_done
        (tmp_path / "open").touch()
    assert not late
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(1000))


def test_lost_worker_fails_its_call_with_the_reason_and_is_replaced(market, tmp_path):
    with tycoon.Executor(1, client=market, mem="100M") as pool:
        first_job, doomed, queued = pool.job, pool.submit(gate(tmp_path)), pool.submit(os.getpid)
        kill(pid_at(tmp_path))
        assert isinstance(doomed.exception(), tycoon.WorkerLost)
        assert doomed.exception().code == "signal"
        kill(queued.result())  # While idle, which costs no call.
        assert pool.submit(abs, -1).result() == 1
        hog = pool.submit(lambda: (data := b"x" * (300 << 20), time.sleep(60), len(data))[-1])
        assert hog.exception().code == "out_of_memory"
        assert pool.job is first_job
        assert pool.submit(os._exit, 0).exception().code == "exit_code"
        assert pool.submit(abs, -2).result() == 2


def test_worker_that_is_cut_off_but_still_listed_is_replaced(market, monkeypatch):
    monkeypatch.setattr("tycoon.futures.crew._VERDICT_S", 0)
    monkeypatch.setattr("tycoon.futures.crew._LEAVING_S", 0.1)
    with tycoon.Executor(1, client=market) as pool:
        first = pool.job
        assert pool.submit(os.execvp, "sleep", ["sleep", "1000"]).exception().code == "host_lost"
        assert pool.submit(abs, -1).result() == 1
    assert first.wait(30).state == "cancelled"


def test_modules_are_found_in_an_uploaded_folder(market, tmp_path, monkeypatch):
    (tmp_path / "shipped.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with tycoon.Executor(1, client=market, cwd=tmp_path, upload=True) as pool:
        found, folder = pool.submit(lambda: (__import__("shipped").__file__, Path.cwd())).result()
    assert Path(found).parent == folder != tmp_path


def test_time_limit_fails_the_call(market):
    with tycoon.Executor(1, client=market, time=1) as pool:
        assert pool.submit(time.sleep, 100).exception().code == "timeout"


def test_cancelling_the_job_fails_every_call(market, tmp_path):
    with tycoon.Executor(1, client=market) as pool:
        running, queued = pool.submit(gate(tmp_path)), pool.submit(abs, 1)
        pid_at(tmp_path)
        pool.job.cancel()
        assert (running.exception().code, queued.exception().code) == ("cancelled", "cancelled")
        with pytest.raises(futures.BrokenExecutor, match="was cancelled"):
            pool.submit(abs, 1)
    assert pool.job.show().state == "cancelled"


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"python": "/no/such/python"}, "launch_failed", "/no/such/python"),
        ({"env": {"PYTHONHOME": "/nowhere"}}, "exit_code", "encodings"),
        ({"initializer": int, "initargs": ["x"]}, "initializer_failed", "invalid literal"),
        ({"initializer": os._exit, "initargs": [4]}, "exit_code", "4"),
    ],
    ids=["no python", "broken python", "initializer raises", "initializer dies"],
)
def test_workers_that_cannot_start_break_the_executor(market, options, code, words):
    with tycoon.Executor(1, client=market, **options) as pool, pytest.raises(tycoon.NoWorkers) as caught:
        pool.submit(abs, 1).result()
    assert caught.value.code == code
    assert words in str(caught.value)


def test_workers_that_cannot_reach_the_executor_say_so(market, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(
            "tycoon.futures.crew.Briefing",
            lambda versions, _, __, keys: Briefing(versions, *deaf.getsockname(), keys),
        )
        with tycoon.Executor(1, client=market) as pool, pytest.raises(tycoon.NoWorkers, match="cannot reach"):
            pool.submit(abs, 1).result()


def test_wait_for_workers_can_be_limited_or_given_up(market):
    blocker = market.submit(["sleep", "100"])
    with tycoon.Executor(1, client=market, after=blocker, start_timeout=0.1) as pool:
        assert "pending (dependency)" in str(pool.submit(abs, 1).exception())
    with tycoon.Executor(1, client=market, after=blocker) as pool:
        assert pool.submit(abs, 1).cancel()
    assert [job.id for job in market.jobs(finished=0)] == [blocker.id]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"max_workers": 0}, ValueError, "max_workers"),
        ({"cpu": 1}, TypeError, "unknown option 'cpu'"),
        ({"retries": 1}, TypeError, "does not apply"),
        ({"idle_timeout": 0}, tycoon.InvalidInput, "idle_timeout"),
        ({"cpus": 0}, tycoon.InvalidInput, "CPUs"),
        ({"cpus": 512}, tycoon.TycoonError, "512"),
    ],
)
def test_bad_options_are_refused_at_once(market, options, kind, words):
    with pytest.raises(kind, match=words):
        tycoon.Executor(client=market, **options)


def test_idle_workers_leave_and_come_back_with_the_same_bid(market, tmp_path):
    wait = gate(tmp_path)
    with tycoon.Executor(2, client=market, cpus=0.25, idle_timeout=0.3, budget=50) as pool:
        busy = pool.submit(wait)
        pid_at(tmp_path)
        first = pool.job
        first.set_bid(9)
        eventually(lambda: first.show().tasks.failed)
        assert pool.submit(abs, -1).result() == 1
        assert pool.job is first
        (tmp_path / "open").touch()
        busy.result()
        first.wait(60)
        assert pool.submit(abs, -2).result() == 2
        assert pool.job is not first
        assert (pool.job.show().bid, pool.job.show().budget) == (9, pytest.approx(50, abs=0.1))


def test_only_holders_of_the_key_are_heard_and_only_on_loopback(market, tmp_path, monkeypatch):
    class Mark:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    briefings = []
    monkeypatch.setattr(
        "tycoon.futures.crew.Briefing", lambda *fields: briefings.append(Briefing(*fields)) or briefings[0]
    )
    with tycoon.Executor(1, client=market) as pool:
        (briefing,) = briefings
        assert briefing.address == "127.0.0.1"
        other_key, no_key = tls_context(new_credentials(), is_server=False), ssl.create_default_context()
        for context in (None, other_key, no_key):
            connection = socket.create_connection((briefing.address, briefing.port))
            if context:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                connection = context.wrap_socket(connection)
            with connection:
                try:
                    connection.sendall(pickle.dumps(Mark()))
                    assert connection.recv(1) in (b"", b"\x15")  # Nothing, or a TLS alert.
                except OSError:
                    pass
        seen = pool.submit(lambda: f"{os.environ} {sys.orig_argv}").result()
        assert briefing.credentials.private_key.splitlines()[1] not in f"{seen} {pool.job.show()}"
    assert not (tmp_path / "unpickled").exists()


def test_functions_of_a_script_share_what_the_initializer_set(cluster):
    script = program(
        cluster,
        """
        import dataclasses, tycoon
        model, cache, scale = None, {}, 1

        @dataclasses.dataclass
        class Point:
            x: int

            def scaled(self):
                return self.x * scale

        def load(value):
            global model
            model, cache["key"] = value, 1

        def predict(point):
            return Point((model + cache["key"] + point.x) * scale)

        pool = tycoon.Executor(1, initializer=load, initargs=[40])
        print(pool.submit(predict, Point(1)).result() == Point(42))
        scale = 2
        print(Point(1).scaled())
        pool.submit(predict, Point(1)).add_done_callback(lambda call: print(call.result()))
        """,
    )
    assert script.communicate() == ("True\n2\nPoint(x=84)\n", "")
    assert cluster.client().jobs(finished=0) == []


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_workers_do_not_outlive_their_caller(cluster, death):
    script = program(
        cluster,
        """
        import os, time, tycoon
        with tycoon.Executor(1) as pool:
            pid = pool.submit(os.getpid).result()
            call = pool.submit(time.sleep, 1000)
            while not call.running():
                time.sleep(0.01)
            print(pool.job.id, pid, flush=True)
            call.result()
        """,
    )
    job, pid = map(int, script.stdout.readline().split())
    script.send_signal(death)
    script.communicate()
    assert cluster.client().wait(job, 30).finished
    assert not is_alive(pid)


def test_laptop_uses_another_machine_and_notices_when_it_falls_silent():
    with (
        machines(2) as (first, second),
        running_cluster("--cpus", "1", "--listen", prefix=first.prefix) as head,
    ):
        script = program(
            head.login("ada", prefix=second.prefix),
            """
            import subprocess, tycoon
            from tycoon.futures import channel, crew
            channel._PROBE_S = crew.SILENCE_S = 1
            crew._VERDICT_S = 0
            link = "ip link set eth0 down; sleep 4; ip link set eth0 up"
            with tycoon.Executor(1) as pool:
                print(pool.submit(subprocess.getoutput, "ip -brief address").result())
                print(pool.submit(subprocess.getoutput, link).exception().code)
                print(pool.submit(abs, -1).result())
            """,
        )
        output, errors = script.communicate()
        assert first.address in output, errors
        assert output.endswith("host_lost\n1\n"), errors
