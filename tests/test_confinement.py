"""Pausing, denied devices and memory limits: the contract of every driver, on real processes."""

import asyncio
import functools
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from confined import MIB, SOLD_BYTES, Host, python, until
from tycoon_core.messages.status import Status
from tycoon_hostagent import memory
from tycoon_hostagent.drivers import DRIVERS, open_driver
from tycoon_hostagent.drivers.base import Unsupported
from tycoon_hostagent.holdings import Holdings

TICKER = ["sh", "-c", "(while :; do echo child; sleep 0.01; done) & while :; do echo main; sleep 0.01; done"]
SPINNER = ["sh", "-c", "while :; do :; done"]


def holder(mib, then="print('holding', flush=True); time.sleep(600)"):
    return python(f"import os, time\nheld = b'x' * ({mib} << 20)\n{then}")


def surviving(argv, then):
    """A main process that outlives a child's death."""
    return ["sh", "-c", f'"$@"; {then}', "-", *argv]


@pytest.fixture(params=DRIVERS)
def host(request, tmp_path):
    host = Host(tmp_path, request.param)
    try:
        host.open()
    except Unsupported as reason:
        pytest.skip(str(reason))
    with asyncio.Runner() as host.runner:
        host.runner.run(host.connect())
        yield host
        host.runner.run(asyncio.wait_for(host.close(), 30))
    assert not any(map(os.path.exists, host.driver.roots))


@pytest.fixture
def in_memory():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="tycoon-test-") as file:
        yield file


def filling(file, mib, then="true"):
    return ["sh", "-c", f"head -c {mib}M /dev/zero > {file.name} && echo holding && {then}"]


async def retire(host, job):
    """As the agent does at a job's end."""
    await host.finish(job)
    await until(lambda: host.driver.remove(job.slot))
    host.guard.release(job.slot)


def on_the_loop(test):
    @functools.wraps(test)
    def run(host, **fixtures):
        host.runner.run(test(host, **fixtures))

    return run


def needs_controller(host):
    if host.driver.memory is None:
        pytest.skip("there is no memory controller")


async def is_silent(host, job):
    before = host.written(job)
    await asyncio.sleep(0.15)
    return host.written(job) == before


async def start_paused(host):
    job = await host.start(TICKER)
    await until(lambda: host.said(job, "child"))
    host.driver.pause(job.slot, True)
    await asyncio.sleep(0.05)
    assert await is_silent(host, job) or await is_silent(host, job)
    return job


async def writes_again(host, job):
    before = host.written(job)
    return await until(lambda: host.written(job) > before + 50)


@on_the_loop
async def test_pause_stops_every_process_of_one_slot(host):
    other, job = await host.start(TICKER), await start_paused(host)
    before = host.written(job)
    host.driver.pause(job.slot, True)
    assert await writes_again(host, other)
    assert host.written(job) == before
    for _ in range(2):
        host.driver.pause(job.slot, False)
    assert await writes_again(host, job)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@on_the_loop
async def test_paused_job_dies_of_a_signal(host, number):
    job = await start_paused(host)
    host.driver.signal(job.slot, number)
    host.driver.pause(job.slot, True)
    assert (await until(lambda: host.ended(job))).code == -number


@on_the_loop
async def test_keeper_resumes_a_job_whose_agent_is_gone(host):
    job = await start_paused(host)
    await host.hang_up()
    assert await writes_again(host, job)


@on_the_loop
async def test_new_driver_resumes_what_it_finds(host):
    job = await start_paused(host)
    host.open()
    host.adopt(job)
    assert await writes_again(host, job)


@on_the_loop
async def test_closing_driver_resumes_its_jobs(host):
    job = await start_paused(host)
    host.driver.close()
    assert await writes_again(host, job)


@on_the_loop
async def test_paused_job_gets_no_cpu_whatever_its_share(host):
    jobs = paused, *rivals = [await host.start(SPINNER) for _ in range(3)]
    host.driver.apply({job.slot: SimpleNamespace(cores=1 / 3, demand=1, weight=1) for job in jobs})
    await asyncio.sleep(0.1)
    host.driver.pause(paused.slot, True)
    await asyncio.sleep(0.1)
    before = {job: host.driver.cpu_ns(job.slot) for job in jobs}
    await until(lambda: all(host.driver.cpu_ns(job.slot) > before[job] + 1e8 for job in rivals))
    assert host.driver.cpu_ns(paused.slot) - before[paused] < 2e7
    host.driver.pause(paused.slot, False)
    await until(lambda: host.driver.cpu_ns(paused.slot) > before[paused] + 5e7)


