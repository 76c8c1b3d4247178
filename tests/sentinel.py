"""A Redis primary with two replicas and three Sentinels, on loopback."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import redis

from harness import eventually
from tycoon_cli.cluster import redis_server

DURABLE = ["appendonly yes", "appendfsync always", 'save ""', "repl-diskless-sync-delay 0"]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def ask(port, *words):
    """None if it does not answer."""
    with contextlib.suppress(redis.ConnectionError), redis.from_url(f"redis://127.0.0.1:{port}") as client:
        return client.execute_command(*words)
    return None


class ReplicaSet:
    def __init__(self, folder):
        self.folder, self.children = Path(folder), {}
        ports = _free_ports(6)
        self.servers, self.sentinels = ports[:3], ports[3:]
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{port}' for port in self.sentinels)}/books"

    def start(self, port, *settings):
        (folder := self.folder / str(port)).mkdir(exist_ok=True)
        if settings:
            (folder / "conf").write_text("\n".join([f"port {port}", "bind 127.0.0.1", *settings, ""]))
        argv = [redis_server.obtain(), folder / "conf", *["--sentinel"] * (port in self.sentinels)]
        self.children[port] = subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL)

    def kill(self, port):
        child = self.children.pop(port)
        child.kill()
        child.wait()

    def primary(self):
        return int(ask(self.sentinels[0], "SENTINEL", "get-master-addr-by-name", "books")[1])

    def replicas_online(self):
        info = ask(self.primary(), "INFO") or {}
        return sum(info.get(f"slave{number}", {}).get("state") == "online" for number in range(2))


@contextlib.contextmanager
def replica_set():
    version = subprocess.check_output([redis_server.obtain(), "--version"], text=True).split("v=")[1]
    if tuple(map(int, version.split(".")[:2])) < (7, 2):
        pytest.skip("Sentinel takes Redis 7.2")
    with tempfile.TemporaryDirectory() as folder:
        made = ReplicaSet(folder)
        first, *others = made.servers
        try:
            made.start(first, *DURABLE)
            eventually(lambda: ask(first, "PING"))
            for port in others:
                made.start(port, *DURABLE, f"replicaof 127.0.0.1 {first}")
            eventually(lambda: ask(first, "INFO")["connected_slaves"] == 2, 30)
            watching = f"monitor books 127.0.0.1 {first} 2", "down-after-milliseconds books 1000"
            for port in made.sentinels:
                made.start(port, *(f"sentinel {line}" for line in (*watching, "failover-timeout books 3000")))
            for port in made.sentinels:
                eventually(lambda p=port: (ask(p, "INFO") or {}).get("master0", {}).get("sentinels") == 3, 30)
            eventually(lambda: made.replicas_online() == 2, 30)
            yield made
        finally:
            for port in list(made.children):
                made.kill(port)
