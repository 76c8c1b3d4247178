"""The life of a bank's or a broker's process: stand by, lead, and when deposed begin again from Redis."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from tycoon.home import Home
from tycoon_cli.cluster import redis_server, settings
from tycoon_cli.cluster.settings import Settings
from tycoon_core import heads
from tycoon_core.errors import Unavailable
from tycoon_core.messages.accounts import Member
from tycoon_core.service import logs, standby
from tycoon_core.service.leadership import Seat
from tycoon_core.service.listening import Listener
from tycoon_core.service.monitor import Monitor, head_checks
from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Supervisor
from tycoon_core.service.used_keys import LEAST_KEEP_S
from tycoon_core.service.vault import Deposed, Vault
from tycoon_core.tokens import BANK, BROKER, BROKER_PRINCIPAL

_SILENT_START_S = 0.5
"""A lone process leads well within this, so its first callers wait rather than being turned away."""
Listen = Callable[[], contextlib.AbstractContextManager[Listener]]


class _Service(NamedTuple):
    name: str
    format: int
    serve: Callable[[Store, Listener, Supervisor, Seat], Coroutine[Any, Any, None]]


def _bank(local: Settings) -> _Service:
    """Each service is imported only by its own process."""
    from tycoon_bank import journal, service
    from tycoon_bank.admission import Entrance

    founders = [
        Member(local.admin, "admin", local.admin_key, local.admin),
        Member(BROKER_PRINCIPAL, "broker", local.key(BROKER).public),
        Member(local.audience("agent"), "host", local.key("agent").public),
    ]
    entrance = Entrance(local.cluster, local.public_urls(), local.authority if local.listen else None)
    config = service.BankConfig(local.cluster, local.key(BANK), founders, entrance, local.bounds)
    return _Service(
        BANK, journal.FORMAT, lambda store, listener, tasks, _: service.serve(config, store, listener, tasks)
    )


def _broker(local: Settings) -> _Service:
    from tycoon_broker import records, service

    config = service.BrokerConfig(
        cluster=local.cluster,
        key=local.key(BROKER),
        urls=local.urls(),
        bounds=local.bounds,
        ca=local.ca,
        host_timeout_s=local.host_timeout_s,
    )
    return _Service(BROKER, records.FORMAT, lambda *parts: service.serve(config, *parts))


async def run(home: Home, local: Settings, name: str, listen: Listen) -> None:
    service = (_bank if name == BANK else _broker)(local)
    url = local.redis_url or f"unix:///proc/self/cwd/{settings.REDIS_SOCKET}"
    folder = None if local.redis_url else redis_server.folder(home)
    urls = {each: local.public_url(each) for each in heads.SERVICES}
    while True:
        vault, tasks = Vault(url, local.cluster, name, folder), Supervisor()
        if folder and name == BROKER:
            tasks.start(redis_server.revive_after_full_disk(home, vault))
        try:
            seat = Seat(vault, name, urls, is_first_head=not local.standby)
            await tasks.watch(_serve_a_term(service, local, vault, seat, listen, tasks))
        except Deposed as cause:
            logs.event("deposed", f"{cause} This process stands by.", logging.WARNING)
        except Unavailable as cause:  # Redis went while the service was loading.
            logs.event("redis_lost", f"{cause.detail} This process begins again.", logging.WARNING)
        finally:
            await vault.close()


async def _serve_a_term(
    service: _Service, local: Settings, vault: Vault, seat: Seat, listen: Listen, tasks: Supervisor
) -> None:
    def check_writable() -> None:
        vault.check_room()
        if (excuse := seat.excuse()).code not in (heads.STANDBY, heads.TAKING_OVER):
            raise excuse

    async def turn_away() -> None:
        await asyncio.sleep(_SILENT_START_S)
        monitor = Monitor(service.name)
        monitor.checks.append(lambda: head_checks(check_writable, leads=False))
        with listen() as listener:
            await standby.refuse_all(seat, listener, monitor)

    async def take_seat() -> None:
        await vault.open(service.format, may_be_new=local.is_new)
        local.is_new = False  # From now on, an empty Redis means lost data.
        tasks.start(seat.listen())
        await seat.take()

    waiting = Supervisor()
    waiting.start(turn_away())
    await waiting.watch(take_seat())
    with listen() as listener:
        seat.tell(listener.headers)
        keep_s = local.bounds.keep_records_s
        await service.serve(Store(vault, keep_s and max(keep_s, LEAST_KEEP_S)), listener, tasks, seat)
