"""Asks a home's services how they are, as the home's own administrator or host."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, TypeVar

import msgspec

from tycoon.home import Home
from tycoon.transport import Transport
from tycoon_cli.cluster import processes, settings
from tycoon_cli.cluster.settings import Settings
from tycoon_core import heads, loopback, routes
from tycoon_core.errors import Unavailable
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.tokens import BANK, BROKER

T = TypeVar("T")
_READY_S = 120
_LOOPBACK_ANSWER_S = 0.5
_ANSWER_S = 5
_POLL_S = 0.02


class Inquiry:
    def __init__(self, home: Home, local: Settings, transport: Transport) -> None:
        self._home = home
        self._local = local
        self._transport = transport
        self._session = settings.own_session(home, local)

    def call(
        self,
        audience: str,
        route: routes.Route[T],
        message: msgspec.Struct | None = None,
        timeout_s: float = _ANSWER_S,
        **path: str,
    ) -> T:
        steps = self._session.call(
            audience, route, message, key=None, patience_s=0, timeout_s=timeout_s, **path
        )
        return self._transport.run(steps)

    def hosts(self) -> list[HostInfo]:
        return self.call(BROKER, routes.HOSTS)

    def own_host(self) -> HostInfo | None:
        """If the broker has it up."""
        up = (host for host in self.hosts() if host.state != "down")
        return next((host for host in up if host.name == self._local.host), None)

    def role(self, service: str, timeout_s: float = _LOOPBACK_ANSWER_S) -> Literal["up", "standby"]:
        """Of this home's own process, whichever one leads."""
        audience = self._local.audience(service)
        try:
            self._transport.run(
                self._session.call_at(self._local.url(service), audience, routes.HEALTH, timeout_s)
            )
        except Unavailable as error:
            if error.code != heads.STANDBY:
                raise
            return "standby"
        return "up"

    def await_ready(self, has_ended: Mapping[str, Callable[[], bool]]) -> None:
        """A joined host whose broker is away is as ready as it can be: its agent will keep trying."""
        deadline, trouble = time.monotonic() + _READY_S, ""
        while (asked_at := time.monotonic()) < deadline:
            for service, ended in has_ended.items():
                if ended():
                    raise processes.failure_to_start(self._home, service)
            try:
                if self._is_ready():
                    return
            except Unavailable as error:
                if error.code == "disk_full":
                    raise
                trouble = f" {error.detail}"
            # Listing a thousand hosts is slow, and must leave the broker time to link to them.
            time.sleep(_POLL_S + min(time.monotonic() - asked_at, _LOOPBACK_ANSWER_S))
        raise Unavailable(
            f"The cluster was not ready in {_READY_S} s.{trouble}",
            f"The logs are in {self._home.path / 'run'}.",
        )

    def _is_ready(self) -> bool:
        local = self._local
        for service in local.listeners:
            self.role(service)
        if not local.joined:
            self.call(BANK, routes.STATEMENT, timeout_s=_LOOPBACK_ANSWER_S, name=local.admin)
        if local.standby:
            return bool(self.call(BROKER, routes.HEALTH))
        try:
            return self.own_host() is not None
        except Unavailable:
            return local.joined is not None


@contextlib.contextmanager
def inquiry(home: Home, local: Settings) -> Iterator[Inquiry]:
    with contextlib.closing(Transport(loopback.Ports(local.urls().values, home.path))) as transport:
        yield Inquiry(home, local, transport)
