"""What a process tells monitoring, without a key: that it lives, whether it is ready, and its figures."""

import math
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from aiohttp import web

from tycoon_core import __version__
from tycoon_core.errors import Unavailable
from tycoon_core.routes import JSON
from tycoon_core.service import metrics
from tycoon_core.service.metrics import Figure

Checks = dict[str, bool]
_FRESH_S = 1
"""Some figures walk all jobs, and anyone may ask, so a reply is reused for this long."""


class Monitor:
    """A service adds functions to `checks` and `figures`. They are called only when someone asks."""

    def __init__(self, service: str) -> None:
        self._service = service
        self.checks: list[Callable[[], Checks]] = []
        self.figures: list[Callable[[], Iterable[Figure]]] = [self._own_figures]
        self.replies: dict[str, Callable[[web.BaseRequest], web.Response]] = {
            "/livez": lambda _: self._json(200),
            "/readyz": self._readiness,
            "/metrics": self._metrics,
        }
        self._page, self._made_at = b"", -math.inf

    def watch_store(self, check_writable: Callable[[], None]) -> None:
        """For a process that leads."""
        syncs = Figure(
            "store_sync_seconds", "Batches written to Redis's disk", metrics.syncs, kind="histogram"
        )
        self.checks.append(lambda: head_checks(check_writable, leads=True))
        self.figures.append(lambda: [syncs])

    def _checked(self) -> Checks:
        return {name: passed for check in self.checks for name, passed in check().items()}

    def _json(self, status: int, **fields: object) -> web.Response:
        body = msgspec.json.encode({"service": self._service, "version": __version__, **fields})
        return web.Response(status=status, body=body, content_type=JSON)

    def _readiness(self, _: web.BaseRequest) -> web.Response:
        ready = all((checks := self._checked()).values())
        return self._json(200 if ready else Unavailable.status, ready=ready, checks=checks)

    def _metrics(self, _: web.BaseRequest) -> web.Response:
        if time.monotonic() - self._made_at >= _FRESH_S:
            self._page = metrics.render(figure for figures in self.figures for figure in figures())
            self._made_at = time.monotonic()
        return web.Response(body=self._page, headers={"Content-Type": metrics.MEDIA_TYPE})

    def _own_figures(self) -> Iterator[Figure]:
        checks = self._checked()
        yield Figure(
            "info", "What this process is", {(self._service, __version__): 1}, ("service", "version")
        )
        yield Figure("ready", "Whether every check passes", all(checks.values()))
        yield Figure("check", "Whether a check of readiness passes", checks, ("check",))
        yield Figure("events", "Lines of the log", metrics.events, ("event",), "counter")
        yield Figure("requests", "Requests answered", metrics.requests, ("route", "status"), "counter")
        yield Figure(
            "request_seconds",
            "Time to answer, without calls that asked to wait",
            metrics.request_times,
            ("route",),
            "histogram",
        )


def head_checks(check_writable: Callable[[], None], *, leads: bool) -> Checks:
    """A full disk hides how Redis is, since Redis is not asked to write then."""
    try:
        check_writable()
    except Unavailable as trouble:
        return {"leader": leads, "redis": False, "disk": trouble.code != "disk_full"}
    return {"leader": leads, "redis": True, "disk": True}
