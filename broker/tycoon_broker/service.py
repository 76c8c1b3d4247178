"""Puts the broker together and serves it."""

import asyncio
import time
from typing import NamedTuple

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_broker import dashboard, figures, migration
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.feed import Feed
from tycoon_broker.host_links import HostLinks
from tycoon_broker.host_routes import HostRoutes
from tycoon_broker.input_routes import InputRoutes
from tycoon_broker.job_routes import JobRoutes
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.outputs import Outputs
from tycoon_broker.plan_cycles import Cycles
from tycoon_broker.records import FORMAT, Records
from tycoon_broker.retention import Retention
from tycoon_broker.roster import Roster
from tycoon_broker.rounds import Rounds
from tycoon_broker.team_routes import TeamRoutes
from tycoon_broker.watch_routes import WatchRoutes
from tycoon_core import loopback, routes, tokens
from tycoon_core.bounds import Bounds
from tycoon_core.errors import Unavailable
from tycoon_core.service import standby
from tycoon_core.service.leadership import Seat
from tycoon_core.service.listening import Listener
from tycoon_core.service.monitor import Monitor
from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.web import Api
from tycoon_core.signing import Key

_SILENT_WAIT_S = 2
"""A bank that starts with the broker answers within this, so first callers wait and are not turned away."""
_TAKEOVER_S = 8


class BrokerConfig(NamedTuple):
    """`urls` has the bank and the head's own host, on loopback. `ca` vouches for the other hosts.

    The jobs of a host that has been silent for `host_timeout_s` are given up; None leaves that to the broker.
    """

    cluster: str
    key: Key
    urls: dict[str, str]
    bounds: Bounds
    ca: str | None = None
    host_timeout_s: float | None = None


async def _await_bank(directory: DirectoryCopy, seat: Seat, listener: Listener) -> None:
    """Without the bank's keys, no caller can be told from a stranger."""

    async def turn_away() -> None:
        await asyncio.sleep(_SILENT_WAIT_S)
        if directory.bank_answers:  # It has not failed yet, so a standby may be taking over.
            await asyncio.sleep(_TAKEOVER_S)
        monitor = Monitor(tokens.BROKER)
        monitor.checks.append(lambda: {"bank": False})
        why = Unavailable(
            "The broker has just started, and cannot serve until the bank answers.",
            "See `tycoon status`; `tycoon up` starts what is down.",
        )
        await standby.refuse_all(seat, listener, monitor, why)

    waiting = Supervisor()
    waiting.start(turn_away())
    await waiting.watch(directory.fetch())


async def serve(
    config: BrokerConfig, store: Store, listener: Listener, tasks: Supervisor, seat: Seat
) -> None:
    session = Session(config.cluster, tokens.BROKER_PRINCIPAL, config.key, config.urls, config.ca)
    stored_format = await store.open(FORMAT)
    tasks.start(store.run())
    if stored_format < FORMAT:
        await migration.upgrade(store)
    records = Records(store, config.bounds.keep_records_s)
    transport = AsyncTransport(loopback.Ports(session.own_urls))
    try:
        directory = DirectoryCopy(session, transport)
        await _await_bank(directory, seat, listener)
        await records.load()
        life = Lifecycle(records, lambda name: directory.standings[name], session.now)
        roster = Roster(life, time.monotonic, config.host_timeout_s)
        dispatcher = Dispatcher(life, roster)
        links = HostLinks(life, roster, directory, session, transport, tasks, lambda: seat.heads)
        await links.vetting.load()

        def follow_members() -> None:
            life.quotas.teams.replace(directory.teams, directory.rights)
            links.on_members()
            dispatcher.on_closed(directory.closed)
            life.schedule()

        directory.on_members = follow_members
        follow_members()
        dispatcher.on_standings()
        Rounds(life, dispatcher.upkeep, links, directory).start(tasks)
        for work in (directory.follow(), links.announce(), links.tell_time()):
            tasks.start(work)
        if seat.has_stood_by:
            tasks.start(links.summon(seat.spell_all()))
        tasks.start(Retention(records, session.now).run())
        cycles = Cycles(life)
        tasks.start(cycles.run())
        api = Api(tokens.BROKER, config.cluster, directory.authenticate)
        hosts = HostRoutes(life, roster, dispatcher, session, transport, cycles)
        JobRoutes(life, roster, dispatcher, Outputs(life, hosts), directory).add_to(api)
        InputRoutes(life, hosts.send_input).add_to(api)
        hosts.add_to(api)
        TeamRoutes(life, directory).add_to(api)
        WatchRoutes(life, directory, Feed(life, roster, tasks)).add_to(api)
        dashboard.add_to(api, directory)
        api.add_raw("GET", routes.LINK_PATH, links.accept, ("host",))
        figures.add_to(api.monitor, life, lambda: directory.bank_answers)
        await api.serve(listener)
    finally:
        await tasks.end_all()
        await transport.close()
