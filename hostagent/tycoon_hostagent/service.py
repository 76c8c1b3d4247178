"""Runs the agent: hands the keeper's and the broker's messages to the jobs, and serves the host's routes."""

import asyncio
import contextlib
import logging
import time
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp

from tycoon.async_transport import tls_options
from tycoon_core import routes, tokens
from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.service.channel import HEARTBEAT_S, MAX_FRAME_BYTES, Channel
from tycoon_core.service.listening import Listener
from tycoon_core.service.tasks import Supervisor
from tycoon_hostagent.host_routes import HostRoutes
from tycoon_hostagent.jobs import Jobs
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.parts import AgentConfig, Parts

log = logging.getLogger(__name__)
_LONGEST_PAUSE_S = 1
_LONGEST_REFUSED_PAUSE_S = 15
_LAST_CLAIMS_S = 2
_CONDITION_S = 0.5


async def serve(config: AgentConfig, listener: Listener, tasks: Supervisor) -> None:
    agent = Agent(config, tasks)
    try:
        await agent.run(listener)
    finally:
        await tasks.end_all()
        await agent.close()


class Agent:
    def __init__(self, config: AgentConfig, tasks: Supervisor) -> None:
        self._config = config
        self._tasks = tasks
        self._channel: Channel | None = None
        self._link_trouble: str | None = None
        self._condition = link.Condition()
        self._has_keeper = asyncio.Event()
        self._parts = Parts(config, self._send)
        self._jobs = Jobs(self._parts, tasks, self._send)

    async def run(self, listener: Listener) -> None:
        self._tasks.start(self._follow_keeper())
        await self._has_keeper.wait()
        self._tasks.start(self._jobs.floor.run())
        self._tasks.start(self._parts.cashier.run())
        self._tasks.start(self._parts.holdings.gpus.run(self._offer_afresh))
        await self._parts.holdings.gpus.first_look()
        self._tasks.start(self._report_condition())
        self._tasks.start(self._follow_broker())
        await HostRoutes(self._config.name, self._parts, self._jobs).api().serve(listener)

    async def close(self) -> None:
        parts = self._parts
        await self._jobs.close()
        parts.driver.close()
        busy = {job.state.terms.owner for job in self._jobs.unfinished()}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(parts.cashier.close(busy), _LAST_CLAIMS_S)
        await parts.transport.close()
        parts.state.close()

    def _send(self, message: link.FromHost) -> None:
        """Without a broker the message is dropped: the next Hello says all that matters."""
        if self._channel:
            self._channel.send(message)

    def _offer_afresh(self) -> None:
        """Only a Hello carries an offer. The old link must not hear of cards that its offer lacks."""
        self._parts.update_cards()
        if self._channel:
            self._channel.close()
            self._channel = None

    def _present_condition(self) -> link.Condition:
        holdings, arrears = self._parts.holdings, self._parts.cashier.arrears_micros()
        return link.Condition(holdings.gpus.states(), arrears, holdings.memory.lacking_bytes)

    async def _report_condition(self) -> None:
        while True:
            await asyncio.sleep(_CONDITION_S)
            if (condition := self._present_condition()) != self._condition:
                self._condition = condition
                self._send(condition)

    async def _follow_keeper(self) -> None:
        async for message in self._parts.keeper.messages():
            match message:
                case protocol.Fate():
                    self._jobs.on_fate(message)
                case protocol.Wrote():
                    self._jobs.on_wrote(message.job)
                case protocol.Inventory():
                    self._jobs.on_inventory(message)
                    self._has_keeper.set()

    async def _follow_broker(self) -> None:
        session, pause_s = self._parts.session, 0.01
        url, peer = session.locate(tokens.BROKER)
        while True:
            longest_pause_s = _LONGEST_PAUSE_S
            try:
                async with self._parts.transport.http.ws_connect(
                    url + routes.LINK_PATH,
                    headers=session.authorization(tokens.BROKER),
                    protocols=[link.PROTOCOL],
                    heartbeat=HEARTBEAT_S,
                    max_msg_size=MAX_FRAME_BYTES,
                    **tls_options(peer),
                ) as websocket:
                    self._note_link(None)
                    self._channel, pause_s = Channel(websocket, link.FromBroker), 0.01
                    reports = self._jobs.reports(list(self._jobs.known.values()))
                    self._condition = self._present_condition()
                    self._send(link.Hello(self._parts.offer, reports, self._condition))
                    await self._channel.run(self._receive)
            except aiohttp.WSServerHandshakeError as refusal:
                # A clock that is far off makes tokens that look expired; the refusal tells the time.
                if refusal.headers and "Date" in refusal.headers:
                    self._set_clock(parsedate_to_datetime(refusal.headers["Date"]).timestamp())
                self._note_link(f"it refused with status {refusal.status}. {await self._ask_why()}".strip())
                if refusal.status == HTTPStatus.UNAUTHORIZED:
                    longest_pause_s = _LONGEST_REFUSED_PAUSE_S
            except (aiohttp.ClientError, TimeoutError) as error:
                self._note_link(str(error) or "timed out")
            self._channel = None
            self._jobs.on_link_lost()
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, longest_pause_s)

    async def _ask_why(self) -> str:
        """aiohttp drops the body of a refused handshake, but a plain call is refused for the same reason."""
        try:
            await self._parts.transport.run(self._parts.session.call(tokens.BROKER, routes.HOSTS))
        except TycoonError as refusal:
            if refusal.code == "revoked":  # The broker has given its jobs up, and nobody else can stop them.
                for job in self._jobs.unfinished():
                    self._jobs.on_stop(job.state.terms.key)
            return str(refusal)
        return ""

    def _note_link(self, trouble: str | None) -> None:
        """Only changes are logged, since an outage may last for days."""
        if trouble == self._link_trouble:
            return
        self._link_trouble = trouble
        if trouble:
            log.warning("No link to the broker: %s", trouble)
        else:
            log.info("The link to the broker is back.")

    def _set_clock(self, cluster_now: float) -> None:
        parts = self._parts
        parts.session.clock_skew_s = parts.host.clock_skew_s = cluster_now - time.time()
        parts.state.touch(parts.host)

    def _receive(self, message: link.FromBroker) -> None:
        match message:
            case link.Assign():
                self._jobs.on_assign(message)
            case link.Amend():
                self._jobs.on_amend(message)
            case link.Allow():
                self._jobs.on_allow(message)
            case link.Stop():
                self._jobs.on_stop(message.key, message.grace_s)
            case link.Guarantee():
                self._jobs.on_guarantee(message)
            case link.Rent():
                self._jobs.on_rent(message)
            case link.Probe():
                self._tasks.start(self._jobs.on_probe(message))
            case link.Forget():
                self._jobs.on_forget(message.key)
            case link.Funds():
                self._parts.cashier.on_funds(message)
                self._jobs.floor.clear()
            case link.Clock():
                self._set_clock(message.now)
            case link.HostAddresses():
                self._parts.host.peers = message.urls
                self._parts.state.save(self._parts.host)
            case link.Members():
                self._parts.host.members = {member.name: member for member in message.members}
                self._parts.state.save(self._parts.host)
