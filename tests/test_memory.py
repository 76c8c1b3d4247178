"""Memory as a held resource: limits, the queue for it, rent, arrears and preemption, on real processes."""

import os
import re
import sys
import tempfile

import pytest

from harness import eventually, is_alive, running_cluster

MIB = 1 << 20


def taking(mib, then="time.sleep(60)"):
    return [
        sys.executable,
        "-IS",
        "-c",
        f"import time; held = b'x' * ({mib} << 20); print(flush=True); {then}",
    ]


@pytest.fixture(scope="module", params=["auto", "duty-cycle"])
def small_host(request):
    with running_cluster("--mem", "512M", "--driver", request.param) as cluster:
        yield cluster


@pytest.fixture
def host(small_host):
    yield small_host
    small_host.cancel_all()


@pytest.fixture
def own_host():
    with running_cluster("--mem", "512M") as cluster:
        yield cluster


def test_child_over_the_limit_ends_the_job_with_limit_and_peak(host):
    command = ["sh", "-c", '"$@"; sleep 60', "sh", *taking(300)]
    done = host.cli("run", "--mem", "256M", "--", *command, check=False)
    info = host.client().jobs()[-1]
    assert (done.returncode, info.reason, info.mem_bytes) == (137, "out_of_memory", 256 * MIB)
    assert 250 * MIB <= info.mem_peak_bytes < 330 * MIB
    assert b"memory limit of 256 MiB, with a peak of" in done.stderr


def test_job_within_its_limit_runs_and_shows_its_peak(host):
    info = host.client().submit(taking(100, "time.sleep(0.6)"), mem="128M").wait()
    assert (info.state, 100 * MIB < info.mem_peak_bytes < 128 * MIB) == ("succeeded", True)


def test_undeclared_job_uses_free_memory_and_is_the_one_to_die_when_it_runs_short(host):
    undeclared = host.client().submit(taking(250))
    eventually(undeclared.logs)
    declared = host.client().submit(taking(350), mem="400M")
    assert (undeclared.wait(20).reason, "--mem" in undeclared.show().detail) == ("out_of_memory", True)
    eventually(declared.logs)
    assert declared.show().state == "running"


def test_file_that_an_ended_job_left_in_memory_stays_and_harms_no_job_within_its_limit(host):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="tycoon-test-") as file:
        writer = ["dd", "if=/dev/zero", f"of={file.name}", "bs=1M", "count=350"]
        assert host.user().submit(writer, mem="400M").wait().state == "succeeded"
        assert host.user().submit(taking(300, "time.sleep(0.6)"), mem="400M").wait().state == "succeeded"
        assert file.seek(0, 2) == 350 * MIB


def test_broke_holder_is_never_killed_and_its_rent_becomes_arrears_that_income_pays_first(own_host):
    admin, poor = own_host.client(), own_host.user(balance=0.1, income=0)
    holder = poor.submit(["sleep", "60"], mem="400M", bid=3600, time=1000000)
    assert holder.show().reason == "unaffordable"
    holder.cancel()
    holder = poor.submit(["sleep", "60"], mem="400M", bid=3600, time=20)
    pid = holder.wait(until="started").pid
    waiting = own_host.user(balance=10**5).submit(["true"], mem="400M", bid=3600)
    eventually(lambda: holder.show().spent > 1.5)
    assert (is_alive(pid), waiting.show().reason, poor.balance().balance) == (True, "held", 0)
    spent = holder.cancel().spent
    eventually(lambda: poor.arrears() == pytest.approx(spent - 0.1))
    later = poor.submit(["true"], mem="10M")
    assert later.show().reason == "arrears"
    assert "Arrears" in own_host.cli("balance", "--as", poor.account).stdout.decode()
    admin.transfer(poor.account, 10)
    assert later.wait(20).state == "succeeded"
    eventually(lambda: poor.balance().balance == pytest.approx(10.1 - spent, abs=1e-6))


def test_preemptible_job_is_warned_makes_way_and_runs_again_with_each_log_kept(own_host, tmp_path):
    script = (
        "echo attempt $TYCOON_ATTEMPT; [ $TYCOON_ATTEMPT = 2 ] && exit; "
        'trap "echo saved; exit 0" TERM; sleep 60 & wait'
    )
    job = own_host.user().submit(["sh", "-c", script], mem="400M", preemptible=True, urgency="low")
    job.wait(until="started")
    os.mkfifo(gate := tmp_path / "gate")
    urgent = own_host.user().submit(["cat", gate], mem="400M", urgency="high")
    urgent.wait(20, until="started")
    assert (job.show().state, job.show().reason) == ("pending", "preempted")
    gate.write_text("")
    assert (job.wait().state, job.show().attempt) == ("succeeded", 2)
    assert (job.logs(attempt=1), job.logs()) == ("attempt 1\nsaved\n", "attempt 2\n")


def test_array_shows_which_figures_are_sums_and_which_are_one_tasks(host):
    job = host.client().submit(["sleep", "60"], mem="32M", array="1-2", cpus=0.1)
    eventually(lambda: job.show().mem_used_bytes)
    shown = host.cli("show", str(job.id)).stdout.decode()
    assert re.search(r"iB now in all tasks, .*iB at the peak of one task, limit 32 MiB each", shown)
