"""Reads a request within its route's limits. What is too large is refused before it is read or decoded."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError, HttpVersion11

from tycoon_core import routes, shapes
from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.service.connections import Request
from tycoon_core.units import format_duration, format_size

T = TypeVar("T")
_USUAL_BYTES = 1 << 20
_DOCUMENTS = (
    *(routes.APPLY_POLICY, routes.ADD_TEAM, routes.CHANGE_TEAM),
    *(routes.QUOTE_REQUEST, routes.CHANGE_HOST, routes.CLAIM),
)
_MOST_BYTES: dict[routes.Route[Any] | None, int] = {
    routes.SUBMIT: routes.MAX_BODY_BYTES,
    routes.REDEEM: 4 << 10,
    **dict.fromkeys(_DOCUMENTS, 8 << 20),
}
_ARRIVAL_S = 600


def most_bytes(route: routes.Route[Any] | None) -> int:
    return _MOST_BYTES.get(route, _USUAL_BYTES)


@contextlib.contextmanager
def reading(request: Request) -> Iterator[None]:
    """The caller answers for what arrives meanwhile."""
    connection = request.connection
    connection.counts_input = False
    connection.buffers(0)
    try:
        yield
    finally:
        connection.counts_input = True


def invite(request: Request) -> None:
    """A caller that has sent `Expect: 100-continue` holds its body back until it hears this."""
    expects = request.version == HttpVersion11 and request.headers[hdrs.EXPECT].lower() == "100-continue"
    if expects and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def size_of(route: routes.Route[Any] | None, request: Request) -> int:
    """The most of the body that will be read."""
    if not request.body_exists:
        return 0
    size, most = request.content_length, most_bytes(route)
    return most if size is None else size * (size <= most)


async def parse(route: routes.Route[Any], request: Request) -> Any:
    if route.request is None:
        return None
    if route.method == "GET":
        try:
            return msgspec.convert(dict(request.query), route.request, strict=False)
        except ValueError as error:
            raise _malformed(error) from None
    if request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower() != "identity":
        raise InvalidInput("A request cannot be compressed.", "Send it without a Content-Encoding.")
    try:
        body = request.content.read_nowait() if request.content.is_eof() else await _receive(route, request)
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise _malformed(error) from None
    _check_size(route, len(body))
    return decode(body, request.headers.get(hdrs.CONTENT_TYPE), route.request)


def decode(body: bytes, media: str | None, kind: type[T]) -> T:
    try:
        if media == routes.MSGPACK:
            shapes.check_msgpack(body)
            return msgspec.msgpack.decode(body, type=kind)
        shapes.check_json(body)
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise _malformed(error) from None


def _malformed(error: Exception) -> InvalidInput:
    return InvalidInput(f"The request is malformed: {str(error)[:300]}.", "See /openapi.json.")


async def _receive(route: routes.Route[Any], request: Request) -> bytes:
    _check_size(route, request.content_length or 0)
    if not request.transport:
        raise ConnectionResetError
    body = bytearray()
    try:
        with reading(request):
            async with asyncio.timeout(_ARRIVAL_S):
                while chunk := await request.content.readany():
                    body += chunk
                    _check_size(route, len(body))
    except TimeoutError:
        raise InvalidInput(
            f"The request's body did not arrive within {format_duration(_ARRIVAL_S)}."
        ) from None
    return bytes(body)


def _check_size(route: routes.Route[Any] | None, size_bytes: int) -> None:
    if size_bytes > most_bytes(route):
        raise TooLarge(f"A request to this route has at most {format_size(most_bytes(route))}.")
