"""Turns at a service and its pool of connections, on a clock that the tests move."""

import asyncio

import msgspec
import pytest

from tycoon.session import Pause, Response, Session
from tycoon_core import routes
from tycoon_core.errors import TooMany
from tycoon_core.service import connections, turns
from tycoon_core.service.connections import Connection, Pool
from tycoon_core.signing import Key

MIB = 1 << 20


class Clock:
    def __init__(self):
        self.now, self.pauses = 100.0, []

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    def call_later(loop, seconds, *call):
        clock.pauses.append(seconds)
        clock.now += seconds
        loop.call_soon(*call)

    monkeypatch.setattr(turns, "perf_counter", clock)
    monkeypatch.setattr(connections, "monotonic", clock)
    monkeypatch.setattr(asyncio.BaseEventLoop, "call_later", call_later)
    return clock


def served(clock, callers, cost_s):
    """The order in which calls that arrive together are run."""
    order = []

    async def call(shared, number, name):
        async def work():
            clock.now += cost_s
            order.append((name, number))

        await shared.take(name, work)

    async def run():
        shared = turns.Turns(10_000)
        await asyncio.gather(*(call(shared, *each) for each in enumerate(callers)))

    asyncio.run(run())
    return order


@pytest.mark.parametrize(("cost_s", "most_ahead"), [(0, 16), (0.1, 1)])
def test_call_behind_a_flood_is_run_among_the_first(clock, cost_s, most_ahead):
    order = served(clock, ["flood"] * 1000 + ["other"], cost_s)
    assert order.index(("other", 1000)) == most_ahead
    assert [number for name, number in order if name == "flood"] == list(range(1000))


def test_account_rests_a_quarter_of_the_time_in_company_and_little_alone(clock):
    served(clock, ["flood"] * 100, 0.06)
    assert clock.pauses[0] == pytest.approx(0.02)
    assert clock.pauses[-1] == pytest.approx(0.0025)


def test_costly_route_takes_one_call_of_an_account_at_a_time_and_a_cancelled_call_frees_its_place(clock):
    async def run():
        shared, begun = turns.Turns(10), []

        async def audit(name):
            begun.append(name)
            await asyncio.Event().wait()

        calls = [
            asyncio.create_task(shared.take(name, lambda name=name: audit(name), routes.AUDIT))
            for name in ("alice", "alice", "bob")
        ]
        await asyncio.sleep(0)
        assert begun == ["alice", "bob"]
        calls[0].cancel()
        for _ in range(3):
            await asyncio.sleep(0)
        assert (begun, calls[0].cancelled()) == (["alice", "bob", "alice"], True)

    asyncio.run(run())


def test_library_repeats_a_call_that_was_one_too_many():
    steps = Session("c", "ada", Key.generate(), {"bank": "http://127.0.0.1:1"}).call("bank", routes.OWNERS)
    first = next(steps)
    assert isinstance(steps.send(Response(429, msgspec.json.encode(TooMany("Wait.").problem()))), Pause)
    assert steps.send(None).path == first.path


def connect(pool, dropped, holder, label, size_bytes=0):
    connection = Connection(pool, asyncio.Protocol(), lambda: dropped.append(label))
    pool.add(connection)
    connection.belongs_to(holder)
    connection.buffers(size_bytes)
    return connection


def test_full_pool_drops_the_least_used_connection_of_whoever_has_most():
    pool, dropped = Pool(4), []
    connect(pool, dropped, "bob", "bob")
    first, *_ = [connect(pool, dropped, "alice", f"alice {number}") for number in range(3)]
    first.belongs_to("alice")
    connect(pool, dropped, "carol", "carol").connection_lost(None)
    connect(pool, dropped, "carol", "carol")
    assert dropped == ["alice 1"]


def test_unread_replies_cost_their_own_account_its_connections(clock):
    pool, dropped = Pool(100, 4 * MIB), []
    connect(pool, dropped, "bob", "bob", MIB)
    for number in range(6):
        connect(pool, dropped, "alice", number, MIB)
    assert dropped == [0, 1, 2]


def test_one_reply_of_any_size_displaces_only_those_that_are_long_unread(clock):
    pool, dropped = Pool(100, 4 * MIB), []
    connect(pool, dropped, "bob", "old", MIB)
    clock.now += 60
    connect(pool, dropped, "bob", "new", MIB)
    connect(pool, dropped, "bob", "read", MIB).buffers(0)
    connect(pool, dropped, "alice", "large", 50 * MIB)
    assert dropped == ["old"]
