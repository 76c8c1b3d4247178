"""Turns a result or a refusal into an HTTP response."""

import msgspec
from aiohttp import hdrs, web

from tycoon_core import routes
from tycoon_core.errors import TooMany, TycoonError, Unauthenticated
from tycoon_core.service.connections import Request

_MAX_DETAIL_CHARS = 4000


def reply(request: Request, result: object) -> web.Response:
    if routes.MSGPACK in request.headers.get(hdrs.ACCEPT, ""):
        body, media = msgspec.msgpack.encode(result), routes.MSGPACK
    else:
        body, media = msgspec.json.encode(result), routes.JSON
    request.connection.buffers(len(body))
    return web.Response(body=body, content_type=media)


def refusal(error: TycoonError) -> web.Response:
    problem = error.problem()
    # It may quote the request, of any length and with bytes that are not UTF-8.
    problem.detail, problem.hint = (
        text[:_MAX_DETAIL_CHARS].encode(errors="replace").decode() for text in (problem.detail, problem.hint)
    )
    response = web.Response(
        status=error.status, body=msgspec.json.encode(problem), content_type="application/problem+json"
    )
    if isinstance(error, Unauthenticated):
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    if isinstance(error, TooMany):
        response.headers[hdrs.RETRY_AFTER] = str(error.retry_after_s)
    return response
