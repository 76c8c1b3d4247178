"""Runs one service in the foreground, in the home, on listening sockets that it inherits."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any

import uvloop

from tycoon.home import Home
from tycoon_cli.cluster import network, processes, settings
from tycoon_core import __version__
from tycoon_core.errors import NotFound, TycoonError
from tycoon_core.service import logs
from tycoon_core.service.tasks import Supervisor
from tycoon_core.tls import Credentials

if TYPE_CHECKING:
    from tycoon_core.service.listening import Listener

_MODULES = {
    "bank": "tycoon_bank.service",
    "broker": "tycoon_broker.service",
    "agent": "tycoon_hostagent.service",
}
_HOME_CHECK_S = 2
_LOG_CHECK_S = 60
_NEW_OBJECTS = 10_000
_ROUNDS_OF_OLDER = 2, 300


def _load(name: str) -> None:
    """Import one service, and spare the garbage collector all later visits to its code."""
    # aiohttp would read the system's CAs, which takes 2 MiB, and a service trusts only the cluster's own.
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    if given is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = given
    importlib.import_module(_MODULES[name])
    gc.freeze()


def _credentials(local: settings.Settings, name: str) -> Credentials | None:
    """A head certifies its own services at each start, so their certificates follow its addresses."""
    if not local.listen:
        return None
    if local.joined:
        return local.joined.credentials
    from tycoon_core import certificates

    assert local.authority
    key, addresses = certificates.new_key(), network.aliases(local.listen, local.address)
    certificate = certificates.certify(
        local.authority, local.audience(name), certificates.public_half(key), addresses
    )
    return Credentials(certificate, key)


def _service(name: str, sockets: list[socket.socket], tasks: Supervisor) -> Coroutine[Any, Any, None]:
    from tycoon_core.service.listening import Listener

    home = Home(".")
    local = settings.require(home)
    credentials = _credentials(local, name)
    if name == "agent":
        return _agent(home, local, Listener(sockets, credentials, _published_ca(local)), tasks)
    from tycoon_cli.cluster import head

    @contextlib.contextmanager
    def listen() -> Iterator[Listener]:
        """On copies, so that the ports stay this process's while it changes between its roles."""
        with contextlib.ExitStack() as stack:
            copies = [stack.enter_context(each.dup()) for each in sockets]
            yield Listener(copies, credentials, _published_ca(local))

    return head.run(home, local, name, listen)


def _published_ca(local: settings.Settings) -> str | None:
    return local.ca if local.listen and not local.joined else None


def _agent(
    home: Home, local: settings.Settings, listener: "Listener", tasks: Supervisor
) -> Coroutine[Any, Any, None]:
    from tycoon_hostagent import parts
    from tycoon_hostagent import service as agent

    # The setting is remembered, so a restart from another shell or by systemd sells the same cards.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if local.gpu_mask is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = local.gpu_mask
    config = parts.AgentConfig(
        cluster=local.cluster,
        name=local.host,
        key=local.key("agent"),
        bank_key=local.joined.bank_key if local.joined else local.key("bank").public,
        folder=home.path / "agent",
        url=local.public_url("agent"),
        broker_url=local.url("broker"),
        bank_url=local.url("bank"),
        cores=local.cpus,
        driver=local.driver,
        labels=local.labels,
        bounds=local.bounds,
        ca=local.ca,
        dedicated=local.dedicated,
        allowed=tuple(local.allowed),
        mem_bytes=local.mem_bytes,
    )
    return agent.serve(config, listener, tasks)


async def _end_with_home() -> None:
    """Once the home is deleted, no command can find these processes to stop them."""
    home = Home(".")
    redis_pid = processes.pid_of(home, "redis")
    redis = os.pidfd_open(redis_pid) if redis_pid else None
    while os.path.exists(settings.FILE_NAME):
        await asyncio.sleep(_HOME_CHECK_S)
    if redis is not None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(redis, signal.SIGKILL)
    raise NotFound(f"The home {home.path} has been deleted.")


async def _trim_redis_log() -> None:
    while True:
        await asyncio.sleep(_LOG_CHECK_S)
        logs.trim(processes.log_path(Home("."), "redis"))


async def _run(name: str, sockets: list[socket.socket]) -> None:
    tasks, main = Supervisor(), asyncio.current_task()
    assert main
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main.cancel)
    tasks.start(_end_with_home())
    if name == "broker":
        tasks.start(_trim_redis_log())
    logs.event("started", f"The {name} starts.", version=__version__, pid=os.getpid())
    with contextlib.suppress(asyncio.CancelledError):
        await tasks.watch(_service(name, sockets, tasks))
    logs.event("stopped", f"The {name} was told to stop.")


if __name__ == "__main__":
    logs.begin(sys.argv[1], processes.log_path(Home("."), sys.argv[1]))
    if sys.argv[1] != "agent":  # It raises its own, once it has noted the limit for its jobs.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Calls that are under way together hold more than the usual 700 objects, and none of them is garbage.
    # A full collection stops a broker with 100,000 jobs for seconds, and finds next to nothing.
    gc.set_threshold(_NEW_OBJECTS, *_ROUNDS_OF_OLDER)
    _load(sys.argv[1])
    try:
        uvloop.run(_run(sys.argv[1], [socket.socket(fileno=int(word)) for word in sys.argv[2:]]))
    except TycoonError as refusal:
        logs.event("gave_up", str(refusal), logging.CRITICAL, code=refusal.code)
        sys.exit(1)
    finally:
        gc.freeze()  # A process about to exit need not look for garbage.
