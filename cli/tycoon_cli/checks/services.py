"""Checks that the services answer. A cluster that was never started, or was stopped, is no fault."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import TypeVar

from tycoon.home import Home
from tycoon.operations import Operations
from tycoon.session import Session
from tycoon.transport import Transport
from tycoon_cli.checks.findings import Finding
from tycoon_cli.cluster import processes, readiness, redis_server, settings
from tycoon_core import loopback, routes
from tycoon_core.errors import Unavailable
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.tokens import BANK, BROKER

T = TypeVar("T")
_ANSWER_S = 3


class Services:
    """Run the checks in their order here, since each notes in `answering` what later ones may ask."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.local = settings.load(home)
        self.has_cluster = home.addresses_path.exists()
        self.pids = processes.running(home)
        self.answering: set[str] = set()

    def _session(self) -> Session:
        if self.local:
            return settings.own_session(self._home, self.local)
        return Operations(self._home.path, None).session

    def ask(self, audience: str, route: routes.Route[T], session: Session | None = None) -> T:
        session = session or self._session()
        ports = loopback.Ports(session.own_urls, self._home.path) if self.local else None
        with contextlib.closing(Transport(ports)) as transport:
            return transport.run(session.call(audience, route, timeout_s=_ANSWER_S))

    def health(self) -> Iterator[Finding]:
        if not self.pids and (self.local or not self.has_cluster):
            yield Finding("services", "ok", "No cluster is running.", "Start one with `tycoon up`.")
            return
        addresses = self._home.addresses()
        for audience, url in addresses.urls.items():
            name = audience if audience in (BANK, BROKER) else "agent"
            try:
                if self.local and name in self.local.listeners and self._role(name) == "standby":
                    self.answering.add(name)
                    yield Finding(name, "ok", f"It stands by at {url}.")
                    continue
                if self.ask(audience, routes.HEALTH).cluster != addresses.cluster:
                    raise Unavailable(f"What answers at {url} belongs to another cluster.")
            except Unavailable as error:
                yield Finding(name, "fail", error.detail, self._revival(name))
            else:
                self.answering.add(name)
                yield Finding(name, "ok", f"It answers at {url}.")

    def _role(self, service: str) -> str:
        """Of this home's own process. Any other call would go on to a head that answers."""
        assert self.local
        with readiness.inquiry(self._home, self.local) as inquiry:
            return inquiry.role(service, _ANSWER_S)

    def _revival(self, service: str) -> str:
        if not self.local or (self.local.joined and service != "agent"):
            return "Ask whoever runs the cluster."
        steps = "`tycoon down --keep-jobs`, then `tycoon up`" if service in self.pids else "`tycoon up`"
        return f"Run {steps}. Its log is {processes.log_path(self._home, service)}."

    def redis(self) -> Iterator[Finding]:
        durable = "answers, and syncs each write before it replies."
        if self.local and self.local.redis_url:
            redis_server.check(self.local.redis_url)
            self.answering.add("redis")
            yield Finding("redis", "ok", f"{redis_server.without_secrets(self.local.redis_url)} {durable}")
        elif "redis" in self.pids:
            try:
                with redis_server.own_url(self._home) as url:
                    redis_server.check(url)
            except Unavailable:
                yield Finding("redis", "fail", "It runs, but does not answer.", self._revival("redis"))
            else:
                self.answering.add("redis")
                yield Finding("redis", "ok", f"It {durable}")
        elif self.pids:
            yield Finding("redis", "fail", "It is not running.", self._revival("redis"))
        elif program := redis_server.find():
            yield Finding("redis", "ok", f"Found {program}.")
        else:
            hint = "`tycoon up` fetches one from conda-forge. Offline, install it or pass --redis URL."
            yield Finding("redis", "warn", "There is no redis-server on PATH or in the cache.", hint)

    def network(self) -> Iterator[Finding]:
        local = self.local
        if local and local.joined and {BROKER, "agent"} <= self.answering:
            if self._listed and self._listed.state != "down":
                self.answering.add("link")
                yield Finding("link", "ok", f"The broker has {local.host} up.")
            else:
                yield Finding("link", "fail", f"The broker has {local.host} down.", self._revival("agent"))
        if not (local and local.listen and set(local.listeners) <= self.answering):
            return
        outsider = Session(local.cluster, "", local.key("agent"), local.public_urls(), local.ca)
        try:
            for service in local.listeners:
                self.ask(local.audience(service), routes.HEALTH, outsider)
        except Unavailable as error:
            hint = "Behind NAT that may be so only from here. If not, see `tycoon up --listen --advertise`."
            yield Finding("network", "warn", error.detail, hint)
        else:
            ports = ", ".join(str(local.ports[service]) for service in local.listeners)
            yield Finding(
                "network", "ok", f"TLS answers at {local.address}. Firewalls must let in TCP {ports}."
            )

    def own_host(self) -> HostInfo | None:
        if not (self.local and {BROKER, "agent", "link" if self.local.joined else "redis"} <= self.answering):
            return None
        return self._listed

    @cached_property
    def _listed(self) -> HostInfo | None:
        assert self.local
        return next((host for host in self.ask(BROKER, routes.HOSTS) if host.name == self.local.host), None)
