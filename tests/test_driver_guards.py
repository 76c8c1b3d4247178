"""More of every driver's contract: what a job cannot do to its group, its keeper, or the host's processes."""

import os
import pwd
import signal
from pathlib import Path

import pytest

import test_confinement
from confined import until
from test_confinement import on_the_loop
from test_job_guards import OTHER, OWNER, as_root
from tycoon_hostagent.process_cap import ProcessCap

host = test_confinement.host
ANY_USER = OTHER if os.geteuid() == 0 else None


@as_root
@on_the_loop
async def test_job_can_neither_raise_its_limits_nor_leave_its_group(host):
    if not host.driver.roots:
        pytest.skip("duty cycling has no groups")
    waiting = await host.start(["sleep", "600"], user=OTHER)
    groups = [Path(root, name) for root in host.driver.roots for name in (waiting.slot, "parents", ".", "..")]
    files = [str(file) for group in groups for file in group.iterdir() if file.is_file()]
    assert {"cgroup.procs", "pids.max", host.driver.weight_file} <= set(map(os.path.basename, files))
    # Version 1 lets anyone open cgroup.event_control, which only subscribes to a group's events.
    files = [file for file in files if not file.endswith("event_control")]
    script = 'for p; do [ -w "$p" ] && echo "may write $p"; done; echo done'
    job = await host.start(["sh", "-c", script, "-", *files, *map(str, groups)], user=OTHER)
    await host.finish(job)
    assert (host.said(job, "done"), host.said(job, "may write")) == (True, False)


@on_the_loop
async def test_job_that_stops_its_parent_is_still_seen_to_end(host):
    job = await host.start(["sh", "-c", "sleep 0.1; kill -STOP $PPID; exit 3"], user=ANY_USER)
    assert (await host.finish(job))[0] == 3


@on_the_loop
async def test_job_that_reads_its_own_output_cannot_hang_the_keeper(host):
    """That takes winning a race for the bytes, so what is checked is that the keeper's read cannot block."""
    job = await host.start(["sleep", "600"])
    pipe = os.stat(f"/proc/{host.fates[job.key].pid}/fd/1")
    (end,) = [
        link for link in Path(f"/proc/{host.keeper_pid}/fd").iterdir() if os.path.samestat(link.stat(), pipe)
    ]
    flags = (end.parent.with_name("fdinfo") / end.name).read_text().split()[3]
    assert int(flags, 8) & os.O_NONBLOCK


@as_root
@on_the_loop
async def test_job_cannot_have_its_process_counted_as_anothers(host):
    victim = await host.start(["sleep", "600"], user=OWNER)
    forged = f"CONFINED_SLOT={victim.slot}"
    job = await host.start(
        ["sh", "-c", f"(env {forged} sh -c 'echo forged; exec sleep 600' &); sleep 600"], user=OTHER
    )
    await until(lambda: host.said(job, "forged"))
    owners = {os.stat(f"/proc/{pid}").st_uid for pid in host.driver.pids(victim.slot)}
    assert pwd.getpwnam(OTHER).pw_uid not in owners


@on_the_loop
async def test_process_cap_holds_for_one_job_also_under_a_new_agent(host):
    cap = ProcessCap(host.driver, 8)
    loop = "(for n in $(seq 12); do sleep 600 & done; echo all; wait); echo refused; exec sleep 600"
    modest, greedy = [await host.start(["sh", "-c", each], before=cap.admit) for each in ("sleep 600", loop)]
    await until(lambda: host.said(greedy, "refused") or host.said(greedy, "all"))
    assert len(host.driver.pids(greedy.slot)) <= 8 or not host.driver.pids_root
    if host.driver.pids_root:
        host.open()
        cap = ProcessCap(host.driver, 100)
        assert "cap of 8 processes" in cap.refusal(greedy.slot)
    else:
        assert cap.excess(greedy.slot).reason == "too_many_processes"
        cap.resume(greedy.slot)  # A cap that was lowered meanwhile must not cost a job its work.
    assert (cap.excess(greedy.slot), cap.excess(modest.slot), cap.refusal(modest.slot)) == (None, None, None)


@on_the_loop
async def test_groups_that_a_job_makes_go_with_it(host):
    if not host.driver.roots:
        pytest.skip("duty cycling has no groups")
    job = await host.start(["sleep", "600"])
    pid = host.fates[job.key].pid
    for root in host.driver.roots:
        (inner := Path(root, job.slot, "outer/inner")).mkdir(parents=True)
        (inner / "cgroup.procs").write_text(str(pid))
    assert pid in host.driver.pids(job.slot)
    host.driver.signal(job.slot, signal.SIGTERM)
    assert (await until(lambda: host.ended(job))).code == -signal.SIGTERM
    await until(lambda: host.driver.remove(job.slot))
