"""What a client can ask about hosts and prices, and what an administrator can change about a host."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Unpack

from tycoon import amounts, submission
from tycoon.account_operations import AccountOperations
from tycoon.direct import DirectLine
from tycoon.retries import OUTAGE_S
from tycoon.session import Pause, Steps
from tycoon_core import loopback, routes
from tycoon_core.messages.advice import QuoteLine, SchedulerCounts
from tycoon_core.messages.hosts import HostChange, HostInfo, PricePoint, PricesQuery
from tycoon_core.tokens import BROKER

_DRAIN_POLL_S = 0.25


class HostOperations(AccountOperations):
    @cached_property
    def direct(self) -> DirectLine:
        return DirectLine(self.home, self.session)

    def own_ports(self) -> loopback.Ports | None:
        """Only a home that runs services knows whose they are."""
        home, urls = self.home.path, self.session.own_urls
        return loopback.Ports(urls, home) if os.path.exists(home / "local.json") else None

    def hosts(self) -> Steps[list[HostInfo]]:
        """Every host, with its price."""
        listed = yield from self.session.call(BROKER, routes.HOSTS)
        self.direct.remember({host.name: host.url for host in listed})
        return listed

    def host(self, name: str) -> Steps[HostInfo]:
        """One host."""
        return self.session.call(BROKER, routes.HOST, name=name)

    def prices(self, host: str, since: amounts.Duration = "1h") -> Steps[list[PricePoint]]:
        """A host's price in each recent minute in which it was not free, oldest first."""
        return self.session.call(BROKER, routes.PRICES, PricesQuery(amounts.seconds(since)), name=host)

    def quote(self, **size: Unpack[submission.Asked]) -> Steps[list[QuoteLine]]:
        """What each urgency, and `bid` if given, would buy a job of this size now."""
        submission.check_options(size, submission.Asked)
        return self.session.call(BROKER, routes.QUOTE_REQUEST, submission.make_wants(size))

    def scheduler(self) -> Steps[SchedulerCounts]:
        """How much work placement has done, and how much it has been spared."""
        return self.session.call(BROKER, routes.SCHEDULER)

    def change_host(
        self,
        name: str,
        *,
        draining: bool | None = None,
        evict: bool = False,
        labels: Mapping[str, str | None] | None = None,
        dedicated: str | None = None,
        allowed: Iterable[str] | None = None,
    ) -> Steps[HostInfo]:
        """Change the settings that are given (administrators). A label set to None is removed."""
        change = HostChange(
            draining=draining,
            evict=evict,
            labels=dict(labels) if labels else None,
            dedicated=dedicated,
            allowed=[allowed] if isinstance(allowed, str) else list(allowed or ()) or None,
        )
        return self.session.call(BROKER, routes.CHANGE_HOST, change, name=name)

    def drain(self, name: str, *, wait: bool = False) -> Steps[HostInfo]:
        """Have a host take no new jobs (administrators). With `wait`, return once its last has ended."""
        info = yield from self.change_host(name, draining=True)
        while wait and info.jobs and info.draining:
            yield Pause(_DRAIN_POLL_S)
            info = yield from self.session.call(BROKER, routes.HOST, patience_s=OUTAGE_S, name=name)
        return info
