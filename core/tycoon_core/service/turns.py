"""Fair turns at a service's one thread, in place of a fixed rate of requests.

Each account is charged the time that its calls run. Once it has had a few milliseconds without a break, its
next calls wait in a line of its own, and start a few at a time with everyone else's in between.
"""

import asyncio
import math
import types
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Generator
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from tycoon_core import routes
from tycoon_core.errors import TooMany
from tycoon_core.service.connections import STRANGERS

T = TypeVar("T")
MAX_ACCOUNT_BODIES_BYTES = 64 << 20
MAX_BODIES_BYTES = 192 << 20
_SMALL_BODY_BYTES = 4096
"""Bids and the like pass however many bytes are under way."""
_SPARE_CHANGES = 64
"""An account whose calls all wait for jobs can still bid and cancel."""
_BREAK = 1 / 3
"""For each second that an account has run, while others call too."""
_LONE_BREAK = 1 / 24
_SHORTEST_BREAK_S = 0.0005
_LONGEST_BREAK_S = 1
_COMPANY_S = 1
_SMALL_REPLY_BYTES = 64 << 10
_BYTE_S = 3e-9
_IN_A_ROW = 16
"""Of calls whose handlers cost next to nothing beside their HTTP."""
_ROUND = 2
"""Of waiting calls, while others call too. Each of theirs takes some ten turns of the loop."""
_PAGES_AT_ONCE = 4
_AT_ONCE: dict[routes.Route[Any] | None, int] = {
    **dict.fromkeys((routes.AUDIT, routes.USAGE, routes.QUOTE_REQUEST, routes.RERUN), 1),
    **dict.fromkeys((routes.JOBS, routes.TASKS, routes.STATEMENT, routes.PRICES, routes.TRANSFER_MANY), 2),
}
"""These do their work after a wait or under a shared lock, so a turn alone would let too many begin."""


class _Account:
    def __init__(self, most_calls: float) -> None:
        self.most_calls = most_calls
        self.calls = self.body_bytes = self.in_a_row = 0
        self.rested_at = 0.0
        """When the breaks that it has earned would be over."""
        self.line: OrderedDict[object, asyncio.Future[None]] = OrderedDict()
        self.has_round = False
        self.pages = asyncio.Semaphore(_PAGES_AT_ONCE)
        self.places = {route: asyncio.Semaphore(most) for route, most in _AT_ONCE.items()}

    def is_due(self) -> bool:
        """For a break."""
        return self.in_a_row >= _IN_A_ROW or self.rested_at - perf_counter() > _SHORTEST_BREAK_S


class Turns:
    def __init__(self, most_calls: int) -> None:
        """`most_calls` is for one account at one time. Strangers are bounded by their connections."""
        self._accounts = defaultdict(lambda: _Account(most_calls), {STRANGERS: _Account(math.inf)})
        self._body_bytes = 0
        self._last: _Account | None = None
        self._alone_from = 0.0

    async def take(
        self,
        name: str,
        work: Callable[[], Awaitable[T]],
        route: routes.Route[Any] | None = None,
        body_bytes: int = 0,
    ) -> T:
        account = self._accounts[name]
        if account.calls >= account.most_calls or body_bytes > _SMALL_BODY_BYTES:
            self._check_room(account, route, body_bytes)
        if account is not self._last:
            self._last, self._alone_from = account, perf_counter() + _COMPANY_S
        account.calls += 1
        account.body_bytes += body_bytes
        self._body_bytes += body_bytes
        try:
            if (places := account.places.get(route)) is None:
                return await self._run(account, work)
            async with places:
                return await self._run(account, work)
        finally:
            account.calls -= 1
            account.body_bytes -= body_bytes
            self._body_bytes -= body_bytes

    def sent(self, name: str, size_bytes: int) -> None:
        """Much of what a large reply costs is spent outside its handler, and at other services."""
        if size_bytes > _SMALL_REPLY_BYTES:
            account = self._accounts[name]
            account.rested_at = max(account.rested_at, perf_counter()) + size_bytes * _BYTE_S

    async def fetch_page(self, name: str, fetch: Callable[[], Awaitable[T]]) -> T:
        """For output that is there already. What it costs is known only once it has come."""
        async with (account := self._accounts[name]).pages:
            if account.line or account.is_due():
                await self.take_again(name)
            return await fetch()

    async def take_again(self, name: str) -> None:
        """Between the parts of a long reply."""
        await self._wait(account := self._accounts[name])
        account.in_a_row += 1

    def _check_room(self, account: _Account, route: routes.Route[Any] | None, body_bytes: int) -> None:
        if account.calls >= account.most_calls + _SPARE_CHANGES * bool(route and route.method != "GET"):
            raise TooMany(
                f"An account has at most {account.most_calls:,} calls under way here.",
                "Make fewer at once, or try again in a moment.",
                code="too_many_calls",
            )
        for whose, used, most in (
            ("An account's", account.body_bytes, MAX_ACCOUNT_BODIES_BYTES),
            ("Everyone's", self._body_bytes, MAX_BODIES_BYTES),
        ):
            if body_bytes > _SMALL_BODY_BYTES and used + body_bytes > most:
                raise TooMany(
                    f"{whose} requests that are under way have at most {most >> 20} MiB in all.",
                    "Try again in a moment.",
                    code="too_many_bytes",
                )

    async def _wait(self, account: _Account) -> None:
        loop, place = asyncio.get_running_loop(), object()
        if not account.has_round:
            account.has_round = True
            loop.call_soon(self._take_break, account)
        try:
            while True:
                account.line[place] = woken = loop.create_future()
                await woken
                if not (account.in_a_row and account.is_due()):  # Those ahead may have been costly.
                    return
        finally:
            del account.line[place]

    def _take_break(self, account: _Account) -> None:
        account.has_round = bool(account.line)
        if not account.has_round:
            return
        if (owed_s := account.rested_at - (now := perf_counter())) > _SHORTEST_BREAK_S:
            pause_s = min(owed_s * (1 if now < self._alone_from else _LONE_BREAK / _BREAK), _LONGEST_BREAK_S)
            account.rested_at -= owed_s - pause_s
            asyncio.get_running_loop().call_later(pause_s, self._begin_round, account)
        else:
            self._begin_round(account)

    def _begin_round(self, account: _Account) -> None:
        account.in_a_row = 0
        for woken in islice(
            account.line.values(), _ROUND if perf_counter() < self._alone_from else _IN_A_ROW
        ):
            if not woken.done():
                woken.set_result(None)
        asyncio.get_running_loop().call_soon(self._take_break, account)  # Behind the calls just woken.

    @types.coroutine
    def _run(self, account: _Account, work: Callable[[], Awaitable[T]]) -> Generator[Any, Any, T]:
        """As `await work()`, timing each stretch between two of its waits."""
        if account.line or account.is_due():
            yield from self._wait(account).__await__()
        account.in_a_row += 1
        steps = work().__await__()
        resume: Callable[[Any], Any] = steps.send
        answer = None
        while True:
            began = perf_counter()
            try:
                awaited = resume(answer)
            except StopIteration as done:
                result: T = done.value
                return result
            finally:
                account.rested_at = max(account.rested_at, began) + (perf_counter() - began) * (1 + _BREAK)
            try:
                resume, answer = steps.send, (yield awaited)
            except BaseException as error:
                resume, answer = steps.throw, error
