"""A Redis primary with two replicas and three Sentinels, on loopback or on three machines."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import redis

from harness import eventually
from keeping import redis_version
from tycoon_cli.cluster import redis_server
from tycoon_core.service.redis_urls import SYNCS_REPLICAS

DURABLE = ["appendonly yes", "appendfsync always", 'save ""', "repl-diskless-sync-delay 0"]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class Server(NamedTuple):
    address: str
    port: int

    def ask(self, *words):
        """None if it does not answer."""
        url = f"redis://{self.address}:{self.port}?socket_timeout=2&socket_connect_timeout=1"
        with contextlib.suppress(redis.ConnectionError, redis.TimeoutError), redis.from_url(url) as client:
            return client.execute_command(*words)
        return None

    def info(self):
        return self.ask("INFO") or {}


class ReplicaSet:
    def __init__(self, folder, machines):
        self._folder, self.children = Path(folder), {}
        self._prefixes = {machine.address: machine.prefix for machine in machines}
        addresses = list(self._prefixes) or ["127.0.0.1"] * 3
        everyone = list(map(Server, addresses * 2, _free_ports(6)))
        self.servers, self.sentinels = everyone[:3], everyone[3:]
        self.url = f"redis+sentinel://{','.join(f'{at}:{port}' for at, port in self.sentinels)}/books"

    def start(self, server, *settings):
        (folder := self._folder / str(server.port)).mkdir(exist_ok=True)
        if settings:
            lines = [f"port {server.port}", f"bind {server.address}", "protected-mode no", *settings]
            (folder / "conf").write_text("\n".join([*lines, "logfile log", ""]))
        argv = [redis_server.obtain(), folder / "conf", *["--sentinel"] * (server in self.sentinels)]
        self.children[server] = subprocess.Popen([*self._prefixes.get(server.address, ()), *argv], cwd=folder)

    def kill(self, server):
        child = self.children.pop(server)
        child.kill()
        child.wait()

    def primary(self):
        """If all Sentinels agree on one."""
        views = [each.ask("SENTINEL", "get-master-addr-by-name", "books") for each in self.sentinels]
        if views[0] and views.count(views[0]) == len(views):
            return Server(views[0][0].decode(), int(views[0][1]))
        return None

    def is_whole(self):
        info = primary.info() if (primary := self.primary()) else {}
        online = [info.get(f"slave{number}", {}).get("state") == "online" for number in range(2)]
        return all(online) and all(
            each.info().get("master0", {}).get("sentinels") == 3 for each in self.sentinels
        )


def check_version():
    if redis_version() < SYNCS_REPLICAS:
        pytest.skip("Sentinel takes Redis 7.2")


@contextlib.contextmanager
def replica_set(machines=()):
    check_version()
    with tempfile.TemporaryDirectory() as folder:
        made = ReplicaSet(folder, machines)
        first, *others = made.servers
        try:
            made.start(first, *DURABLE)
            eventually(first.info)
            for server in others:
                made.start(server, *DURABLE, f"replicaof {first.address} {first.port}")
            eventually(lambda: first.info()["connected_slaves"] == 2, 30)
            watching = f"monitor books {first.address} {first.port} 2", "down-after-milliseconds books 1000"
            for server in made.sentinels:
                made.start(
                    server, *(f"sentinel {line}" for line in (*watching, "failover-timeout books 3000"))
                )
            eventually(made.is_whole, 60)
            yield made
        finally:
            for server in list(made.children):
                made.kill(server)
