"""Dask's scheduler and worker, closed to strangers."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from typing import Any

import msgspec
from distributed import Scheduler, Security, Worker

from tycoon.workers import route_to, take_briefing
from tycoon_core.tls import Credentials

_CONNECT_S = 60


class Briefing(msgspec.Struct):
    scheduler: str
    credentials: Credentials
    options: dict[str, Any]


def make_security(credentials: Credentials) -> Security:
    roles = ("client", "scheduler", "worker")
    return Security(
        require_encryption=True,
        tls_ca_file=credentials.certificate,
        **{f"tls_{role}_cert": credentials.certificate for role in roles},
        **{f"tls_{role}_key": credentials.private_key for role in roles},
    )


class _WithoutPages:
    """Even with no dashboard, Dask serves logs, stacks and task names over HTTP to whoever asks."""

    def start_http_server(self, *_: object, **__: object) -> None:
        pass


class PrivateScheduler(_WithoutPages, Scheduler):  # type: ignore[misc]
    pass


class PrivateWorker(_WithoutPages, Worker):  # type: ignore[misc]
    pass


def in_url(address: str) -> str:
    return f"[{address}]" if ":" in address else address


def _address_facing(scheduler: str) -> str:
    try:
        return route_to(scheduler)[0]
    except OSError as error:
        sys.exit(f"The worker cannot reach its scheduler at {scheduler} ({error}).")


async def _work(briefing: Briefing, folder: str) -> None:
    options = {"local_directory": folder, "death_timeout": _CONNECT_S, **briefing.options}
    if not options.keys() & {"host", "interface"}:  # Dask would listen on every address.
        options["host"] = in_url(_address_facing(briefing.scheduler))
    security = make_security(briefing.credentials)
    async with PrivateWorker(briefing.scheduler, security=security, **options) as worker:
        # Leaving in good order spares its tasks the blame for a worker's death, and removes its folder.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.loop.add_callback, worker.close)
        await worker.finished()


def run_worker() -> None:
    briefing = take_briefing(Briefing)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="tycoon-dask-") as folder:  # Spilled data is private there.
        try:
            asyncio.run(_work(briefing, folder))
        except TimeoutError:
            sys.exit(f"The worker cannot reach its scheduler at {briefing.scheduler}.")
    sys.stdout.flush()
    os._exit(0)  # Python would wait for the threads of tasks that nobody wants any more.
