"""Particular faults at particular moments, in the simulated cluster. Each story ends with the audit."""

import asyncio
import copy
import functools

import msgspec
import pytest

from faults.mishaps import TWO_YEARS_S
from faults.network import url_of
from faults.simulation import play
from faults.world import CLUSTER, GIB, World, key_of
from tycoon.async_transport import AsyncTransport
from tycoon_broker.rents import GoingPrices
from tycoon_core import routes, tokens
from tycoon_core.errors import InsufficientFunds, Problem, Unavailable, error_from
from tycoon_core.messages.settlement import Claim, VoucherRequest

CREDIT_A_SECOND = 3600


def story(test=None, *, cores=(1, 1), host_timeout_s=5):
    """Makes a test of a coroutine function that takes the world, its users and its mishaps."""
    if test is None:
        return functools.partial(story, cores=cores, host_timeout_s=host_timeout_s)

    async def opened(world, users, mishaps):
        await users.open_accounts([2400] * 3)
        await asyncio.sleep(1)
        await test(world, users, mishaps)

    def run():
        assert play(World(0, cores=cores, host_timeout_s=host_timeout_s), opened).findings == []

    return run


async def crowd(world, users, seconds):
    """A rival on each host, so that every job there pays its whole bid."""
    for host in world.hosts:
        await users.submit("bob", [(seconds, 0)], bid=CREDIT_A_SECOND, require=f"host={host}")


def runs_of(world, job):
    return [run for run in world.evidence.runs if run.name == job.name]


def keep_down(world, name, seconds):
    world.downtime_s = lambda: seconds
    world.processes[name].kill()


@story(cores=(1,))
async def test_cancel_after_a_restart_of_the_agent_ends_the_process(world, users, mishaps):
    job = await users.submit("ada", [(1000, 0)])
    await asyncio.sleep(1)
    keep_down(world, "node1", 1)
    await asyncio.sleep(2)
    await users.cancel(job)
    assert (await users.wait(job)).state == "cancelled"
    assert [run.ended_s < 10 for run in runs_of(world, job)] == [True]


@story(cores=(1,), host_timeout_s=600)
async def test_job_that_ends_while_its_agent_is_down_has_its_exit_code_and_one_charge(world, users, mishaps):
    await crowd(world, users, 8)
    job = await users.submit("ada", [(5, 7)], bid=CREDIT_A_SECOND)
    await asyncio.sleep(3)
    keep_down(world, "node1", 4)
    info = await users.wait(job)
    assert (info.state, info.exit_code, len(runs_of(world, job))) == ("failed", 7, 1)
    assert 1.5 < info.spent <= 3
    assert world.charged(job) == pytest.approx(info.spent)


@pytest.mark.parametrize("ahead_s", [TWO_YEARS_S, -TWO_YEARS_S, -120])
@pytest.mark.parametrize("whose", ["head", "node1"])
def test_clock_that_jumps_moves_no_charge_and_leaves_hosts_usable(whose, ahead_s):
    async def test(world, users, mishaps):
        await crowd(world, users, 30)
        job = await users.submit("ada", [(6, 0)], bid=CREDIT_A_SECOND)
        await asyncio.sleep(2)
        if whose == "head":
            mishaps.set_head_clock(ahead_s)
        else:
            world.hosts[whose].wall_s += ahead_s
        assert 1.5 < (await users.wait(job)).spent < 6.1
        await asyncio.sleep(7)
        later = await users.wait(await users.submit("ada", [(3, 0)], bid=CREDIT_A_SECOND))
        assert (later.state, later.spent) == ("succeeded", pytest.approx(3, abs=0.1))

    story(test, cores=(1,))()


@story(cores=(1,))
async def test_voucher_that_a_wrong_clock_made_look_expired_is_settled_later(world, users, mishaps):
    await crowd(world, users, 2)
    await users.submit("ada", [(2, 0)], bid=CREDIT_A_SECOND)
    await asyncio.sleep(1)
    mishaps.set_head_clock(TWO_YEARS_S)
    await asyncio.sleep(15)
    mishaps.set_head_clock(0)


@story(cores=(1,))
async def test_voucher_from_the_future_does_not_hold_its_funds_until_then(world, users, mishaps):
    mishaps.set_head_clock(TWO_YEARS_S)
    await asyncio.sleep(10)
    await users.submit("ada", [(5, 0)], bid=CREDIT_A_SECOND)
    await asyncio.sleep(1)
    mishaps.reboot("node1", 1, unsynced_s=5)
    mishaps.set_head_clock(0)


