"""The broker's end of each host's WebSocket: what all hosts are told, and the vouchers fetched for them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import cast

import msgspec
from aiohttp import web

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.funding import Funding
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.roster import TIMEOUT_S, Roster
from tycoon_broker.vetting import Vetting
from tycoon_core import routes, tokens
from tycoon_core.errors import Conflict, Forbidden, InsufficientFunds, InvalidInput, NotFound, TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.hosts import Relink
from tycoon_core.messages.settlement import VoucherRequest
from tycoon_core.service.channel import HEARTBEAT_S, MAX_FRAME_BYTES, Channel
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.web import Call

log = logging.getLogger(__name__)
_NEWS_S = 0.5
_CLOCK_S = 10
_TOLD_AT_ONCE = 8
_BYTES_PER_S = 20 << 20
"""Of announcements. Each lists all accounts or all hosts, and goes to all hosts."""
_VOUCHERS_AT_ONCE = 64
"""Each takes a connection to the bank, and after an outage every host asks."""
_SUMMONS_AT_ONCE = 64
_SUMMONS_S = 3


class _Announcement:
    """What every host is to know. It is encoded once for all."""

    def __init__(self, message: msgspec.Struct) -> None:
        self._message, self.encoded = message, msgspec.Raw(msgspec.msgpack.encode(message))

    def update(self, message: msgspec.Struct) -> bool:
        if is_new := message != self._message:
            self._message, self.encoded = message, msgspec.Raw(msgspec.msgpack.encode(message))
        return is_new


class _HostLink:
    """A host is told of a new account before its first job, however far the announcement has got."""

    def __init__(self, channel: Channel, members: _Announcement) -> None:
        self._channel, self._members, self.close = channel, members, channel.close
        self._told: dict[_Announcement, msgspec.Raw] = {}

    def send(self, message: msgspec.Struct) -> None:
        if isinstance(message, link.Assign | link.Probe):
            self.tell(self._members)
        self._channel.send(message)

    def tell(self, news: _Announcement) -> int:
        """Returns the bytes that it took."""
        if self._told.get(news) is news.encoded:
            return 0
        self._told[news] = news.encoded
        self._channel.send(cast(msgspec.Struct, news.encoded))
        return len(news.encoded)


class HostLinks:
    def __init__(
        self,
        life: Lifecycle,
        roster: Roster,
        directory: DirectoryCopy,
        session: Session,
        transport: AsyncTransport,
        tasks: Supervisor,
        heads: Callable[[], str] = str,
    ) -> None:
        self._life = life
        self._roster = roster
        self._directory = directory
        self._session = session
        self._transport = transport
        self._tasks = tasks
        self._heads = heads
        self.vetting, self._funding = Vetting(life), Funding(life)
        self._being_funded: set[tuple[str, str]] = set()
        self._bank_calls = asyncio.Semaphore(_VOUCHERS_AT_ONCE)
        self._open: dict[_HostLink, None] = {}
        self._members = _Announcement(link.Members([]))
        self._addresses = _Announcement(link.HostAddresses(life.books.urls))
        self._has_news = asyncio.Event()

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
        end = _HostLink(channel, self._members)
        try:
            await channel.run(partial(self._receive, host, end))
        except InvalidInput as fault:
            log.warning("The link of %s is closed. %s", host, fault.detail)
        finally:
            self._open.pop(end, None)
            self._roster.on_disconnect(host, end)
        return socket

    def _receive(self, host: str, end: _HostLink, message: link.FromHost) -> None:
        match message := self.vetting.vet(host, message):
            case _ if not self._is_member(host):
                end.close()
            case link.Hello():
                self._open[end] = None
                end.send(link.Clock(self._session.now()))
                end.tell(self._members)
                end.tell(self._addresses)
                self._roster.on_hello(host, message, end)
            case _ if self._life.links.get(host) is not end:
                end.close()
            case link.Reports():
                self._roster.on_reports(host, message)
            case link.Condition():
                self._roster.on_condition(host, message)
            case link.Ready():
                self._roster.on_ready(host, message)
            case link.Declined():
                self._roster.on_declined(host, message)
            case link.FundsWanted() if (host, message.account) not in self._being_funded:
                self._being_funded.add((host, message.account))
                self._tasks.start(self._fund(host, message, end))

    def on_members(self) -> None:
        for host in [host for host in self._life.books.hosts if not self._is_member(host)]:
            self._roster.on_revoked(host)
        # By name, since a bank that has restarted may list the same members in another order.
        people = [member for _, member in sorted(self._directory.members.items()) if member.role != "host"]
        if self._members.update(link.Members(people)):
            self._has_news.set()

    async def announce(self) -> None:
        """Addresses not at each join, or hosts that all join at once would each be told of each."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _NEWS_S)
            addresses = link.HostAddresses(self._life.books.urls, self._heads())
            if self._addresses.update(addresses) or self._has_news.is_set():
                self._has_news.clear()
                await self._to_all(lambda end: end.tell(self._members) + end.tell(self._addresses))

    async def tell_time(self) -> None:
        """Hearing the time renews a host's leases."""
        while True:
            await asyncio.sleep(max(_NEWS_S, min(_CLOCK_S, (self._life.lease_s or TIMEOUT_S) / 4)))
            await self._to_all(lambda end: end.send(link.Clock(self._session.now())))

    async def _to_all(self, tell: Callable[[_HostLink], int | None]) -> None:
        ends = list(self._open)
        for start in range(0, len(ends), _TOLD_AT_ONCE):
            size_bytes = sum(tell(end) or 0 for end in ends[start : start + _TOLD_AT_ONCE])
            await asyncio.sleep(0.001 + size_bytes / _BYTES_PER_S)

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

    async def _fund(self, host: str, wanted: link.FundsWanted, end: _HostLink) -> None:
        micros = self._funding.voucher_micros(
            wanted.account, self._directory.standings.get(wanted.account), host
        )
        request = VoucherRequest(wanted.voucher, wanted.account, tokens.host_principal(host), micros)
        try:
            async with self._bank_calls:
                voucher = await self._transport.run(self._session.call(tokens.BANK, routes.VOUCHER, request))
            end.send(link.Funds(wanted.account, wanted.voucher, voucher, bank_answered=True))
        except TycoonError as refusal:
            # Only the ledger's own refusal shows that no earlier try has had funds held under this id.
            is_final = isinstance(refusal, InsufficientFunds | NotFound | Forbidden | Conflict)
            end.send(link.Funds(wanted.account, wanted.voucher, None, is_final))
        finally:
            self._being_funded.remove((host, wanted.account))
