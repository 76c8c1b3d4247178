"""The doctor's checks. They start no service and repair nothing.

`fail` means that something does not work or is not safe; `warn`, that it works less well than it could.
A cluster that was never started, or was stopped, is no fault.
"""

import contextlib
import os
import pwd
import shlex
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from tycoon.home import Home, Identity
from tycoon.operations import Operations
from tycoon.session import Session
from tycoon.transport import Transport
from tycoon_cli.cluster import probe, processes, readiness, redis_server, settings
from tycoon_core import loopback, routes
from tycoon_core.errors import TycoonError, Unavailable
from tycoon_core.files import read_document
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.tokens import BANK, BROKER
from tycoon_core.units import format_size
from tycoon_hostagent import disk, procfs

T = TypeVar("T")
_ANSWER_S = 3
_DISK_LOW_BYTES = 1 << 30
_DUTY_CYCLE = "duty-cycle"


class Finding(msgspec.Struct):
    """`hint` is the next step. Whatever is not `ok` has one."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    hint: str = ""
    notes: list[str] = []


def examine(home: Home) -> list[Finding]:
    findings = _run("home", lambda: _check_home(home)) + _run("keys", lambda: _check_keys(home))
    try:
        machine = _Machine(home)
    except (TycoonError, OSError) as error:
        return [*findings, _fault("settings", error)]
    checks = {"services": machine.services}
    if machine.local or not machine.has_cluster:  # Otherwise the cluster is someone else's to look after.
        checks |= {
            "redis": machine.redis,
            "network": machine.network,
            "driver": machine.driver,
            "gpus": machine.gpus,
            "proc": machine.proc,
            "disk": machine.disk,
            "user": machine.user,
            "accounts": machine.accounts,
        }
    if machine.local and machine.local.joined:  # The books are the head's to look after.
        del checks["redis"], checks["accounts"]
    if machine.local and machine.local.standby:  # It runs no jobs.
        checks = {name: checks[name] for name in ("services", "redis", "network")}
    for name, check in checks.items():
        findings += _run(name, check)
    return findings


def _run(name: str, check: Callable[[], Iterator[Finding]]) -> list[Finding]:
    try:
        return list(check())
    except (TycoonError, OSError) as error:
        return [_fault(name, error)]


def _fault(name: str, error: TycoonError | OSError) -> Finding:
    if isinstance(error, TycoonError):
        return Finding(name, "fail", error.detail, error.hint or "Put that right, and run this again.")
    return Finding(name, "fail", f"{error}.", "Check that path's owner and mode, or set TYCOON_HOME.")


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _check_home(home: Home) -> Iterator[Finding]:
    folder = _nearest_existing(home.path)
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        yield Finding(
            "home", "fail", f"{folder} is not a folder you can write to.", "Set TYCOON_HOME to one."
        )
    elif folder != home.path:
        yield Finding("home", "ok", f"{home.path} does not exist yet, and can be made.")
    elif folder.stat().st_mode & 0o022:
        yield Finding(
            "home", "warn", f"Others can write to {folder}.", f"chmod go-w {shlex.quote(str(folder))}"
        )
    elif not os.geteuid() and (shared := next(_open_to_others(folder), None)):
        detail = f"A user other than root can change {shared}, and so choose where root's services write."
        yield Finding("home", "warn", detail, "Keep root's home in a folder such as /var/lib/tycoon.")
    else:
        yield Finding("home", "ok", f"Only its owner can write to {folder}.")


def _open_to_others(folder: Path) -> Iterator[Path]:
    real = folder.resolve()
    for each in (real, *real.parents):
        found = each.stat()
        if found.st_uid or (found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX):
            yield each


def _check_keys(home: Home) -> Iterator[Finding]:
    identities = sorted(home.path.glob("identities/*.json"))
    for path in identities:
        read_document(path, Identity)
    others = (home.path / name for name in (settings.FILE_NAME, "redis", "redemptions"))
    private = [path for path in (*identities, *others) if path.exists()]
    if exposed := [str(path) for path in private if path.stat().st_mode & 0o077]:
        detail = f"Keys or books are open to other users: {', '.join(exposed)}."
        yield Finding("keys", "fail", detail, f"chmod go= {shlex.join(exposed)}")
    elif private:
        yield Finding("keys", "ok", "Only their owner can read the keys.")


class _Machine:
    """The checks, in an order in which each may use what the earlier ones have learnt."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.local = settings.load(home)
        self.has_cluster = home.addresses_path.exists()
        self._pids = processes.running(home)
        self._answering: set[str] = set()
        self._driver = ""

    def _session(self) -> Session:
        if self.local:
            return settings.own_session(self._home, self.local)
        return Operations(self._home.path, None).session

    def _ask(self, audience: str, route: routes.Route[T], session: Session | None = None) -> T:
        session = session or self._session()
        ports = loopback.Ports(session.own_urls, self._home.path) if self.local else None
        with contextlib.closing(Transport(ports)) as transport:
            return transport.run(session.call(audience, route, timeout_s=_ANSWER_S))

    def services(self) -> Iterator[Finding]:
        if not self._pids and (self.local or not self.has_cluster):
            yield Finding("services", "ok", "No cluster is running.", "Start one with `tycoon up`.")
            return
        addresses = self._home.addresses()
        for audience, url in addresses.urls.items():
            name = audience if audience in (BANK, BROKER) else "agent"
            try:
                if self.local and name in self.local.listeners and self._role(name) == "standby":
                    self._answering.add(name)
                    yield Finding(name, "ok", f"It stands by at {url}.")
                    continue
                if self._ask(audience, routes.HEALTH).cluster != addresses.cluster:
                    raise Unavailable(f"What answers at {url} belongs to another cluster.")
            except Unavailable as error:
                yield Finding(name, "fail", error.detail, self._revival(name))
            else:
                self._answering.add(name)
                yield Finding(name, "ok", f"It answers at {url}.")

    def _role(self, service: str) -> str:
        """Of this home's own process. Any other call would go on to a head that answers."""
        assert self.local
        with readiness.inquiry(self._home, self.local) as inquiry:
            return inquiry.role(service, _ANSWER_S)

    def _revival(self, service: str) -> str:
        if not self.local or (self.local.joined and service != "agent"):
            return "Ask whoever runs the cluster."
        steps = "`tycoon down --keep-jobs`, then `tycoon up`" if service in self._pids else "`tycoon up`"
        return f"Run {steps}. Its log is {processes.log_path(self._home, service)}."

    def network(self) -> Iterator[Finding]:
        local = self.local
        if local and local.joined and {BROKER, "agent"} <= self._answering:
            hosts = self._ask(BROKER, routes.HOSTS)
            if any(host.name == local.host and host.state != "down" for host in hosts):
                self._answering.add("link")
                yield Finding("link", "ok", f"The broker has {local.host} up.")
            else:
                yield Finding("link", "fail", f"The broker has {local.host} down.", self._revival("agent"))
        if not (local and local.listen and set(local.listeners) <= self._answering):
            return
        outsider = Session(local.cluster, "", local.key("agent"), local.public_urls(), local.ca)
        try:
            for service in local.listeners:
                self._ask(local.audience(service), routes.HEALTH, outsider)
        except Unavailable as error:
            hint = "Behind NAT that may be so only from here. If not, see `tycoon up --listen --advertise`."
            yield Finding("network", "warn", error.detail, hint)
        else:
            ports = ", ".join(str(local.ports[service]) for service in local.listeners)
            yield Finding(
                "network", "ok", f"TLS answers at {local.address}. Firewalls must let in TCP {ports}."
            )

    def redis(self) -> Iterator[Finding]:
        durable = "answers, and syncs each write before it replies."
        if self.local and self.local.redis_url:
            redis_server.check(self.local.redis_url)
            self._answering.add("redis")
            yield Finding("redis", "ok", f"{redis_server.without_secrets(self.local.redis_url)} {durable}")
        elif "redis" in self._pids:
            try:
                with redis_server.own_url(self._home) as url:
                    redis_server.check(url)
            except Unavailable:
                yield Finding("redis", "fail", "It runs, but does not answer.", self._revival("redis"))
            else:
                self._answering.add("redis")
                yield Finding("redis", "ok", f"It {durable}")
        elif self._pids:
            yield Finding("redis", "fail", "It is not running.", self._revival("redis"))
        elif program := redis_server.find():
            yield Finding("redis", "ok", f"Found {program}.")
        else:
            hint = "`tycoon up` fetches one from conda-forge. Offline, install it or pass --redis URL."
            yield Finding("redis", "warn", "There is no redis-server on PATH or in the cache.", hint)

    def _own_host(self) -> HostInfo | None:
        if not (
            self.local and {BROKER, "agent", "link" if self.local.joined else "redis"} <= self._answering
        ):
            return None
        hosts = self._ask(BROKER, routes.HOSTS)
        return next((host for host in hosts if host.name == self.local.host), None)

    def driver(self) -> Iterator[Finding]:
        best, host = probe.best_driver(), self._own_host()
        active = host.driver if host else None
        chosen = self.local.driver if self.local else "auto"
        name = self._driver = active or (best.driver if chosen == "auto" else chosen)
        detail = f"{name} is active" if active else f"`tycoon up` would use {name}"
        detail += "." if chosen == "auto" else ", as --driver asked."
        notes = [f"Not {other}: {reason}." for other, reason in best.passed_over.items() if other != active]
        if not active and name in best.passed_over:
            yield Finding("driver", "fail", detail, "Run `tycoon up --driver auto`.", notes)
        elif name not in (best.driver, *best.passed_over):
            hint = f"For {best.driver}, run `tycoon down`, then `tycoon up --driver auto`."
            yield Finding("driver", "warn", detail, hint, notes)
        elif name == _DUTY_CYCLE:
            hint = "For finer shares, run as root or in a systemd session that delegates the cpu controller."
            yield Finding("driver", "warn", detail, hint, notes)
        else:
            yield Finding("driver", "ok", detail, notes=notes)

    def gpus(self) -> Iterator[Finding]:
        cards = host.cards if (host := self._own_host()) else []
        if faults := [f"GPU {card.index}: {card.fault}" for card in cards if card.fault]:
            hint = "See `nvidia-smi` and `dmesg`. A card is sold again as soon as it works."
            yield Finding("gpus", "fail", "Some cards are off sale for a fault.", hint, faults)
        elif cards:
            yield Finding("gpus", "ok", "Every card on sale answers.")

    def proc(self) -> Iterator[Finding]:
        task = f"/proc/self/task/{os.getpid()}"
        if any(procfs.read_ids(f"{task}/schedstat")):
            yield Finding("schedstat", "ok", "The kernel shows how long threads wait for a core.")
        else:
            detail = "The kernel does not show waits for a core, so demand is measured roughly."
            yield Finding("schedstat", "warn", detail, "Use a kernel with CONFIG_SCHED_INFO.")
        if os.path.exists(f"{task}/children"):
            yield Finding("children", "ok", "The kernel lists each process's children.")
        else:
            yield Finding(
                "children",
                "fail" if self._driver == _DUTY_CYCLE else "warn",
                "The kernel does not list children, so duty cycling cannot find a job's processes.",
                "Use a cgroup driver, or a kernel with CONFIG_PROC_CHILDREN.",
            )

    def disk(self) -> Iterator[Finding]:
        logs = self._home.path / "agent/logs"
        folders = _nearest_existing(self._home.path), _nearest_existing(logs)
        free = min(shutil.disk_usage(folder).free for folder in folders)
        detail = f"{format_size(free)} free for the books and jobs' output."
        hint = f"Free some space. Ended jobs' output in {logs} can be deleted."
        if not all(map(disk.has_room, folders)):
            yield Finding(
                "disk", "fail", f"{detail} That is too little space or too few inodes for jobs.", hint
            )
        elif free < _DISK_LOW_BYTES:
            yield Finding("disk", "warn", detail, hint)
        else:
            yield Finding("disk", "ok", detail)

    def _agent_uid(self) -> int:
        return os.stat(f"/proc/{self._pids['agent']}").st_uid if "agent" in self._pids else os.geteuid()

    def user(self) -> Iterator[Finding]:
        uid = self._agent_uid()
        try:
            name = pwd.getpwuid(uid).pw_name
        except KeyError:
            detail = f"The user id {uid} has no name, and jobs need one to run as."
            yield Finding("user", "fail", detail, "Run Tycoon as a user that is in /etc/passwd.")
            return
        if uid:
            detail = f"The agent is not root, so it can run jobs only as {name}."
            yield Finding("user", "warn", detail, "To serve other Unix users, run `tycoon up` as root.")
        else:
            yield Finding("user", "ok", "As root, the agent can run each job as its account's Unix user.")

    def accounts(self) -> Iterator[Finding]:
        if not {BANK, "redis"} <= self._answering:
            return
        agent_uid, notes = self._agent_uid(), []
        for account in self._ask(BANK, routes.ACCOUNTS):
            try:
                if agent_uid not in (0, pwd.getpwnam(account.unix_user).pw_uid):
                    notes.append(f"{account.name}: the agent cannot become {account.unix_user}.")
            except KeyError:
                notes.append(f"{account.name}: there is no Unix user {account.unix_user}.")
        if notes:
            hint = "Add the Unix user, or run `tycoon account set NAME --unix-user USER`."
            yield Finding("accounts", "warn", "Some accounts cannot run jobs here.", hint, notes)
        else:
            yield Finding("accounts", "ok", "Every account has a Unix user here.")
