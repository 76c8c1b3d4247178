"""Runs the agent: hands the keeper's and the broker's messages to the jobs, and serves the host's routes."""

import asyncio
import contextlib
import logging
import time

from tycoon_core.messages import link
from tycoon_core.service import logs
from tycoon_core.service.listening import Listener
from tycoon_core.service.monitor import Checks
from tycoon_core.service.tasks import Supervisor
from tycoon_hostagent import disk
from tycoon_hostagent.broker_link import BrokerLink
from tycoon_hostagent.figures import figures
from tycoon_hostagent.host_routes import HostRoutes
from tycoon_hostagent.jobs import Jobs
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.parts import AgentConfig, Parts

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
        self._condition = link.Condition()
        self._has_keeper = asyncio.Event()
        self._has_broker = False
        self._trouble: str | None = None
        self._parts = Parts(config, self._send)
        self._jobs = Jobs(self._parts, tasks, self._send)
        self._link = BrokerLink(self._parts, self._hello, self._receive, self._on_link_lost, self._stop_all)

    async def run(self, listener: Listener) -> None:
        self._tasks.start(self._follow_keeper())
        await self._has_keeper.wait()
        self._tasks.start(self._jobs.floor.run())
        self._tasks.start(self._jobs.enforcer.run())
        self._tasks.start(self._parts.cashier.run())
        self._tasks.start(self._parts.holdings.gpus.run(self._offer_afresh))
        await self._parts.holdings.gpus.first_look()
        self._tasks.start(self._report_condition())
        self._tasks.start(self._link.run())
        api = HostRoutes(self._config.name, self._parts, self._jobs, self._link.move).api()
        api.monitor.checks.append(self._checks)
        api.monitor.figures.append(lambda: figures(self._parts, self._jobs))
        await api.serve(listener)

    def _checks(self) -> Checks:
        has_room = disk.has_room(self._parts.folder / "logs")
        return {"broker": self._has_broker, "keeper": self._parts.keeper.connected, "disk": has_room}

    def _on_link_lost(self) -> None:
        self._has_broker = False
        self._jobs.on_link_lost()

    async def close(self) -> None:
        parts = self._parts
        await self._jobs.close()
        parts.driver.close()
        busy = {job.state.terms.owner for job in self._jobs.roll.unfinished()}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(parts.cashier.close(busy), _LAST_CLAIMS_S)
        await parts.transport.close()
        parts.state.close()

    def _send(self, message: link.FromHost) -> None:
        self._link.send(message)

    def _offer_afresh(self) -> None:
        """Only a Hello carries an offer. The old link must not hear of cards that its offer lacks."""
        self._parts.update_cards()
        self._link.drop()

    def _present_condition(self) -> link.Condition:
        holdings, arrears = self._parts.holdings, self._parts.cashier.arrears_micros()
        if (trouble := self._jobs.roll.trouble()) != self._trouble:
            self._trouble = trouble
            if trouble:
                logs.event("host_troubled", f"This host takes no new job: it is {trouble}.", logging.WARNING)
            else:
                logs.event("host_recovered", "This host takes jobs again.")
        return link.Condition(holdings.gpus.states(), arrears, holdings.memory.lacking_bytes, trouble)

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
                    self._jobs.attendant.on_fate(message)
                case protocol.Wrote():
                    self._jobs.attendant.on_wrote(message.job)
                case protocol.Inventory():
                    self._jobs.attendant.on_inventory(message)
                    self._has_keeper.set()

    def _hello(self) -> link.Hello:
        self._condition = self._present_condition()
        return link.Hello(self._parts.offer, [job.report() for job in self._jobs.roll.all()], self._condition)

    def _stop_all(self) -> None:
        for job in self._jobs.roll.unfinished():
            self._jobs.on_stop(job.key)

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
                self._has_broker = True
                self._parts.host.heard_at = time.monotonic()
                self._link.set_clock(message.now)
            case link.HostAddresses():
                self._parts.host.peers = message.urls
                self._link.learn_heads(message.heads)
                self._parts.cashier.note_hosts(len(message.urls))
                self._parts.state.save(self._parts.host)
            case link.Members():
                self._parts.host.members = {member.name: member for member in message.members}
                self._parts.state.save(self._parts.host)
