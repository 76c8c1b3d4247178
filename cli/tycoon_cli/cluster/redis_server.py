"""Finds or fetches a Redis server, and says how to run it so that no acknowledged write is lost."""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tycoon.home import Home, xdg_folder
from tycoon_cli.cluster.settings import REDIS_SOCKET
from tycoon_core.errors import Unavailable
from tycoon_core.files import make_private_folder


def _cached() -> Path:
    return xdg_folder("XDG_CACHE_HOME", "~/.cache") / "redis" / "bin" / "redis-server"


def find() -> str | None:
    return shutil.which("redis-server") or shutil.which(_cached())


def obtain() -> str:
    if program := find():
        return program
    import rattler  # Large, and needed once.

    async def install(folder: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            ["redis-server >=7"],
            gateway=rattler.Gateway(cache_dir=folder / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder / "redis", cache_dir=folder / "packages", show_progress=False)

    target = _cached().parent.parent
    print(f"No redis-server on PATH. Fetching conda-forge's build into {target} (once) ...", file=sys.stderr)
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
    return str(_cached())


def command(home: Home) -> list[str]:
    """No TCP port: only processes that can enter the home reach this server."""
    folder, socket_name = os.path.split(REDIS_SOCKET)
    options = {
        "dir": str(make_private_folder(home.path / folder)),
        "port": "0",
        "unixsocket": socket_name,
        "unixsocketperm": "600",
        "appendonly": "yes",
        "appendfsync": "always",
        "save": "",
        "hz": "2",
    }
    return [obtain(), *(word for name, value in options.items() for word in (f"--{name}", value))]


def check(url: str) -> None:
    """Refuse someone else's server if it is unreachable or could lose writes."""
    from redis import RedisError

    from tycoon_core.service import store

    async def probe() -> None:
        async with store.connect(url) as client:
            await store.check_durable(client)

    try:
        asyncio.run(probe())
    except (RedisError, TypeError) as error:  # An unknown option in the URL is a TypeError.
        raise Unavailable(f"Cannot use Redis at {without_secrets(url)}: {error}") from None


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
