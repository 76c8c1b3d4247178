"""Brings the local cluster up and down. `up` starts whatever is not running, so it is also the repair."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tycoon import Client
from tycoon.home import Addresses, Home
from tycoon.session import Pause, Session, Steps
from tycoon.transport import Transport
from tycoon_cli.cluster import processes, redis_server, scope, settings
from tycoon_cli.cluster.settings import LISTENERS, Settings
from tycoon_core import routes
from tycoon_core.errors import Conflict, InvalidInput, Unavailable
from tycoon_core.messages.accounts import MAX_PAGE
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.signing import Key
from tycoon_core.units import format_cores

DEFAULT_PORT = 7420
_READY_S = 120
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}")


class Wishes(NamedTuple):
    """None keeps what the cluster had."""

    port: int | None = None
    cpus: int | None = None
    labels: Mapping[str, str] | None = None
    driver: str | None = None
    redis_url: str | None = None


def up(home: Home, wishes: Wishes) -> Settings:
    _check(wishes)
    with processes.exclusively(home), contextlib.ExitStack() as stack:
        known = settings.load(home)
        running = {service for service in processes.SERVICES if processes.pid_of(home, service)}
        if known and wishes.redis_url and bool(known.redis_url) != bool(wishes.redis_url):
            raise Conflict(
                f"The cluster in {home.path} keeps its books in its own Redis.",
                "Use another TYCOON_HOME for a new one.",
            )
        redis_url = wishes.redis_url or (known and known.redis_url)
        if redis_url:
            redis_server.check(redis_url)
        commands = {} if redis_url or "redis" in running else {"redis": redis_server.command(home)}
        listeners = _listen(known.ports if known else {}, wishes.port, running, stack)
        before = known or settings.found(home)
        changes = {
            name: value for name, value in wishes._asdict().items() if name != "port" and value is not None
        }
        ports = before.ports | {service: listener.getsockname()[1] for service, listener in listeners.items()}
        local = msgspec.structs.replace(before, **changes, ports=ports)
        if local.cpus == len(os.sched_getaffinity(0)):
            local.cpus = None
        if local != before and (
            "agent" in running or (running - {"redis"} and local.redis_url != before.redis_url)
        ):
            raise Conflict(
                "The cluster is running with other settings.", "Run `tycoon down --keep-jobs` first."
            )
        _publish(home, local)
        for service, listener in listeners.items():
            commands[service] = [
                *(scope.launcher() if service == "agent" and local.driver != "duty-cycle" else []),
                *(sys.executable, "-P", "-m", "tycoon_cli.cluster.serve", service, str(listener.fileno())),
            ]
        children = {}
        try:
            for service, argv in commands.items():
                inherited = [listeners[service].fileno()] if service in listeners else []
                children[service] = processes.start(home, service, argv, inherited)
            stack.close()
            _await_ready(home, local, children)
        except BaseException:
            for service in reversed(children):
                processes.stop(home, service)
            redis_url = local.redis_url if before.is_new else before.redis_url
            _publish(home, msgspec.structs.replace(before, ports=ports, redis_url=redis_url))
            raise
        if local.is_new:
            local.is_new = False
            settings.save(home, local)
        return local


def running_jobs(home: Home, local: Settings) -> list[JobInfo]:
    with Client(home=home.path, account=local.admin) as client:
        return [job for job in client.jobs(everyone=True, limit=MAX_PAGE, finished=0) if job.host]


def cancel_jobs(home: Home, local: Settings) -> int:
    """Cancel every unfinished job, the waiting ones first so that none starts in a freed place."""
    cancelled = 0
    with Client(home=home.path, account=local.admin) as client:
        while jobs := client.jobs(everyone=True, limit=MAX_PAGE, finished=0):
            for job in sorted(jobs, key=lambda job: job.host is not None):
                client.cancel(job.id, wait=False)
            if stuck := [job.id for job in jobs if not client.cancel(job.id).finished]:
                raise Unavailable(f"Job {stuck[0]} has not stopped yet.", "Try again, or use --keep-jobs.")
            cancelled += len(jobs)
    return cancelled


def down(home: Home) -> None:
    with processes.exclusively(home):
        for service in reversed(processes.SERVICES):
            processes.stop(home, service)


def _check(wishes: Wishes) -> None:
    if wishes.port is not None and not 0 <= wishes.port <= 65536 - len(LISTENERS):
        raise InvalidInput(f"The port must be from 0 to {65536 - len(LISTENERS)}, not {wishes.port}.")
    cores = len(os.sched_getaffinity(0))
    if wishes.cpus is not None and not 1 <= wishes.cpus <= cores:
        raise InvalidInput(f"This machine offers {format_cores(cores)}, so --cpus cannot be {wishes.cpus}.")
    for name, value in (wishes.labels or {}).items():
        if not (_LABEL.fullmatch(name) and _LABEL.fullmatch(value)):
            raise InvalidInput(
                f"{name}={value} is not a label.", "Write KEY=VALUE in letters, digits and _ . / -."
            )


def _listen(
    earlier: Mapping[str, int], port: int | None, running: set[str], stack: contextlib.ExitStack
) -> dict[str, socket.socket]:
    """Bind here and hand the sockets on, so that a busy port is an error now and not in some log."""
    pinned = bool(running & set(LISTENERS))
    if pinned and port and port != earlier["broker"]:
        raise Conflict(
            f"The cluster is running on port {earlier['broker']}.", "Run `tycoon down --keep-jobs` first."
        )
    listeners = {}
    for offset, service in enumerate(LISTENERS):
        if service in running:
            continue
        wanted = (
            port + offset
            if port and not pinned
            else earlier.get(service, 0 if port == 0 else DEFAULT_PORT + offset)
        )
        try:
            listener = socket.create_server(("127.0.0.1", wanted))
        except OSError as error:
            # Other homes know the earlier ports, so those change only on request.
            if port or pinned or (earlier and port is None):
                raise Conflict(
                    f"The {service} cannot listen on port {wanted}: {os.strerror(error.errno or 0)}.",
                    "With the cluster down, pick another --port, or 0 for any.",
                ) from None
            listener = socket.create_server(("127.0.0.1", 0))
        listeners[service] = stack.enter_context(listener)
    return listeners


def _publish(home: Home, local: Settings) -> None:
    settings.save(home, local)
    urls = {local.audience(service): local.url(service) for service in LISTENERS}
    default = home.addresses().default_account if home.addresses_path.exists() else local.admin
    home.save_addresses(Addresses(local.cluster, default, urls))


def _await_ready(home: Home, local: Settings, children: Mapping[str, subprocess.Popen[bytes]]) -> None:
    session = Session(
        local.cluster, local.admin, Key(home.identity(local.admin).secret_key), home.addresses().urls
    )

    def steps() -> Steps[None]:
        deadline = time.monotonic() + _READY_S
        while time.monotonic() < deadline:
            for service, child in children.items():
                if child.poll() is not None:
                    log = processes.log_path(home, service)
                    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise Unavailable(f"The {service} did not start: {last_words}", f"Its log is {log}.")
            with contextlib.suppress(Unavailable):
                yield from session.call("bank", routes.STATEMENT, timeout_s=0.5, name=local.admin)
                hosts = yield from session.call("broker", routes.HOSTS, timeout_s=0.5)
                if any(host.name == local.host and host.state == "up" for host in hosts):
                    return
            yield Pause(0.02)
        raise Unavailable(
            f"The cluster was not ready in {_READY_S} s.", f"The logs are in {home.path / 'run'}."
        )

    with contextlib.closing(Transport()) as transport:
        transport.run(steps())
