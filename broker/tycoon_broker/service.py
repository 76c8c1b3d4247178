"""Puts the broker together and serves it."""

import socket
from typing import NamedTuple

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.dispatcher import Dispatcher
from tycoon_broker.host_links import HostLinks
from tycoon_broker.job_routes import JobRoutes
from tycoon_broker.records import FORMAT, Records
from tycoon_core import routes, tokens
from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.web import Api
from tycoon_core.signing import Key


class BrokerConfig(NamedTuple):
    cluster: str
    key: Key
    redis_url: str
    bank_url: str
    is_new: bool


async def serve(config: BrokerConfig, listener: socket.socket, tasks: Supervisor) -> None:
    session = Session(config.cluster, tokens.BROKER_PRINCIPAL, config.key, {tokens.BANK: config.bank_url})
    store = Store(config.redis_url, config.cluster, tokens.BROKER)
    await store.open(FORMAT, may_be_new=config.is_new)
    tasks.start(store.run())
    records, transport = Records(store), AsyncTransport()
    try:
        directory = DirectoryCopy(session, transport)
        await directory.fetch()
        dispatcher = Dispatcher(
            records, await records.load(), lambda name: directory.standings[name], session.now
        )
        links = HostLinks(dispatcher, directory, session, transport, tasks)
        directory.on_change = links.on_directory
        tasks.start(directory.follow())
        tasks.start(links.keep_time())
        api = Api(tokens.BROKER, config.cluster, directory.authenticate)
        JobRoutes(records, dispatcher, directory, session, transport).add_to(api)
        api.add_raw("GET", routes.LINK_PATH, links.accept, ("host",))
        await api.serve(listener)
    finally:
        await tasks.end_all()
        await transport.close()
