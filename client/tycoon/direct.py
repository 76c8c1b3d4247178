"""Reaching a job's hosts while the broker is down.

The home keeps the hosts' addresses as last seen, and any host that answers tells of those that came since.
"""

import contextlib
import math
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from tycoon.home import Home
from tycoon.session import Session, Steps
from tycoon_core import routes, tokens
from tycoon_core.errors import Conflict, InvalidInput, NotFound, Unauthenticated, Unavailable
from tycoon_core.files import Document, read_document, write_document
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.messages.specs import BidRequest

_TIMEOUT_S = 3
_FRESH_S = 60
_SUMMED = (
    "spent",
    "paying",
    "wanted_cores",
    "paid_cores",
    "measured_cores",
    "cpu_s",
    "paid_gpus",
    "measured_gpus",
)


class KnownHosts(Document, tag="tycoon.hosts.v1"):
    urls: dict[str, str]


class DirectLine:
    def __init__(self, home: Home, session: Session) -> None:
        self._path = home.path / "hosts.json"
        self._session = session
        self._urls: dict[str, str] | None = None
        self._asked_at = -math.inf

    @property
    def urls(self) -> dict[str, str]:
        """By host name. The file is only a cache, so one that cannot be read or written is no fault."""
        if self._urls is None:
            prefix = tokens.host_principal("")
            given = self._session.urls.items()
            self._urls = {name.removeprefix(prefix): url for name, url in given if name.startswith(prefix)}
            with contextlib.suppress(OSError, InvalidInput):
                self._urls = read_document(self._path, KnownHosts).urls | self._urls
        return self._urls

    def remember(self, urls: Mapping[str, str]) -> None:
        if not urls.items() <= self.urls.items():
            self._urls = dict(urls)
            with contextlib.suppress(OSError):
                write_document(self._path, KnownHosts(self._urls))

    def learn(self, job: JobInfo, *, is_new: bool) -> Steps[None]:
        """Ask the broker where the hosts are, if the job is at one that is new here, or may yet go to one."""
        may_move = is_new and job.host is None and time.monotonic() - self._asked_at > _FRESH_S
        if may_move or any(host not in self.urls for host in job.hosts):
            self._asked_at = time.monotonic()
            with contextlib.suppress(Unavailable):
                self.remember((yield from self._session.call(tokens.BROKER, routes.HOST_ADDRESSES)))

    def bid(self, job_id: int, request: BidRequest) -> Steps[JobInfo | None]:
        """Bid at the job's host, or at each of an array's. None if no host that answers has the job."""
        head = urlsplit(self._session.urls[tokens.BROKER]).hostname
        # The broker's own machine is the likeliest to be down.
        line = sorted(self.urls.items(), key=lambda host: urlsplit(host[1]).hostname == head)
        total, has_peers = None, False
        for name, url in line:
            audience = tokens.host_principal(name)
            self._session.urls[audience] = url
            with contextlib.suppress(Unavailable, Unauthenticated):
                # An attempt that has ended may have a successor.
                with contextlib.suppress(NotFound, Conflict):
                    info = yield from self._session.call(
                        audience, routes.BID, request, timeout_s=_TIMEOUT_S, id=job_id
                    )
                    if info.host:
                        return info
                    total = _add(total, info)
                if not has_peers:
                    peers = yield from self._session.call(
                        audience, routes.HOST_ADDRESSES, timeout_s=_TIMEOUT_S
                    )
                    line.extend([peer for peer in peers.items() if peer not in line])
                    has_peers = True
        return total


def _add(total: JobInfo | None, part: JobInfo) -> JobInfo:
    if total and part.hosts[0] not in total.hosts:
        total.hosts += part.hosts
        for field in _SUMMED:
            setattr(total, field, getattr(total, field) + getattr(part, field))
    return total or part