@on_the_loop
async def test_denied_devices_cannot_be_opened(host):
    enforced = []
    script = 'for name in full random zero; do true < /dev/$name && echo "opened $name"; done; true'

    def deny(slot):
        enforced.extend(host.driver.deny_devices(slot, ["/dev/full", "/dev/random"]) for _ in range(100))

    job, other = await host.start(["sh", "-c", script], before=deny), await host.start(["sh", "-c", script])
    for each in (job, other):
        await host.finish(each)
    assert len(set(enforced)) == 1
    assert host.said(job, "opened full") == host.said(job, "opened random") == (not enforced[0])
    assert host.said(job, "opened zero")
    assert host.said(other, "opened full")
    assert not host.driver.deny_devices(other.slot, [str(host.folder / "absent")])
    assert not host.driver.deny_devices("gone", ["/dev/full"])
    if host.driver.roots and not enforced[0]:
        pytest.skip("this user may not deny devices")


@on_the_loop
async def test_job_is_killed_whole_when_a_child_exceeds_its_limit(host):
    job = await host.start(surviving(holder(150), "sleep 600"), 100)
    code, use = await host.finish(job)
    assert (code, use.killed) == (-signal.SIGKILL, "limit")
    assert 100 * MIB <= use.peak_bytes < 170 * MIB


@on_the_loop
async def test_excess_while_no_agent_runs_is_found_later(host):
    needs_controller(host)
    os.mkfifo(host.folder / "go")
    job = await host.start(["sh", "-c", 'read word < go; "$@"; exit 0', "-", *holder(150)], 100)
    await host.start(["sleep", "600"], 10)  # Keeps the keeper.
    await host.hang_up()
    await asyncio.to_thread((host.folder / "go").write_text, "\n")
    await until(lambda: not host.driver.pids(job.slot))
    host.open()
    await host.connect()
    assert (await host.finish(job))[1].killed == "limit"


@on_the_loop
async def test_small_limit_is_all_the_jobs_own(host):
    job = await host.start(holder(22), 32)
    await host.guard_until(lambda: host.said(job, "holding"))
    await host.guard_until(lambda: host.guard.look(job.slot).now_bytes > 22 * MIB)
    assert host.guard.look(job.slot).killed is None


@on_the_loop
async def test_shared_pages_count_once(host):
    spawns = "[os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0) for _ in range(30)]"
    job = await host.start(holder(60, f"{spawns}; os.fork(); os.fork(); time.sleep(0.6)"), 100)
    code, use = await host.finish(job)
    assert (code, use.killed) == (0, None)
    assert 60 * MIB <= use.peak_bytes < 90 * MIB


@on_the_loop
async def test_page_cache_neither_kills_nor_counts(host):
    if subprocess.check_output(["stat", "-f", "-c", "%T", host.folder]).strip() == b"tmpfs":
        pytest.skip("files here are memory")
    job = await host.start(["sh", "-c", "head -c 100M /dev/zero > big && cat big > /dev/null"], 48)
    code, use = await host.finish(job)
    (host.folder / "big").unlink()
    assert (code, use.killed) == (0, None)
    assert use.peak_bytes < 16 * MIB


@on_the_loop
async def test_peak_between_two_looks_is_seen(host):
    needs_controller(host)
    job = await host.start(holder(80, "del held"))
    await until(lambda: host.ended(job))
    if not host.driver.memory.read(job.slot).most_bytes:
        pytest.skip("this kernel keeps no peak")
    assert 75 * MIB < host.guard.look(job.slot).peak_bytes < 100 * MIB


@on_the_loop
async def test_largest_undeclared_job_makes_room_for_a_declared_one(host):
    small, large = await host.start(holder(20)), await host.start(surviving(holder(130), "sleep 600"))
    await host.guard_until(lambda: host.said(small, "holding") and host.said(large, "holding"))
    # Its last part comes slowly, so that the guard acts first: the kernel now and then takes a second victim.
    slowly = "[(time.sleep(0.03), b'x' * (3 << 20)) for _ in range(20)]"
    code = f"import time; held = b'x' * (210 << 20), {slowly}; print('holding', flush=True); time.sleep(600)"
    declared = await host.start(python(code), 300)
    assert (await host.finish(large))[1].killed == "host"
    await host.guard_until(lambda: host.said(declared, "holding"))
    uses = [host.guard.look(job.slot) for job in (small, declared)]
    assert [use.killed for use in uses] == [None, None]
    assert sum(use.now_bytes for use in uses) < SOLD_BYTES


@on_the_loop
async def test_kernel_protects_a_declared_job_without_the_guard(host):
    needs_controller(host)
    declared = await host.start(holder(270), 300)
    await until(lambda: host.said(declared, "holding"))
    greedy = await host.start(holder(200))
    await until(lambda: host.ended(greedy))
    assert [host.guard.look(job.slot).killed for job in (greedy, declared)] == ["host", None]


