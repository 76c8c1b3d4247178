"""Finds or fetches a Redis server, and says how to run it so that no acknowledged write is lost."""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from tycoon.home import Home, xdg_folder
from tycoon_cli import status_line
from tycoon_cli.cluster import processes
from tycoon_cli.cluster.settings import REDIS_SOCKET, Settings
from tycoon_core import disks
from tycoon_core.errors import Unavailable
from tycoon_core.files import make_private_folder

if TYPE_CHECKING:
    from tycoon_core.service.redis_urls import Server
    from tycoon_core.service.vault import Vault

T = TypeVar("T")
_START_POLL_S = 0.01
_DISK_CHECK_S = 0.5


def _cached() -> Path:
    return xdg_folder("XDG_CACHE_HOME", "~/.cache") / "redis" / "bin" / "redis-server"


def find() -> str | None:
    return shutil.which("redis-server") or shutil.which(_cached())


def obtain() -> str:
    if program := find():
        return program
    import rattler  # Large, and needed once.

    async def install(into: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            ["redis-server >=7"],
            gateway=rattler.Gateway(cache_dir=into / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, into / "redis", cache_dir=into / "packages", show_progress=False)

    target = _cached().parent.parent
    print(f"No redis-server on PATH. Fetching conda-forge's build into {target} (once) ...", file=sys.stderr)
    status_line.say("Fetching Redis")
    # Unpacked aside and renamed, so that an interrupted fetch leaves nothing half there.
    with tempfile.TemporaryDirectory(dir=make_private_folder(target.parent)) as draft:
        try:
            asyncio.run(install(Path(draft)))
        except Exception as error:  # rattler's errors share no base class.
            raise Unavailable(
                f"Could not fetch Redis: {error}", "Install redis-server, or pass --redis URL."
            ) from None
        if not target.exists():
            os.rename(Path(draft, "redis"), target)
    status_line.say("Starting the services")
    return str(_cached())


def folder(home: Home) -> Path:
    return (home.path / REDIS_SOCKET).parent


def command(home: Home) -> list[str]:
    """No TCP port: only processes that can enter the home reach this server."""
    options = {
        "dir": str(make_private_folder(folder(home))),
        "port": "0",
        "unixsocket": os.path.basename(REDIS_SOCKET),
        "unixsocketperm": "600",
        "appendonly": "yes",
        "appendfsync": "always",
        "save": "",
        "hz": "2",
    }
    return [obtain(), *(word for name, value in options.items() for word in (f"--{name}", value))]


async def revive_after_full_disk(home: Home, vault: "Vault") -> None:
    """A disk can fill up between the check for room and the write, and then Redis exits."""
    from tycoon_cli.cluster import systemd  # It imports this module.

    while True:
        await vault.away.wait()
        was_full = False
        while not disks.has_room(folder(home)):
            was_full = True
            await asyncio.sleep(_DISK_CHECK_S)
        # A command that holds the home is starting Redis itself, or stopping this process.
        with contextlib.suppress(OSError):
            if was_full and not systemd.installed(home):
                with processes.exclusively(home, wait=False):
                    if not processes.pid_of(home, "redis"):
                        processes.start(home, "redis", command(home))
        await asyncio.sleep(_DISK_CHECK_S)


def check(url: str, *, is_new: bool = False) -> None:
    """Refuse someone else's server if it is unreachable or could lose writes.

    One that is in use already may be short of replicas for a while.
    """
    from tycoon_core.service import redis_urls

    ask(url, redis_urls.check_durable)
    if is_new:
        ask(url, redis_urls.check_replicated)


def ask(url: str, question: Callable[["Server"], Awaitable[T]]) -> T:
    from redis import RedisError  # Slow to import, and most commands do without.

    from tycoon_core.service import redis_urls

    async def visit() -> T:
        server = redis_urls.connect(url)
        try:
            return await question(server)
        finally:
            await server.close()

    try:
        return asyncio.run(visit())
    except (RedisError, TypeError) as error:  # An unknown option in the URL is a TypeError.
        raise Unavailable(f"Cannot use Redis at {without_secrets(url)}: {str(error)[:300]}") from None


@contextlib.contextmanager
def own_url(home: Home) -> Iterator[str]:
    """A socket's path is limited to 107 bytes, so it is reached through the open home."""
    opened = os.open(home.path, os.O_PATH)
    try:
        yield f"unix:///proc/self/fd/{opened}/{REDIS_SOCKET}"
    finally:
        os.close(opened)


@contextlib.contextmanager
def reached(home: Home, local: Settings) -> Iterator[str]:
    """The URL of the cluster's Redis. The home's own is started for the while if it is down.

    Call with the home held `exclusively`.
    """
    if local.redis_url:
        yield local.redis_url
        return
    with own_url(home) as url, contextlib.ExitStack() as stack:
        if not processes.pid_of(home, "redis"):
            child = processes.start(home, "redis", command(home))
            stack.callback(child.wait)
            stack.callback(processes.stop, home, "redis")
            while not answers(url):
                if child.poll() is not None:
                    raise processes.failure_to_start(home, "redis")
                time.sleep(_START_POLL_S)
        yield url


def answers(url: str) -> bool:
    with contextlib.suppress(Unavailable):
        return bool(ask(url, lambda server: server.client.ping()))
    return False


@contextlib.contextmanager
def replaced(home: Home, local: Settings) -> Iterator[tuple[str, Path | None]]:
    """As `reached`, and where the home's own data has been moved aside to. A failure puts it back."""
    own, aside = folder(home), None
    if own.exists():
        aside = own.replace(tempfile.mkdtemp(prefix=time.strftime("redis-until-%F-"), dir=home.path))
    try:
        with reached(home, local) as url:
            yield url, aside
    except BaseException:
        shutil.rmtree(own, ignore_errors=True)
        if aside:
            aside.rename(own)
        raise


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
