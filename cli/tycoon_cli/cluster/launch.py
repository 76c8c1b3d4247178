"""How each service is run. As a program, this becomes one service of a home: it is what systemd starts."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from tycoon.home import Home
from tycoon_cli.cluster import network, processes, redis_server, scope, settings
from tycoon_cli.cluster.settings import Settings
from tycoon_core.errors import TycoonError


def command(home: Home, local: Settings, service: str, sockets: Sequence[socket.socket]) -> list[str]:
    """It must inherit the sockets."""
    if service == "redis":
        return redis_server.command(home)
    return [
        *(scope.launcher() if service == "agent" and local.driver != "duty-cycle" else []),
        *(sys.executable, "-P", "-m", "tycoon_cli.cluster.serve", service),
        *(str(listener.fileno()) for listener in sockets),
    ]


def _become(service: str, home: Home) -> NoReturn:
    settings.require(home)
    processes.take_place(home, service)
    local = settings.require(home)  # They may have changed during the wait for the place.
    sockets = network.bind(local.listen, local.ports[service]) if service in local.listeners else []
    for listener in sockets:
        listener.set_inheritable(True)
    argv = command(home, local, service, sockets)
    os.execvpe(argv[0], argv, processes.service_env())


if __name__ == "__main__":
    try:
        _become(sys.argv[1], Home(sys.argv[2]))
    except (TycoonError, OSError) as refusal:
        sys.exit(str(refusal))
