"""GPUs through a whole cluster. Only the NVML binding and the card are stand-ins."""

import os
import time

import pytest

import tycoon
from harness import BUSY, eventually, running_cluster, watch_cores
from monitoring import figures
from standins.machine import gpu_machine
from tycoon.home import Home
from tycoon_cli.cluster import processes
from tycoon_core.messages.cards import IDLE_S

MASK = ["sh", "-c", 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"']


@pytest.fixture(scope="module")
def gpu_cluster():
    with gpu_machine(2) as machine, running_cluster("--cpus", "1", env=machine.env) as cluster:
        cluster.env |= machine.env
        cluster.machine = machine
        yield cluster


@pytest.fixture
def lab(gpu_cluster):
    yield gpu_cluster
    gpu_cluster.cancel_all()
    eventually(lambda: states(gpu_cluster) == ["free", "free"])


def states(cluster):
    return [card.state for card in cluster.client().hosts()[0].cards]


def sharing(lab, *bids, **options):
    jobs = [
        lab.user(balance=10**6).submit(lab.machine.program(), gpu_mem="2G", bid=bid, **options)
        for bid in bids
    ]
    eventually(lambda: all(job.show().measured_gpus > 0.05 for job in jobs))
    return jobs


@pytest.mark.measures(cores=0)
def test_shared_card_follows_bids_and_is_paid_for_and_a_killed_agent_leaves_nothing_frozen(lab):
    jobs = sharing(lab, 900, 2700)
    assert states(lab) == ["shared", "free"]
    assert {("tycoon_gpu_busy_ratio", "0"), ("tycoon_gpu_off_sale", "1")} <= figures(lab, "agent").keys()
    time.sleep(1)
    assert lab.machine.shares(jobs, 5) == pytest.approx([0.25, 0.75], abs=0.03)
    assert [job.show().paid_gpus for job in jobs] == pytest.approx([0.25, 0.75], abs=0.01)
    assert "0.25" in lab.cli("hosts").stdout.decode().splitlines()[-3]
    assert "buys 0.25 of the card" in " ".join(jobs[0].why().lines)
    jobs[0].set_bid(8100)
    time.sleep(1.5)
    before, began = [job.show().spent for job in jobs], time.monotonic()
    assert lab.machine.shares(jobs, 5) == pytest.approx([0.75, 0.25], abs=0.03)
    rates = [
        (job.show().spent - spent) / (time.monotonic() - began) * 3600
        for job, spent in zip(jobs, before, strict=True)
    ]
    assert rates == pytest.approx([8100, 2700], rel=0.3)

    pids = [job.show().pid for job in jobs]
    lab.kill("agent")
    assert lab.machine.shares(pids, 1.5) == pytest.approx([0.5, 0.5], abs=0.1)
    lab.cli("up")
    time.sleep(2)
    assert lab.machine.shares(pids, 4) == pytest.approx([0.75, 0.25], abs=0.05)


def test_job_sees_only_its_own_cards_and_one_that_asks_for_none_has_an_empty_mask(lab):
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert lab.cli("run", "--", *MASK, env=env).stdout == b"[]\n"
    assert lab.cli("run", "--gpus", "2", "--", *MASK).stdout.decode() == f"[{','.join(lab.machine.uuids)}]\n"
    jobs = [lab.client().submit(lab.machine.program(), gpus=1) for _ in range(2)]
    eventually(lambda: [lab.machine.cards_of(job) for job in jobs] == [[0], [1]])
    with pytest.raises(tycoon.InvalidInput, match="has 2 GPUs, and the job asks for 3"):
        lab.client().submit(["true"], gpus=3)


@pytest.mark.measures(cores=0)
def test_array_whose_tasks_share_a_card_pays_nothing_for_that(lab):
    sweep = lab.user().submit(lab.machine.program(seconds=4), gpu_mem="2G", array="1-3", cpus=0.3, bid=3600)
    eventually(lambda: sweep.show().measured_gpus > 0.3)
    assert (states(lab), sweep.wait().spent) == (["shared", "free"], 0)


def test_job_over_its_gpu_memory_is_stopped_with_that_reason_and_its_neighbour_is_not(lab):
    (modest,) = sharing(lab, 10)
    greedy = lab.cli("run", "--gpu-mem", "2G", "--", *lab.machine.program(mem_mib=3000), check=False)
    assert greedy.returncode == 137
    assert b"GPU memory limit of 2 GiB, with a peak of 2.93 GiB" in greedy.stderr
    assert modest.show().state == "running"


def test_card_in_use_outside_is_shown_and_not_sold_even_by_an_agent_that_has_just_started(lab):
    lab.kill("agent")
    outsider = lab.machine.start(lab.machine.program(), card=0)
    job = lab.client().submit(MASK, gpus=2)
    lab.cli("up")
    assert states(lab) == ["outside_use", "free"]
    assert f"outside Tycoon: pid {outsider.pid}" in lab.cli("hosts").stdout.decode()
    assert lab.cli("run", "--gpus", "1", "--", *MASK).stdout.decode() == f"[{lab.machine.uuids[1]}]\n"
    assert "outside Tycoon" in " ".join(job.why().lines)
    outsider.kill()
    assert job.wait(20).state == "succeeded"


def test_card_that_is_lost_when_the_agent_starts_is_a_fault_until_it_recovers_with_its_job(lab):
    blocker = lab.client().submit(["sleep", "60"], gpus=1)
    (holder,) = sharing(lab, 10)
    blocker.cancel()
    lab.machine.change(1, lost=True)
    try:
        lab.cli("down", "--keep-jobs")
        lab.cli("up")
        assert states(lab) == ["free", "fault"]
        assert b"GPU is lost" in lab.cli("hosts").stdout
        assert b"GPU 1: NVML says: GPU is lost" in lab.cli("doctor", check=False).stdout
        assert "GPU 1 is off sale" in processes.log_path(Home(lab.home), "agent").read_text()
        waiting = lab.client().submit(MASK, gpus=2)
    finally:
        lab.machine.change(1, lost=False)
    eventually(lambda: states(lab) == ["free", "shared"] and holder.show().measured_gpus > 0.05)
    holder.cancel()
    assert (waiting.wait(20).state, waiting.logs()) == ("succeeded", f"[{','.join(lab.machine.uuids)}]\n")


@pytest.mark.parametrize("choice", ["7", "0,2", "GPU-", "first"])
def test_choice_of_a_card_that_is_not_there_is_refused_with_those_that_are(lab, choice):
    refused = lab.cli("up", "--gpus", choice, check=False)
    assert refused.returncode
    assert all(uuid in refused.stderr.decode() for uuid in lab.machine.uuids)
    assert states(lab) == ["free", "free"]


@pytest.mark.measures(cores=0)
def test_idle_holder_is_shown_with_the_rent_that_it_pays_for_keeping_another_waiting(lab):
    user = lab.user()
    holder = user.submit(["sleep", "60"], gpus=2, bid=1200)
    waiting = lab.user().submit(["true"], gpus=1, bid=720)
    eventually(lambda: holder.show().rent == 720)
    began = time.monotonic()
    assert [line.starts_now for line in user.quote(gpus=1)] == [False] * 4
    eventually(lambda: holder.show().gpu_idle_s >= IDLE_S, 20, every_s=0.1)
    eventually(lambda: "idle for" in lab.cli("hosts").stdout.decode())
    assert "720.00" in lab.cli("hosts").stdout.decode()
    assert "GPU idle for" in lab.cli("show", str(holder.id)).stdout.decode()
    waiting.cancel()
    held_s = time.monotonic() - began
    eventually(lambda: not holder.show().rent)
    spent = holder.cancel().spent
    assert spent == pytest.approx(held_s * 0.2, abs=0.25)
    assert [-line.credits for line in user.statement().lines if line.job] == [spent]


@pytest.mark.measures
def test_gpu_job_is_not_starved_of_its_cores_by_a_lower_bidder(lab):
    hog = lab.user().submit(BUSY)
    trainer = lab.user().submit(BUSY, gpus=1)
    eventually(lambda: trainer.show().cpu_s)
    used = watch_cores([trainer, hog], 1.5)
    assert used[0] / sum(used) == pytest.approx(8 / 9, abs=0.06)


@pytest.mark.parametrize("by_uuid", [False, True])
def test_agent_sells_only_the_cards_in_its_mask_and_remembers_that(by_uuid):
    with gpu_machine(8) as machine:
        mask = ",".join(machine.uuids[4:7]) if by_uuid else "4,5,6"
        with running_cluster(env=machine.env | {"CUDA_VISIBLE_DEVICES": mask}) as cluster:
            cluster.kill("agent")
            cluster.cli("up", env=machine.env)
            (host,) = cluster.client().hosts()
            assert ([card.index for card in host.cards], host.labels["gpu.count"]) == ([4, 5, 6], "3")
            given = cluster.cli("run", "--gpus", "3", "--", *MASK).stdout.decode()
            assert given == f"[{','.join(machine.uuids[4:7])}]\n"
            elsewhere = machine.env | {"CUDA_VISIBLE_DEVICES": "0"}
            assert b"earlier choice of cards stands" in cluster.cli("up", env=elsewhere).stderr
            assert len(states(cluster)) == 3
            assert b"and 2 GPUs" in cluster.cli("up", "--gpus", "1,2", env=elsewhere).stdout


def test_host_without_nvml_has_no_gpus(cluster, market):
    if market.hosts()[0].cards or os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has a real card")
    refused = cluster.cli("submit", "--gpus", "1", "--", "true", check=False)
    assert b"has no GPU, and the job asks for 1" in refused.stderr
