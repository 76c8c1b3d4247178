"""Serves routes over HTTP: who is calling, what they asked, and the reply or refusal, in JSON or msgpack."""

import asyncio
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web

from tycoon_core import __version__, routes
from tycoon_core.errors import (
    Forbidden,
    InvalidInput,
    NotFound,
    TooLarge,
    TycoonError,
    Unauthenticated,
    WrongMethod,
)
from tycoon_core.messages.accounts import Member, Role, check_idempotency_key
from tycoon_core.messages.jobs import Health, parse_job_id
from tycoon_core.service import openapi
from tycoon_core.service.listening import Listener

log = logging.getLogger(__name__)
R = TypeVar("R")
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}
_LAST_REPLIES_S = 0.05
_CLOSE_S = 2


class Call(NamedTuple):
    caller: Member
    http: web.Request

    @property
    def job_id(self) -> int:
        return parse_job_id(self.http.match_info["id"])

    @property
    def key(self) -> str | None:
        """The Idempotency-Key, within the caller's own namespace."""
        key = self.http.headers.get("Idempotency-Key")
        return None if key is None else f"{self.caller.name}/{check_idempotency_key(key)}"


def digest(request: msgspec.Struct) -> bytes:
    """Tells a repeated request from another one under the same idempotency key."""
    # Digests are stored, and a struct's own encoding changes as it gains fields, even ones that are left out.
    fields = msgspec.to_builtins(request, builtin_types=(bytes,), order="deterministic")
    return hashlib.blake2b(msgspec.msgpack.encode(fields), digest_size=16).digest()


