"""Serves the dashboard's files, which hold nothing private, and says what its token may do."""

import functools
from pathlib import Path

from aiohttp import web

from tycoon_broker.directory import DirectoryCopy
from tycoon_core import routes
from tycoon_core.service.web import Api

_FOLDER = Path(__file__).with_name("page")
_MEDIA = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    "": "text/plain",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
ROUTES = (
    *(routes.EVENTS, routes.CHANGES, routes.OVERVIEW, routes.PRICES),
    *(routes.JOBS, routes.JOB, routes.WHY, routes.OUTPUT, routes.PREVIEW, routes.BID),
)
"""A browser keeps a token less safely than a home keeps a key, so its token can run and stop nothing."""


def add_to(api: Api, directory: DirectoryCopy) -> None:
    api.authenticate_at.update(dict.fromkeys(ROUTES, directory.authenticate_watcher))
    paths = {f"/{file.relative_to(_FOLDER)}": file for file in _FOLDER.rglob("*") if file.is_file()}
    for path, file in (paths | dict.fromkeys(("", "/"), _FOLDER / "index.html")).items():
        if file.suffix in _MEDIA:
            # Read now, or an upgrade on disk would put a new page in front of this broker.
            api.add_page(
                routes.DASHBOARD_PATH + path, functools.partial(_reply, file.read_bytes(), file.suffix)
            )


def _reply(body: bytes, suffix: str, _: web.Request) -> web.Response:
    return web.Response(body=body, content_type=_MEDIA[suffix], charset="utf-8", headers=_HEADERS)
