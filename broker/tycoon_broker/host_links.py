"""The broker's end of each host's WebSocket, and the vouchers that it fetches for hosts."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable

import msgspec
from aiohttp import web

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_broker import pacing
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.roster import TIMEOUT_S, Roster
from tycoon_broker.vetting import Vetting
from tycoon_core import routes, tokens
from tycoon_core.errors import Conflict, Forbidden, InsufficientFunds, InvalidInput, NotFound, TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.hosts import Relink
from tycoon_core.messages.settlement import VoucherRequest
from tycoon_core.money import MAX_CREDITS, MICROS
from tycoon_core.service.channel import HEARTBEAT_S, MAX_FRAME_BYTES, Channel
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.web import Call

log = logging.getLogger(__name__)
_TICK_S = 0.5
_CLOCK_TICKS = 20
_SAVE_TICKS = 120
_USAGE_TICKS = 600
_SUMMONS_AT_ONCE = 64
_SUMMONS_S = 3


class HostLinks:
    def __init__(
        self,
        life: Lifecycle,
        roster: Roster,
        dispatcher: Dispatcher,
        directory: DirectoryCopy,
        session: Session,
        transport: AsyncTransport,
        tasks: Supervisor,
        heads: Callable[[], str] = str,
    ) -> None:
        self._life = life
        self._roster = roster
        self._dispatcher = dispatcher
        self._directory = directory
        self._session = session
        self._transport = transport
        self._tasks = tasks
        self._heads = heads
        self.vetting = Vetting(life)
        self._funding: set[tuple[str, str]] = set()
        self._announced = link.HostAddresses(life.books.urls)

    async def accept(self, call: Call) -> web.StreamResponse:
        socket = web.WebSocketResponse(
            protocols=[link.PROTOCOL], heartbeat=HEARTBEAT_S, max_msg_size=MAX_FRAME_BYTES, compress=False
        )
        if socket.can_prepare(call.http).protocol != link.PROTOCOL:
            raise InvalidInput(f"This route takes a WebSocket with the protocol {link.PROTOCOL}.")
        await socket.prepare(call.http)
        host, channel = (
            call.caller.name.removeprefix(tokens.host_principal("")),
            Channel(socket, link.FromHost),
        )

        def receive(message: link.FromHost) -> None:
            match message := self.vetting.vet(host, message):
                case _ if not self._is_member(host):
                    channel.close()
                case link.Hello():
                    channel.send(link.Clock(self._session.now()))
                    channel.send(self._members())
                    channel.send(self._announced)
                    self._roster.on_hello(host, message, channel)
                case _ if self._life.links.get(host) is not channel:
                    channel.close()
                case link.Reports():
                    self._roster.on_reports(host, message)
                case link.Condition():
                    self._roster.on_condition(host, message)
                case link.Ready():
                    self._roster.on_ready(host, message)
                case link.Declined():
                    self._roster.on_declined(host, message)
                case link.FundsWanted() if (host, message.account) not in self._funding:
                    self._funding.add((host, message.account))
                    self._tasks.start(self._fund(host, message, channel))

        try:
            await channel.run(receive)
        except InvalidInput as fault:
            log.warning("The link of %s is closed. %s", host, fault.detail)
        finally:
            self._roster.on_disconnect(host, channel)
        return socket

    def on_directory(self, members_changed: bool) -> None:
        if members_changed:
            self._life.quotas.teams.replace(self._directory.teams, self._directory.rights)
            for host in [host for host in self._life.books.hosts if not self._is_member(host)]:
                self._roster.on_revoked(host)
            self._broadcast(self._members())
            self._dispatcher.on_closed(self._directory.closed)
        self._dispatcher.on_standings()

    async def keep_time(self) -> None:
        # Hearing the time renews a host's leases.
        clock_ticks = max(1, min(_CLOCK_TICKS, int((self._life.lease_s or TIMEOUT_S) / 4 / _TICK_S)))
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_S)
            self._dispatcher.on_tick()
            self.vetting.note_tenants()
            # Not at each join, or hosts that all join at once would each be told of each.
            if (addresses := link.HostAddresses(self._life.books.urls, self._heads())) != self._announced:
                self._announced = addresses
                self._broadcast(addresses)
            if not tick % clock_ticks:
                self._broadcast(link.Clock(self._session.now()))
            if not tick % _SAVE_TICKS:
                self._life.records.save_averages()
                self.vetting.forget_tenants()
            if not tick % _USAGE_TICKS:
                self._life.count_usage(self._life.placed.values())

    async def summon(self, heads: str) -> None:
        """After a takeover. A leader that froze or was cut off has left its hosts' links open."""
        hosts = iter(self._life.books.urls.items())

        async def call_in_turn() -> None:
            for host, url in hosts:
                if host not in self._life.links:
                    self._session.urls[audience := tokens.host_principal(host)] = url
                    call = self._session.call(audience, routes.RELINK, Relink(heads), timeout_s=_SUMMONS_S)
                    with contextlib.suppress(TycoonError):  # Its heartbeat will tell it.
                        await self._transport.run(call)

        await asyncio.gather(*(call_in_turn() for _ in range(_SUMMONS_AT_ONCE)))

    def _is_member(self, host: str) -> bool:
        member = self._directory.members.get(tokens.host_principal(host))
        return member is not None and not member.revoked

    def _members(self) -> link.Members:
        return link.Members([member for member in self._directory.members.values() if member.role != "host"])

    def _broadcast(self, message: msgspec.Struct) -> None:
        for channel in self._life.links.values():
            channel.send(message)

    async def _fund(self, host: str, wanted: link.FundsWanted, channel: Channel) -> None:
        """The amount follows the bids that the broker knows of, not what the host says it needs."""
        rates: Counter[str] = Counter()
        for job in self._life.placed.values():
            if job.record.terms.owner == wanted.account:
                for name, at in job.hosts.items():
                    rate = job.record.terms.rate_micros * at.portion
                    rates[name] += sum(
                        math.ceil(max(rate, each.rent_micros)) for each in at.attempts.values()
                    )
        standing = self._directory.standings.get(wanted.account)
        micros = pacing.voucher_micros(standing, rates[host], sum(rates.values())) if standing else 0
        books = self._life.books
        if books.arrears[wanted.account]:  # Income goes to those first.
            owed = {
                name: book.arrears_micros.get(wanted.account, 0)
                for name, book in books.hosts.items()
                if book.up
            }
            micros = micros + owed[host] if owed.get(host) else micros * (not any(owed.values()))
        request = VoucherRequest(
            wanted.voucher, wanted.account, tokens.host_principal(host), min(micros, MAX_CREDITS * MICROS)
        )
        try:
            voucher = await self._transport.run(self._session.call(tokens.BANK, routes.VOUCHER, request))
            channel.send(link.Funds(wanted.account, wanted.voucher, voucher, bank_answered=True))
        except TycoonError as refusal:
            # Only the ledger's own refusal shows that no earlier try has had funds held under this id.
            is_final = isinstance(refusal, InsufficientFunds | NotFound | Forbidden | Conflict)
            channel.send(link.Funds(wanted.account, wanted.voucher, None, is_final))
        finally:
            self._funding.remove((host, wanted.account))