class Api:
    def __init__(self, service: str, cluster: str, authenticate: Callable[[str], Awaitable[Member]]) -> None:
        self._service = service
        self._authenticate = authenticate
        self._routes: list[routes.Route[Any]] = [routes.HEALTH]
        self._app = web.Application(client_max_size=routes.MAX_BODY_BYTES)
        self._answering: set[asyncio.Task[Any]] = set()
        health = Health(service, cluster, __version__)

        async def answer_health(request: web.Request) -> web.StreamResponse:
            return _reply(request, health)

        async def answer_openapi(request: web.Request) -> web.StreamResponse:
            return _reply(request, openapi.document(service, self._routes))

        self._app.router.add_get(routes.HEALTH.path, answer_health)
        self._app.router.add_get("/openapi.json", answer_openapi)

    def add(
        self,
        route: routes.Route[R],
        handler: Callable[[Call, Any], Awaitable[R | AsyncIterator[R]]],
        roles: Sequence[Role],
    ) -> None:
        async def answer(call: Call) -> web.StreamResponse:
            result = await handler(call, await _parse(route, call.http))
            if route.reply is bytes:
                return await _stream(call.http, result)
            return _reply(call.http, result)

        self._routes.append(route)
        self.add_raw(route.method, route.path, answer, roles)

    def add_for_guests(self, route: routes.Route[R], handler: Callable[[str, Any], Awaitable[R]]) -> None:
        """For callers who have no key here yet. The handler gets their bearer token, and must judge it."""

        async def answer(token: str, request: web.Request) -> web.StreamResponse:
            return _reply(request, await handler(token, await _parse(route, request)))

        self._routes.append(route)
        self._add_guarded(route.method, route.path, answer)

    def add_raw(
        self,
        method: str,
        path: str,
        answer: Callable[[Call], Awaitable[web.StreamResponse]],
        roles: Sequence[Role],
    ) -> None:
        async def admit(token: str, request: web.Request) -> web.StreamResponse:
            caller = await self._authenticate(token)
            if caller.role not in roles:
                raise Forbidden(
                    f"This needs the role {' or '.join(roles)}; {caller.name} has the role {caller.role}."
                )
            return await answer(Call(caller, request))

        self._add_guarded(method, path, admit)

    def _add_guarded(
        self, method: str, path: str, answer: Callable[[str, web.Request], Awaitable[web.StreamResponse]]
    ) -> None:
        async def guarded(request: web.Request) -> web.StreamResponse:
            task = asyncio.current_task()
            assert task
            self._answering.add(task)
            try:
                scheme, _, token = request.headers.get("Authorization", "").partition(" ")
                if scheme.lower() != "bearer":
                    raise Unauthenticated(
                        "The request has no bearer token.",
                        f'Send "Authorization: Bearer $(tycoon token --for {self._service})".',
                    )
                return await answer(token.strip(), request)
            except TycoonError as error:
                return _refusal(error)
            except ConnectionError:
                return web.Response(status=499)
            except Exception:
                log.exception("%s %s failed", method, path)
                return _refusal(TycoonError(f"The {self._service} hit a bug.", "Its log has the traceback."))
            finally:
                self._answering.remove(task)

        self._app.router.add_route(method, path, guarded)

    async def _no_route(self, request: web.Request) -> web.StreamResponse:
        allowed = sorted(
            {route.method for route in self._routes if re.fullmatch(openapi.pattern(route), request.path)}
        )
        if not allowed:
            return _refusal(
                NotFound(f"The {self._service} has no such route.", "/openapi.json lists its routes.")
            )
        response = _refusal(WrongMethod(f"This route takes {' or '.join(allowed)}, not {request.method}."))
        response.headers["Allow"] = ", ".join(allowed)
        return response

    async def serve(self, listener: Listener) -> None:
        async def answer_ca(request: web.Request) -> web.StreamResponse:
            return web.Response(text=listener.ca, content_type="application/x-pem-file")

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(listener.headers)

        self._app.on_response_prepare.append(add_headers)
        self._app.on_shutdown.append(self._end_calls)
        if listener.ca:
            self._app.router.add_get(routes.CA_PATH, answer_ca)
        self._app.router.add_route("*", "/{rest:.*}", self._no_route)
        runner = web.AppRunner(self._app, access_log=None, shutdown_timeout=_CLOSE_S)
        await runner.setup()
        try:
            await listener.serve(runner)
        finally:
            await runner.cleanup()

    async def _end_calls(self, _: web.Application) -> None:
        """aiohttp fails if a handler ends just as its own wait for it does, so none is left to it."""
        if self._answering:
            await asyncio.wait(self._answering, timeout=_LAST_REPLIES_S)
        for task in self._answering:
            task.cancel()


async def _parse(route: routes.Route[Any], request: web.Request) -> Any:
    if route.request is None:
        return None
    try:
        if route.method == "GET":
            return msgspec.convert(dict(request.query), route.request, strict=False)
        if (request.content_length or 0) > routes.MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(routes.MAX_BODY_BYTES, request.content_length or 0)
        codec = msgspec.msgpack if request.headers.get("Content-Type") == routes.MSGPACK else msgspec.json
        return codec.decode(await request.read(), type=route.request)
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(f"A request has at most {routes.MAX_BODY_BYTES >> 20} MiB.") from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise InvalidInput(f"The request is malformed: {str(error)[:300]}.", "See /openapi.json.") from None


def _reply(request: web.Request, result: object) -> web.Response:
    if routes.MSGPACK in request.headers.get("Accept", ""):
        return web.Response(body=msgspec.msgpack.encode(result), content_type=routes.MSGPACK)
    return web.Response(body=msgspec.json.encode(result), content_type=routes.JSON)


async def _stream(request: web.Request, chunks: Any) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8", **_NO_SNIFFING})
    await response.prepare(request)
    try:
        async for chunk in chunks:
            await response.write(chunk)
    except TycoonError:
        # The status line is gone, so only a broken connection can say that the body is cut short.
        if request.transport:
            request.transport.close()
    return response


def _refusal(error: TycoonError) -> web.Response:
    return web.Response(
        status=error.status,
        body=msgspec.json.encode(error.problem()),
        content_type="application/problem+json",
        headers={"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthenticated) else None,
    )
