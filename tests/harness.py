"""Starts real clusters through the real command, and reads the kernel's own figures."""

import contextlib
import getpass
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tycoon
from tycoon.home import Home
from tycoon_cli.cluster import processes, settings
from tycoon_cli.commands.cluster import services

TYCOON = str(Path(sys.executable).with_name("tycoon"))
BUSY = ["sh", "-c", "while :; do :; done"]
_numbers = itertools.count()


def eventually(condition, timeout_s=15, every_s=0.02):
    """The condition's first true value. A long wait on one that runs a command should ask less often."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(every_s)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def kill(pid):
    with open(os.pidfd_open(pid), "rb") as process:
        os.kill(pid, signal.SIGKILL)
        assert select.select([process], [], [], 10)[0]


def spinner(processes):
    """A command that keeps this many processes busy."""
    return ["sh", "-c", "while :; do :; done & " * (processes - 1) + "while :; do :; done"]


def family(pid):
    members = [pid]
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has ended meanwhile.
            members += family(int(child))
    return members


def watch_cores(jobs, seconds):
    """The cores that each job (or pid) gets from now on, by the CPU clocks of its processes."""
    families = [family(job if isinstance(job, int) else job.wait(until="started").pid) for job in jobs]

    def read():
        # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it.
        return [sum(time.clock_gettime(~pid << 3 | 2) for pid in pids) for pids in families], time.monotonic()

    before, start = read()
    time.sleep(seconds)
    after, end = read()
    return [(new - old) / (end - start) for old, new in zip(before, after, strict=True)]


class Cluster:
    """A home: a cluster's head, a joined host or a laptop. `prefix` runs its commands in a namespace."""

    def __init__(self, home, prefix=()):
        self.home = Path(home)
        self.prefix = list(prefix)
        self.guests = []
        self.env = {**os.environ, "TYCOON_HOME": str(home)}
        self._clients = {}

    def cli(self, *words, check=True, env=None, **options):
        """Run the command; stdout and stderr come back as bytes."""
        done = subprocess.run(
            [*self.prefix, TYCOON, *words],
            env=self.env | (env or {}),
            capture_output=True,
            check=False,
            **options,
        )
        assert not check or done.returncode == 0, done.stderr.decode(errors="replace")
        return done

    def client(self, account=None):
        if account not in self._clients:
            self._clients[account] = tycoon.Client(home=self.home, account=account)
        return self._clients[account]

    def close(self):
        for client in self._clients.values():
            client.close()

    def user(self, **options):
        """The client of a new account, which by default runs as the Unix user of the tests."""
        name = f"user{next(_numbers)}"
        self.client().add_account(name, **{"unix_user": getpass.getuser(), **options})
        return self.client(name)

    def guest(self, prefix=None):
        """An empty home, which is stopped and removed with this cluster."""
        home = tempfile.mkdtemp(prefix="tycoon-guest-")
        self.guests.append(Cluster(home, self.prefix if prefix is None else prefix))
        return self.guests[-1]

    def invite(self, *words):
        return self.cli("invite", *words).stdout.decode().strip()

    def join(self, name, *options, prefix=None):
        """The home of a new host, whose agent is up."""
        host = self.guest(prefix)
        host.cli("join", self.invite("--host"), "--name", name, "--port", "0", *options)
        return host

    def login(self, name, *options, prefix=None):
        """The home of a person who is not at the head. Their jobs run as the Unix user of the tests."""
        laptop = self.guest(prefix)
        laptop.cli("login", self.invite(name, "--unix-user", getpass.getuser(), *options))
        return laptop

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).stdout)

    def services(self):
        """The rows of `tycoon status`. It asks the services their roles, so it must be in their namespace."""
        if self.prefix:
            return self.json("status", check=False)["services"]
        home = Home(self.home)
        return services(home, settings.require(home))

    def service(self, name):
        """Its pid and url."""
        return next(service for service in self.services() if service["name"] == name)

    def revive(self):
        """Start whatever is down."""
        home = Home(self.home)
        if not all(processes.pid_of(home, name) for name in settings.require(home).services):
            self.cli("up")

    def kill(self, *names):
        for name in names:
            kill(processes.pid_of(Home(self.home), name))

    def cancel_all(self):
        admin = self.client()
        jobs = admin.jobs(everyone=True, finished=0)
        for wait in (False, True):
            for job in reversed(jobs):
                admin.cancel(job.id, wait=wait)

    def processes(self):
        """Pids of everything that runs in this home: services and the keeper."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):  # A glob raises if a process ends under it.
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(self.home):
                    found.append(int(pid))
        return found

    def keeper(self):
        """Its pid. The spares that it forks share its folder, but lead no session."""
        for pid in self.processes():
            with contextlib.suppress(OSError):
                if os.getsid(pid) == pid and Path(f"/proc/{pid}/cwd").samefile(self.home / "agent"):
                    return pid
        raise AssertionError("no keeper is running")


def _check_left_clean(cluster):
    assert eventually(lambda: cluster.processes() == [])
    for log in cluster.home.glob("run/*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()


def _dismiss(guest):
    """Whatever state its host is in, nothing of it is left running."""
    try:
        if guest.cli("down", "--force", check=False).returncode:
            guest.cli("down", "--keep-jobs")
            with contextlib.suppress(AssertionError, OSError):
                for pid in family(guest.keeper())[1:]:
                    os.kill(pid, signal.SIGKILL)
            guest.cli("up", check=False)  # An agent removes the cgroups of the jobs that it finds dead.
            guest.cli("down", "--keep-jobs")
        _check_left_clean(guest)
    finally:
        guest.close()
        shutil.rmtree(guest.home)


def _cancel_everywhere(cluster):
    """By command, which also works on a head in another namespace."""
    cluster.revive()
    if jobs := cluster.json("jobs", "--all", "--finished", "0", "--limit", "10000"):
        cluster.cli("cancel", *(str(job["id"]) for job in reversed(jobs)), check=False)


@contextlib.contextmanager
def running_cluster(*options, env=None, prefix=(), is_started=True):
    with tempfile.TemporaryDirectory(prefix="tycoon-test-") as home:
        cluster = Cluster(home, prefix)
        if is_started:
            cluster.cli("up", "--port", "0", *options, env=env)
        try:
            yield cluster
            cluster.revive()
            assert cluster.json("audit")["problems"] == []
        finally:
            with contextlib.ExitStack() as stack:
                stack.callback(cluster.close)
                stack.callback(cluster.cli, "down", "--force")
                for guest in cluster.guests:
                    stack.callback(_dismiss, guest)
                if cluster.guests:
                    _cancel_everywhere(cluster)
        assert cluster.processes() == []
        _check_left_clean(cluster)