@story
async def test_late_copy_of_a_refused_request_for_a_voucher_holds_nothing(world, users, mishaps):
    for micros in (0, 1000):
        request = VoucherRequest("0" * 32, "ada", "host:node1", micros)
        steps = world.session(tokens.BROKER_PRINCIPAL).call(tokens.BANK, routes.VOUCHER, request)
        with pytest.raises(InsufficientFunds):
            await AsyncTransport().run(steps)


@story
async def test_clock_that_jumps_does_not_fail_a_gang_that_is_gathering(world, users, mishaps):
    world.processes["node2"].held = []
    gang = await users.submit("ada", [(1, 0)], nodes=2)
    mishaps.set_head_clock(TWO_YEARS_S)
    await asyncio.sleep(2)
    world.loop.resume(world.processes["node2"])
    assert (await users.wait(gang)).state == "succeeded"


@story
async def test_job_is_not_charged_at_a_cut_off_host_while_it_runs_elsewhere(world, users, mishaps):
    await crowd(world, users, 30)
    job = await users.submit("ada", [(20, 0)], bid=CREDIT_A_SECOND, retries=1, prefer="host=node1")
    await asyncio.sleep(1)
    mishaps.cut_off("node1", 25, ["bank", "broker"])
    assert (await users.wait(job, 60)).state == "succeeded"
    assert [run.exit_code for run in runs_of(world, job)] == [0, 0]


@story(host_timeout_s=600)
async def test_array_keeps_to_its_bid_when_a_host_never_hears_that_its_portion_fell(world, users, mishaps):
    await crowd(world, users, 25)
    await asyncio.sleep(0.1)
    mishaps.cut_off("node2", 1, ["broker"], notice_s=0.1)
    await asyncio.sleep(0.5)
    await users.submit("ada", [(20, 0)], bid=CREDIT_A_SECOND, array="1-2", spread="host")
    await asyncio.sleep(0.2)
    for socket in world.network.links_of(world.processes["node1"]):
        socket.peer.silent = True
    await asyncio.sleep(2)
    mishaps.cut_off("node1", 25, ["broker"], notice_s=0.1)
    await asyncio.sleep(22)


@story(cores=(1,), host_timeout_s=600)
async def test_reboot_does_not_give_a_job_the_budget_that_it_has_spent(world, users, mishaps):
    await users.submit("bob", [(30, 0)], bid=CREDIT_A_SECOND, retries=1)
    await users.submit("ada", [(30, 0)], bid=CREDIT_A_SECOND, budget=12, retries=1)
    await asyncio.sleep(12)
    mishaps.reboot("node1", 1, unsynced_s=10)
    mishaps.cut_off("node1", 6, ["broker"])  # It closes its voucher meanwhile.
    await asyncio.sleep(7)


@story(cores=(1,))
async def test_end_is_shown_only_once_it_is_on_disk(world, users, mishaps):
    job = await users.submit("ada", [(2, 0)], bid=0)
    await asyncio.sleep(1)
    mishaps.stop_redis(4)
    waiting = asyncio.ensure_future(users.wait(job))
    await asyncio.sleep(2)
    world.processes["broker"].kill()
    mishaps.reboot("node1", 1, unsynced_s=1.5)
    await waiting


@story
async def test_transfer_whose_reply_was_lost_is_not_reported_as_refused(world, users, mishaps):
    def lose_reply(mishap, weight=1):
        if mishap == "reply dropped" and world.stored("bank", "once").get(b"ada/t1") and not lost:
            lost.append(mishaps.set_head_clock(TWO_YEARS_S, users_follow=False))
            return True
        return False

    lost, world.network.befalls = [], lose_reply
    await users.transfer("ada", "bob", 1)
    mishaps.set_head_clock(0)
    assert world.evidence.transfers[0].answer == "unknown"


@story
async def test_job_that_is_stored_but_cannot_be_read_back_is_not_reported_as_refused(world, users, mishaps):
    failed = await users.submit("ada", [(0.1, 1)])
    await users.wait(failed)
    world.network.befalls = lambda mishap, weight=1: (
        mishap == "Redis command dropped"
        and world.stored("broker", "last_id") == b"2"
        and world.loop.now < 10
    )
    assert (await users.submit("ada", [(1, 0)], after=[failed])).answer != "refused"
    await asyncio.sleep(10)


