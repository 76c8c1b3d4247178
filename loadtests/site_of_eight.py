"""A lab of eight machines, each a network namespace, and the ways in which they can fail.

Three run Redis and Sentinel, one is the head, one its standby, two are further hosts, and this process moves
into the last. Each fault is a context manager, which repairs it on the way out as systemd or a cable would.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import Cluster, eventually, is_alive, kill
from network import machines
from sentinel import replica_set
from tycoon.home import Home
from tycoon_cli.cluster import processes

CLONE_NEWNET = 0x40000000


class Site:
    def __init__(self, folder, stack, host_timeout):
        self.folder, self._stack, self._children = Path(folder), stack, []
        own, *everyone = stack.enter_context(machines(8))
        with open(own.prefix[1].removeprefix("--net=")) as namespace:
            assert not ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET)
        self.redis = stack.enter_context(replica_set(everyone[:3]))
        self.machines = dict(zip(self.redis.servers, everyone, strict=False))
        self.head, self.standby, *joined = homes = [
            Cluster(self.folder / name, machine.prefix)
            for name, machine in zip(("head", "standby", "one", "two"), everyone[3:], strict=True)
        ]
        self.machines.update(zip(homes, everyone[3:], strict=True))
        self.hosts = [self.head, *joined]
        stack.callback(self.stop)
        self.head.cli(
            "up", "--listen", "--cpus", "1", "--redis", self.redis.url, "--host-timeout", host_timeout
        )
        self.head.cli("backup", self.folder / "lab.zip")
        self.standby.cli("standby", self.folder / "lab.zip")
        for host in joined:
            host.cli(
                "join", self.head.cli("invite", "--host").stdout, "--name", host.home.name, "--cpus", "1"
            )
        self.desk = Cluster(self.folder / "desk")
        token = self.head.cli("invite", "admin", "--admin", "--unix-user", "root").stdout
        self.desk.cli("login", token)
        stack.callback(self.desk.close)

    def stop(self):
        for home in (*reversed(self.hosts), self.standby):
            home.cli("down", "--keep-jobs", check=False)
        for child in self._children:
            child.wait()

    def pid(self, home, service):
        with contextlib.suppress(AssertionError):
            return eventually(lambda: processes.pid_of(Home(home.home), service), 30)
        log = processes.log_path(Home(home.home), service)
        raise AssertionError(f"{log} has ended by itself:\n{log.read_text()[-3000:]}")

    def start(self, home, service):
        argv = [*home.prefix, sys.executable, "-m", "tycoon_cli.cluster.launch", service, home.home]
        self._children.append(subprocess.Popen(argv, start_new_session=True))
        eventually(lambda: is_alive(self.pid(home, service)))

    def leader(self, service):
        """The head whose process serves, once one does."""

        def find():
            for head in (self.head, self.standby):
                rows = head.json("status", check=False)["services"]
                if any((row["name"], row["state"]) == (service, "up") for row in rows):
                    return head
            return None

        return eventually(find, 60)

    @contextlib.contextmanager
    def killed(self, home, service):
        kill(self.pid(home, service))
        yield
        self.start(home, service)

    @contextlib.contextmanager
    def frozen(self, home, service):
        os.kill(pid := self.pid(home, service), signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def keeper_killed(self, home):
        with contextlib.suppress(AssertionError):  # Its agent is down, and it had no job to stay for.
            kill(home.keeper())
        yield

    @contextlib.contextmanager
    def redis_killed(self, server):
        self.redis.kill(server)
        yield
        self.redis.start(server)

    @contextlib.contextmanager
    def cut_off(self, owner):
        """Its packets vanish at the switch, so neither side is told."""
        switch, _, number = self.machines[owner].prefix[1].rpartition("/")[2].rpartition("-")
        port = ["ip", "-n", switch, "link", "set", f"port{number}"]
        subprocess.run([*port, "nomaster"], check=True)
        try:
            yield
        finally:
            subprocess.run([*port, "master", "bridge0"], check=True)


@contextlib.contextmanager
def site(host_timeout="default"):
    with tempfile.TemporaryDirectory(prefix="tycoon-site-") as folder, contextlib.ExitStack() as stack:
        yield Site(folder, stack, host_timeout)
