"""One seed: users work while faults strike, then the faults stop, the cluster settles and is audited."""

import asyncio
import gc
from collections import Counter
from typing import NamedTuple

from faults.auditor import Evidence, Finding, audit
from faults.loop import EPOCH
from faults.mishaps import Mishaps
from faults.users import PEOPLE, Users
from faults.world import World

_STORM_S = 9
_PATIENCE_S = 180
_VOUCHERS_EXPIRE_S = 25 * 3600


class Result(NamedTuple):
    findings: list[Finding]
    faults: Counter[str]
    evidence: Evidence
    seconds: float


def simulate(seed, show=None):
    cores, timeout_s = [(1, 1), (1, 2), (2, 1, 1)][seed % 3], (3, 6)[seed % 2]
    world = World(seed, cores=cores, host_timeout_s=timeout_s, has_standby=seed % 5 == 0, show=show)
    return play(world, _storm)


def play(world, story):
    """`story(world, users, mishaps)` is a coroutine function."""

    async def whole():
        users, mishaps = Users(world), Mishaps(world)
        await story(world, users, mishaps)
        await _settle(world, users, mishaps)

    gc.disable()  # Nothing of a seed is garbage before its end, and looking takes a fifth of the time.
    try:
        world.run(whole())
    finally:
        gc.enable()
    return Result(world.failures + audit(world.evidence), world.faults, world.evidence, world.loop.now)


async def _storm(world, users, mishaps):
    """Each seed has a few kinds of fault only, so that some runs get far and others are hit hard."""
    random = world.plot

    async def act_at(at_s):
        own = world.subplot()
        await asyncio.sleep(at_s)
        await users.act(own)

    await users.open_accounts([2400, random.choice((30, 2400)), random.choice((2, 10))])
    world.network.trouble = random.choice((0, 0.01, 0.05, 0.15))
    world.downtime_s = lambda: world.random.random() ** 3 * 8
    moments = [random.random() ** 1.5 * _STORM_S * 0.6 for _ in range(random.randint(4, 9))]
    # Half of the faults come just as a user acts, which is when most is in flight.
    strikes = [
        random.choice(
            (random.choice(moments) + random.uniform(-0.005, 0.03), random.uniform(0, _STORM_S * 0.7))
        )
        for _ in range(random.randint(2, 8))
    ]
    kinds = random.sample(mishaps.kinds(), random.randint(1, 5))
    work = asyncio.gather(*map(act_at, moments))
    await asyncio.gather(mishaps.strike(kinds, strikes), asyncio.sleep(_STORM_S))
    mishaps.calm()
    await work


async def _settle(world, users, mishaps):
    mishaps.calm()
    world.note("CALM")
    evidence, until, is_funded = world.evidence, world.loop.now + _PATIENCE_S, False
    while world.loop.now < until:
        is_busy = world.stored("broker", "unfinished") or any(map(_processes, world.hosts.values()))
        # An account that is broke may rightly wait, or owe rent, for hours.
        if not is_funded and (is_busy or world.loop.now > until - _PATIENCE_S / 2):
            is_funded = True
            await asyncio.gather(*(users.transfer("root", name, 500) for name in PEOPLE))
        elif not is_busy and not _strays(world):
            if not world.stored("bank", "holds"):
                evidence.listings = await users.listings()
                if not _strays(world):  # An agent that was stalled may only now have seen its link close.
                    break
            if mishaps.orphans_vouchers:
                mishaps.set_head_clock(world.head.wall_s - EPOCH + _VOUCHERS_EXPIRE_S)
                mishaps.orphans_vouchers = False
        await asyncio.sleep(1)
    else:
        evidence.listings = await users.listings()
    evidence.journal = list(world.stored("bank", "journal"))
    evidence.books = {book.decode(): int(micros) for book, micros in world.stored("bank", "books").items()}
    evidence.slack_s = 0.5
    evidence.strays = _strays(world)
    for transfer in evidence.transfers:
        if transfer.answer == "refused" and transfer.key in world.network.doubtful_keys:
            transfer.answer = "unknown"


def _processes(host):
    return [child for child in host.slots.values() if child]


def _strays(world):
    strays = [f"The broker has {name}." for name in ("attempts", "payloads") if world.stored("broker", name)]
    for name, host in world.hosts.items():
        agent = world.processes[name]
        if host.state:
            host.state.commit()  # What an agent forgets leaves its disk only with the next change.
        stored = [f"{kind} {key}" for kind, key in host.disk.rows if kind in ("job", "purse")]
        strays += [f"{name} stores the {each}." for each in stored]
        strays += [f"{name} has the slot of {child.run.name}." for child in _processes(host)]
        strays += [f"The keeper of {name} has {key}." for key in (host.keeper.fates if host.keeper else ())]
        if all(end.closed or end.silent or end.peer.silent for end in world.network.links_of(agent)):
            strays.append(f"{name} has no link to the broker.")
    return strays
