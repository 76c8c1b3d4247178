"""Brings a home's services up and down. `up` starts whatever is not running, so it is also the repair."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Callable, Collection
from functools import partial

import msgspec

from tycoon.home import Home
from tycoon_cli.cluster import launch, network, processes, readiness, redis_server, settings, systemd
from tycoon_cli.cluster.settings import LISTENERS, SERVICES, Settings
from tycoon_cli.cluster.wishes import Wishes, outdated
from tycoon_core.errors import Conflict, TycoonError

DEFAULT_PORT = 7420
_STOP_FIRST = "Run `tycoon down --keep-jobs` first."


def usual_port(service: str) -> int:
    return DEFAULT_PORT + LISTENERS.index(service)


def up(home: Home, wishes: Wishes) -> Settings:
    """Services that run with other settings are restarted, which their jobs outlive."""
    wishes.check()
    with processes.exclusively(home):
        known = settings.load(home)
        before, founder = (known, None) if known else settings.found(home)
        local, running = wishes.applied_to(before), set(processes.running(home))
        if known and bool(local.redis_url) != bool(known.redis_url):
            raise Conflict(
                f"The cluster in {home.path} keeps its books in its own Redis.",
                "To move them, use `tycoon backup` and `tycoon restore --redis`.",
            )
        if local.redis_url != before.redis_url and running:
            raise Conflict("The cluster is running with another Redis.", _STOP_FIRST)
        if local.redis_url:
            redis_server.check(local.redis_url, is_new=before.is_new or local.redis_url != before.redis_url)
        stale, port = running & outdated(before, local), wishes.port
        if running & set(LISTENERS):
            first = local.listeners[0]
            if not port or port == before.ports[first]:
                port = None
            elif local.joined:
                stale.add(first)
            else:
                raise Conflict(f"The cluster is running on port {before.ports[first]}.", _STOP_FIRST)
        stop(home, stale)
        try:
            with contextlib.ExitStack() as stack:
                missing = [service for service in local.services if service not in running - stale]
                sockets = _listen(local, missing, port, stack)
                commands = {
                    name: launch.command(home, local, name, sockets.get(name, [])) for name in missing
                }
                if founder:
                    home.save_identity(founder)
                _start(home, before, local, commands, sockets)
        except TycoonError:
            if stale:  # A change that cannot be made must not take down what was working.
                with contextlib.suppress(TycoonError), contextlib.ExitStack() as stack:
                    _restore(home, before, stale, stack)
            raise
        return local


def down(home: Home) -> None:
    with processes.exclusively(home):
        stop(home, local.services if (local := settings.load(home)) else SERVICES)


def stop(home: Home, services: Collection[str]) -> None:
    """Call with the home held `exclusively`."""
    units = systemd.installed(home) if services else None
    for service in reversed(SERVICES):
        if service in services:
            if units:
                units.control("stop", units.name(service))
            processes.stop(home, service)


def _restore(home: Home, before: Settings, stopped: set[str], stack: contextlib.ExitStack) -> None:
    sockets = _listen(before, stopped, None, stack)
    commands = {
        name: launch.command(home, before, name, sockets[name]) for name in SERVICES if name in stopped
    }
    _start(home, before, before, commands, sockets)


def _listen(
    local: Settings, services: Collection[str], port: int | None, stack: contextlib.ExitStack
) -> dict[str, list[socket.socket]]:
    """Bind here and hand the sockets on, so that a busy port is an error now and not in some log."""
    earlier, sockets = local.ports, {}
    for offset, service in enumerate(local.listeners):
        if service not in services:
            continue
        usual = 0 if port == 0 else usual_port(service)
        wanted = port + offset if port else earlier.get(service, usual)
        try:
            bound = network.bind(local.listen, wanted)
        except OSError as error:
            if local.listen:
                network.check_listenable(local.listen)
            # Other homes know the earlier ports, so those change only on request.
            if port or (earlier and port is None):
                raise Conflict(
                    f"The {service} cannot listen on port {wanted}: {os.strerror(error.errno or 0)}.",
                    "With the cluster down, pick another --port, or 0 for any.",
                ) from None
            bound = network.bind(local.listen, 0)
        sockets[service] = [stack.enter_context(listener) for listener in bound]
    local.ports = earlier | {service: bound[0].getsockname()[1] for service, bound in sockets.items()}
    return sockets


def _start(
    home: Home,
    before: Settings,
    local: Settings,
    commands: dict[str, list[str]],
    sockets: dict[str, list[socket.socket]],
) -> None:
    """Return when the home is ready. If it cannot be, stop what was started and go back to `before`."""
    settings.publish(home, local)
    units = systemd.installed(home)
    has_ended: dict[str, Callable[[], bool]] = {}
    try:
        for service, argv in commands.items():
            bound = sockets.get(service, [])
            if not units:
                child = processes.start(home, service, argv, [listener.fileno() for listener in bound])
                has_ended[service] = partial(_has_exited, child)
            for listener in bound:
                listener.close()
            if units:  # The unit binds for itself, as it must at boot.
                units.control("restart", units.name(service))
                has_ended[service] = partial(_has_failed, units, service)
        with readiness.inquiry(home, local) as inquiry:
            inquiry.await_ready(has_ended)
    except BaseException:
        stop(home, has_ended)
        redis_url = local.redis_url if before.is_new else before.redis_url
        settings.publish(home, msgspec.structs.replace(before, ports=local.ports, redis_url=redis_url))
        raise
    if local.is_new:
        local.is_new = False
        settings.save(home, local)


def _has_exited(child: subprocess.Popen[bytes]) -> bool:
    return child.poll() is not None


def _has_failed(units: systemd.Units, service: str) -> bool:
    return not processes.pid_of(units.home, service) and not units.is_active(service)
