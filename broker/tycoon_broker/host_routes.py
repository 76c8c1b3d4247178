"""The broker's routes for hosts and their prices, and its own calls to hosts."""

from typing import Any, TypeVar

import msgspec

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_broker import plan_quotes, quotes
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.host_views import host_view
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.plan_cycles import Cycles
from tycoon_broker.roster import Roster
from tycoon_core import permissions, routes, tokens
from tycoon_core.errors import Forbidden, NotFound
from tycoon_core.messages.accounts import PEOPLE
from tycoon_core.messages.advice import QuoteLine, SchedulerCounts
from tycoon_core.messages.hosts import HostChange, HostInfo, PricePoint, PricesQuery
from tycoon_core.messages.inputs import Input, Intake
from tycoon_core.messages.jobs import EndedLogsQuery, OutputPage, OutputQuery
from tycoon_core.messages.specs import Needs, Wants
from tycoon_core.money import to_credits
from tycoon_core.service.web import Api, Call

T = TypeVar("T")


class HostRoutes:
    def __init__(
        self,
        life: Lifecycle,
        roster: Roster,
        dispatcher: Dispatcher,
        session: Session,
        transport: AsyncTransport,
        cycles: Cycles,
    ) -> None:
        self._life, self._store = life, life.records.store
        self._roster = roster
        self._dispatcher = dispatcher
        self._session = session
        self._transport = transport
        self._cycles = cycles

    def add_to(self, api: Api) -> None:
        api.add(routes.HOSTS, self._hosts, (*PEOPLE, "host"))
        api.add(routes.HOST, self._host, (*PEOPLE, "host"))
        api.add(routes.CHANGE_HOST, self._change, ("admin", "host"))
        api.add(routes.HOST_ADDRESSES, self._addresses, PEOPLE)
        api.add(routes.PRICES, self._prices, PEOPLE)
        api.add(routes.QUOTE, self._quote, PEOPLE)
        api.add(routes.QUOTE_REQUEST, self._quote_request, PEOPLE)
        api.add(routes.ARREARS, self._arrears, PEOPLE)
        api.add(routes.SCHEDULER, self._scheduler, PEOPLE)

    async def read_output(self, host: str, job_id: int, query: OutputQuery) -> OutputPage:
        if host not in self._life.books.hosts:
            raise NotFound(f"That output is on {host}, which has left the cluster.", code="unknown_host")
        return await self._ask(host, routes.OUTPUT, query, id=job_id)

    async def read_ended_logs(self, host: str, job_id: int, query: EndedLogsQuery) -> list[OutputPage]:
        return await self._ask(host, routes.ENDED_LOGS, query, id=job_id)

    async def send_input(self, host: str, job_id: int, piece: Input) -> Intake:
        return await self._ask(host, routes.INPUT, piece, id=job_id)

    async def _ask(self, host: str, route: routes.Route[T], query: msgspec.Struct, **path: Any) -> T:
        audience = tokens.host_principal(host)
        self._session.urls[audience] = self._roster.find(host).offer.url
        return await self._transport.run(self._session.call(audience, route, query, **path))

    async def _hosts(self, call: Call, _: None) -> list[HostInfo]:
        self._store.check_writable()  # No host is up for work while jobs cannot be stored.
        now = self._life.clock()
        return [host_view(self._roster, book, now) for _, book in sorted(self._life.books.hosts.items())]

    async def _host(self, call: Call, _: None) -> HostInfo:
        return host_view(self._roster, self._roster.find(call.http.match_info["name"]), self._life.clock())

    async def _change(self, call: Call, change: HostChange) -> HostInfo:
        name = call.http.match_info["name"]
        only_drains = change == HostChange(draining=change.draining, evict=change.evict)
        if call.caller.role == "host" and not (
            call.caller.name == tokens.host_principal(name) and only_drains
        ):
            raise Forbidden("A host may drain itself, and change nothing else.")
        self._store.check_writable()
        self._roster.on_change(name, change)
        info = await self._host(call, None)
        await self._store.commit()
        return info

    async def _addresses(self, call: Call, _: None) -> dict[str, str]:
        return self._life.books.urls

    async def _prices(self, call: Call, query: PricesQuery) -> list[PricePoint]:
        name = call.http.match_info["name"]
        return await self._ask(name, routes.PRICES, query, name=name)

    async def _quote(self, call: Call, needs: Needs) -> list[QuoteLine]:
        return quotes.quote(self._life, self._dispatcher, call.caller.name, needs)

    async def _quote_request(self, call: Call, wants: Wants) -> list[QuoteLine]:
        if wants.request is None:
            lines = await self._quote(call, wants)
        else:
            lines = await plan_quotes.quote(
                self._life, self._dispatcher, self._cycles, call.caller.name, wants
            )
        for line in lines:
            if wants.deadline and line.finish_at:
                line.meets_deadline = line.finish_at <= wants.deadline
        return lines

    async def _arrears(self, call: Call, _: None) -> float:
        permissions.check_may_see_account(call.caller, name := call.http.match_info["name"])
        return to_credits(self._life.books.arrears[name])

    async def _scheduler(self, call: Call, _: None) -> SchedulerCounts:
        return self._life.queue.counts