@story(cores=(1,))
async def test_job_waits_for_a_full_disk_rather_than_failing(world, users, mishaps):
    mishaps.fill_disk("node1", 3)
    job = await users.submit("ada", [(1, 0)], mem_bytes=GIB)
    assert (await users.wait(job)).state == "succeeded"


@story
async def test_gang_without_retries_is_not_started_again_when_a_disk_fills_under_it(world, users, mishaps):
    def fill_at_the_last_moment(socket, data):
        if b"Assign" in data and socket.peer.process.name == "node2":
            mishaps.fill_disk("node2", 1)

    world.network.on_frame = fill_at_the_last_moment
    info = await users.wait(await users.submit("ada", [(1, 0)], nodes=2))
    assert (info.state, info.reason) == ("failed", "launch_failed")


@story
async def test_steered_hold_on_an_idle_cluster_bids_the_going_price(world, users, mishaps):
    keep_down(world, "broker", 0.1)
    going = msgspec.msgpack.encode(GoingPrices(memory_micros=50e6))
    world.database.data.run("SET", f"tycoon:{CLUSTER}:broker:going_prices", going)
    await asyncio.sleep(3)
    job = await users.submit("ada", [(1, 0)], bid=CREDIT_A_SECOND, share=0.5, mem_bytes=GIB)
    assert (await users.wait(job)).state == "succeeded"


def restore(world, backup):
    """The bank keeps its books, so that the audit can go on."""
    keep_down(world, "broker", 0.1)
    keys = world.database.data.keys
    for key in [key for key in keys if b":broker:" in key]:
        del keys[key]
    keys.update((key, value) for key, value in backup.items() if b":broker:" in key)


def forget(world, job):
    """It came after the backup, so it is rightly lost, provided that its process is stopped."""
    assert all(run.ended_s for run in runs_of(world, job))
    world.evidence.submissions.remove(job)


@story(cores=(1,))
async def test_restored_broker_does_not_reuse_an_id_that_a_host_reports(world, users, mishaps):
    backup = copy.deepcopy(world.database.data.keys)
    lost = await users.submit("bob", [(1000, 0)])
    await asyncio.sleep(1)
    restore(world, backup)
    await asyncio.sleep(3)
    keep_down(world, "broker", 0.1)
    await asyncio.sleep(1)
    assert (await users.submit("ada", [(1, 0)])).id > lost.id
    forget(world, lost)


@pytest.mark.parametrize("seconds", [2, 1000], ids=["ended", "running"])
def test_restored_broker_does_not_take_a_strangers_report_for_its_own_attempt(seconds):
    async def test(world, users, mishaps):
        backup = copy.deepcopy(world.database.data.keys)
        lost = await users.submit("bob", [(seconds, 9)])
        await asyncio.sleep(1)
        mishaps.cut_off("node1", 3, ["broker"], notice_s=0.1)
        restore(world, backup)
        await asyncio.sleep(1)
        job = await users.submit("ada", [(1, 0)])
        assert job.id == lost.id
        # Nothing that the broker says on the host's first link arrives.
        world.network.on_frame = deafen
        assert (await users.wait(job)).state == "succeeded"
        forget(world, lost)

    def deafen(socket, data):
        if socket.process.name == "broker" and not deafened:
            deafened.append(socket)
            socket.silent = True
            asyncio.get_running_loop().call_later(1, socket.peer.hang_up)

    deafened = []
    story(test, cores=(1,))()


def test_bank_that_has_been_replaced_does_not_call_a_voucher_closed():
    async def test(world, users, mishaps):
        await users.open_accounts([2400] * 3)
        await asyncio.sleep(1)
        old, host = world.leader("bank"), world.session("host:node1")
        old.held, host.urls[tokens.BANK] = [], url_of(old.name)
        await asyncio.sleep(5)
        assert world.leader("bank") is not old
        # It runs on, but what would tell it of its successor has yet to happen.
        overdue, old.held = old.held, None
        claim = key_of("host:node1").sign(Claim("0" * 32, {}, True))
        with pytest.raises(Unavailable):
            await AsyncTransport().run(first_try(host.call(tokens.BANK, routes.CLAIM, claim)))
        old.held = overdue
        world.loop.resume(old)

    def first_try(steps):
        answer = yield next(steps)
        raise error_from(msgspec.json.decode(answer.body, type=Problem))

    assert play(World(0, cores=(1,), host_timeout_s=5, has_standby=True), test).findings == []