@on_the_loop
async def test_file_left_in_memory_takes_no_room_even_from_a_new_guard_nor_gives_any_once_deleted(
    host, in_memory
):
    needs_controller(host)
    await retire(host, await host.start(filling(in_memory, 200), 300))
    declared = await host.start(holder(270), 300)
    await until(lambda: host.said(declared, "holding"))
    host.open()
    host.guard.admit(declared.slot, declared.declared_bytes)
    await retire(host, await host.start(holder(60, "pass"), 100))
    assert [host.ended(job) and host.ended(job).code for job in host.jobs] == [0, None, 0]
    in_memory.truncate(0)
    await host.guard_until(lambda: not host.guard.left_bytes)
    greedy = await host.start(holder(200))
    await until(lambda: host.ended(greedy))
    assert [host.guard.look(job.slot).killed for job in (greedy, declared)] == ["host", None]


@on_the_loop
async def test_undeclared_job_cannot_kill_a_declared_one_with_a_file_that_outlives_it(host, in_memory):
    needs_controller(host)
    undeclared = await host.start(filling(in_memory, 200, "sleep 600"))
    await until(lambda: host.said(undeclared, "holding"))
    host.guard.check()
    declared = await host.start(holder(270), 300)
    await until(lambda: host.said(declared, "holding") or host.ended(declared))
    assert (await host.finish(undeclared))[1].killed == "host"
    assert host.guard.look(declared.slot).killed is None


@on_the_loop
async def test_files_left_never_take_the_machines_reserve_and_are_named_as_the_cause(
    host, in_memory, monkeypatch
):
    needs_controller(host)
    monkeypatch.setattr(memory, "sellable_bytes", lambda: SOLD_BYTES + 20 * MIB)
    host.open()
    await retire(host, await host.start(filling(in_memory, 200), 300))
    await host.finish(job := await host.start(holder(270), 300))
    state = SimpleNamespace(slot=job.slot, status=Status(), terms=SimpleNamespace(mem_bytes=300 * MIB))
    detail = Holdings(host.driver, host.guard, None).meter_memory(state).detail
    assert re.search(r"host ran out of memory.* have left (19|20)\d.* MiB in memory.*/dev/shm", detail)


@on_the_loop
async def test_short_machine_costs_only_a_large_undeclared_job(host, monkeypatch):
    jobs = [await host.start(holder(80)), await host.start(holder(5)), await host.start(holder(90), 120)]
    await host.guard_until(lambda: all(host.said(job, "holding") for job in jobs))
    monkeypatch.setattr(memory, "available_bytes", lambda: 0)
    await host.finish(jobs[0])
    host.guard.check()
    assert [host.guard.look(job.slot).killed for job in jobs] == ["host", None, None]


@on_the_loop
async def test_undeclared_job_is_expendable_from_its_start(host):
    job = await host.start(["cat", "/proc/self/oom_score_adj"], user="nobody" if os.geteuid() == 0 else None)
    assert await until(lambda: host.said(job, "1000\n"))


@on_the_loop
async def test_guard_makes_up_for_an_older_keeper(host):
    job = await host.start(["sleep", "600"], expendable=False)
    host.guard.check()
    assert Path(f"/proc/{host.fates[job.key].pid}/oom_score_adj").read_text() == "1000\n"


@on_the_loop
async def test_job_of_an_earlier_release_is_left_alone(host, monkeypatch):
    needs_controller(host)
    cpu_roots = [root for root in host.driver.roots if any(Path(root).glob("cpu*.stat"))]
    with subprocess.Popen(holder(80), stdout=subprocess.PIPE) as process:
        try:
            for root in cpu_roots:
                os.mkdir(f"{root}/old")
                Path(root, "old/cgroup.procs").write_text(str(process.pid))
            process.stdout.readline()
            host.open(cpu_roots)
            host.guard.admit("old", None)
            monkeypatch.setattr(memory, "available_bytes", lambda: 0)
            host.guard.check()
            use = host.guard.look("old")
            assert use.killed is None
            assert use.now_bytes > 80 * MIB
            assert host.driver.cpu_ns("old") > 0
        finally:
            process.kill()


def test_host_without_cards_joins_no_freezer_or_device_group():
    driver, _ = open_driver("auto", f"tycoon-confined-{os.getpid()}", [], 1)
    try:
        assert not [root for root in driver.roots if any(Path(root).glob("freezer.*"))]
        assert not [root for root in driver.roots if any(Path(root).glob("devices.*"))]
    finally:
        driver.close()


def test_reserve_is_kept_from_the_lowest_limit(monkeypatch):
    assert 0 < memory.sellable_bytes() < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(memory, "_own_limits", lambda: [2048 * MIB, 1024 * MIB])
    assert memory.sellable_bytes() == 768 * MIB
