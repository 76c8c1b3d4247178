"""The broker's routes for those who watch: events, as a stream or by pages, and an account at a glance."""

import asyncio
import time
from collections.abc import AsyncIterator

import msgspec

from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.feed import Feed
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.team_routes import team_use
from tycoon_core import routes
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.messages.accounts import PEOPLE, Member
from tycoon_core.messages.events import (
    ChangesQuery,
    Cursor,
    EventPage,
    EventsQuery,
    Overview,
    TeamStanding,
    Watch,
)
from tycoon_core.messages.teams import Rights
from tycoon_core.money import HOUR_S, to_credits
from tycoon_core.service.web import Api, Call

_HEARTBEAT_S = 10
_GATHER_S = 0.1
"""Between two looks at the news, so that a busy cluster does not wake each reader for each change."""
_encode = msgspec.json.encode


class WatchRoutes:
    def __init__(self, life: Lifecycle, directory: DirectoryCopy, feed: Feed) -> None:
        self._life, self._directory, self._feed = life, directory, feed

    def add_to(self, api: Api) -> None:
        api.add(routes.EVENTS, self._events, PEOPLE)
        api.add(routes.CHANGES, self._changes, PEOPLE)
        api.add(routes.OVERVIEW, self._overview, PEOPLE)

    async def _next_page(self, call: Call, watch: Watch, cursor: str, wait_s: float) -> EventPage:
        """The first with events, or else the last when the time is up."""
        until = time.monotonic() + wait_s
        while True:
            page = await self._feed.page(await self._reader(call), watch, cursor)
            if page.events or (left_s := until - time.monotonic()) <= 0:
                return page
            cursor = page.cursor
            await asyncio.gather(asyncio.sleep(min(left_s, _GATHER_S)), self._feed.wait(cursor, left_s))

    async def _reader(self, call: Call) -> Member:
        """A watch outlasts its call's admission, but not its token, its key or its role."""
        return await self._directory.authenticate_watcher(call.http.headers["Authorization"].split()[-1])

    async def _changes(self, call: Call, query: ChangesQuery) -> EventPage:
        return await self._next_page(call, query, query.cursor, query.wait_s)

    async def _events(self, call: Call, query: EventsQuery) -> AsyncIterator[bytes]:
        try:
            cursor = msgspec.convert(call.http.headers.get("Last-Event-ID", query.cursor), Cursor)
        except ValueError:
            raise InvalidInput("The Last-Event-ID is not the id of an event.") from None
        # The first page is read before the reply begins, so that a refusal is still an ordinary error.
        first = await self._next_page(call, query, cursor, 0)

        async def chunks(page: EventPage) -> AsyncIterator[bytes]:
            while True:
                lines = (
                    b"event: %b\ndata: %b\n\n" % (each.kind.encode(), _encode(each)) for each in page.events
                )
                yield b"".join(lines) + b"more: true\n" * page.more + b"id: %b\n\n" % page.cursor.encode()
                if not (page.more or query.follow):
                    return
                await asyncio.sleep(0 if page.more else _GATHER_S)
                try:
                    page = await self._next_page(call, query, page.cursor, _HEARTBEAT_S * query.follow)
                except TycoonError as refusal:
                    yield b"event: refusal\ndata: %b\n\n" % _encode(refusal.problem())
                    return

        return chunks(first)

    async def _overview(self, call: Call, _: None) -> Overview:
        life, name = self._life, call.caller.name
        standing, owed = self._directory.standings[name], life.books.arrears[name]
        mine = (job for job in life.placed.values() if job.record.terms.owner == name)
        paying = sum(attempt.status.paying_micros for job in mine for attempt in job.attempts.values())
        income, left = standing.income_micros + standing.extra_micros, max(0, standing.balance_micros - owed)
        submits = self._directory.rights.get(name, Rights()).submits
        return Overview(
            account=name,
            role=call.caller.role,
            balance=to_credits(standing.balance_micros),
            arrears=to_credits(owed),
            income=to_credits(income),
            paying=to_credits(paying),
            lasts_s=left / (paying - income) * HOUR_S if paying > income else None,
            age_s=round(self._directory.age_s, 1),
            teams=[
                TeamStanding(team, team_use(life, team), team.name in submits)
                for team in life.quotas.teams.by_name.values()
            ],
        )
