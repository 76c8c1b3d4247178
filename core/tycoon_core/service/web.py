"""Serves routes over HTTP: who is calling, what they asked, and the reply or refusal, in JSON or msgpack."""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from aiohttp import web

from tycoon_core import __version__, heads, routes
from tycoon_core.errors import (
    Forbidden,
    InvalidInput,
    NotFound,
    TooMany,
    TycoonError,
    Unauthenticated,
    WrongMethod,
)
from tycoon_core.messages.accounts import Member, Role, check_idempotency_key
from tycoon_core.messages.jobs import Health, parse_job_id
from tycoon_core.service import bodies, deeds, metrics, openapi
from tycoon_core.service.connections import STRANGERS, capacity
from tycoon_core.service.listening import HTTP_OPTIONS, Listener
from tycoon_core.service.monitor import Monitor
from tycoon_core.service.turns import Turns
from tycoon_core.tokens import BROKER_PRINCIPAL

log = logging.getLogger(__name__)
R = TypeVar("R")
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}
_LAST_REPLIES_S = 0.05
_CLOSE_S = 2
_MAX_DETAIL_CHARS = 4000
_ASKS_TO_WAIT = re.compile(r"wait_s=[0.]*[1-9]")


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
    try:
        fields = msgspec.to_builtins(request, builtin_types=(bytes,), order="deterministic")
        return hashlib.blake2b(msgspec.msgpack.encode(fields), digest_size=16).digest()
    except (OverflowError, TypeError) as error:  # JSON has larger numbers, and msgpack stranger keys.
        raise InvalidInput(f"The request has a value that no field takes: {error}.") from None


class Api:
    def __init__(self, service: str, cluster: str, authenticate: Callable[[str], Awaitable[Member]]) -> None:
        self._service = service
        self._authenticate = authenticate
        self.authenticate_at: dict[routes.Route[Any] | None, Callable[[str], Awaitable[Member]]] = {}
        """For routes that take other tokens too."""
        self._routes: list[routes.Route[Any]] = [routes.HEALTH]
        self._sockets: list[str] = []
        self._app = web.Application()
        self._answering: set[asyncio.Task[Any]] = set()
        self._turns = Turns(capacity() // 2)
        health = Health(service, cluster, __version__)
        document = cache(lambda: openapi.document(service, self._routes, self._sockets))
        self._add_public("GET", routes.HEALTH.path, lambda request: _reply(request, health))
        self._add_public("GET", "/openapi.json", lambda request: _reply(request, document()))
        self.monitor = Monitor(service if service in heads.SERVICES else "agent")
        for path, reply in self.monitor.replies.items():
            self._add_public("GET", path, reply)

    def add(
        self,
        route: routes.Route[R],
        handler: Callable[[Call, Any], Awaitable[R | AsyncIterator[R]]],
        roles: Sequence[Role],
    ) -> None:
        gives_output = route is routes.OUTPUT or route is routes.LOGS

        async def answer(call: Call) -> web.StreamResponse:
            message = await bodies.parse(route, call.http)
            if gives_output and call.caller.role != "broker" and not getattr(message, "wait_s", 0):
                result = await self._turns.fetch_page(call.caller.name, partial(handler, call, message))
            else:
                result = await handler(call, message)
            if route in deeds.EVENTS:
                deeds.note(route, call.caller.name, call.http.match_info, message, result)
            if route.reply is bytes:
                return await self._stream(call, result, route.media)
            response = _reply(call.http, result)
            self._turns.sent(call.caller.name, len(cast(bytes, response.body)))
            return response

        self._routes.append(route)
        self._add_for_members(route.method, route.path, answer, roles, route)

    def add_for_guests(self, route: routes.Route[R], handler: Callable[[str, Any], Awaitable[R]]) -> None:
        """For callers who have no key here yet. The handler gets their bearer token, and must judge it."""

        async def answer(request: web.Request) -> web.StreamResponse:
            result = await handler(self._token(request), body := await bodies.parse(route, request))
            if route in deeds.EVENTS:
                deeds.note(route, None, request.match_info, body, result)
            return _reply(request, result)

        def admit(request: web.Request) -> Awaitable[web.StreamResponse]:
            return self._in_turn(STRANGERS, request, partial(answer, request), route)

        self._routes.append(route)
        self._add_guarded(route.method, route.path, admit)

    def add_page(self, path: str, reply: Callable[[web.Request], web.Response]) -> None:
        """For a file that anyone may read, and that is no part of the API."""
        self._add_public("GET", path, reply)

    def add_raw(
        self,
        method: str,
        path: str,
        answer: Callable[[Call], Awaitable[web.StreamResponse]],
        roles: Sequence[Role],
    ) -> None:
        """For a WebSocket, which sets limits of its own on what it reads."""

        async def take_over(call: Call) -> web.StreamResponse:
            with bodies.reading(call.http):
                return await answer(call)

        self._sockets.append(path)
        self._add_for_members(method, path, take_over, roles)

    def _add_for_members(
        self,
        method: str,
        path: str,
        answer: Callable[[Call], Awaitable[web.StreamResponse]],
        roles: Sequence[Role],
        route: routes.Route[Any] | None = None,
    ) -> None:
        async def admit(request: web.Request) -> web.StreamResponse:
            try:
                caller = await self.authenticate_at.get(route, self._authenticate)(self._token(request))
                if caller.role not in roles:
                    raise Forbidden(
                        f"This needs the role {' or '.join(roles)}; {caller.name} has the role {caller.role}."
                    )
            except TycoonError as refusal:
                return await self._reply_in_turn(request, partial(_refusal, refusal))
            bodies.connection_of(request).belongs_to(caller.name)
            return await self._in_turn(caller.name, request, partial(answer, Call(caller, request)), route)

        self._add_guarded(method, path, admit)

    def _add_public(self, method: str, path: str, reply: Callable[[web.Request], web.Response]) -> None:
        for each in (method, "HEAD") if method == "GET" else (method,):
            self._add_guarded(
                each, path, lambda request: self._reply_in_turn(request, partial(reply, request))
            )

    def _reply_in_turn(
        self, request: web.Request, reply: Callable[[], web.Response]
    ) -> Awaitable[web.StreamResponse]:
        """A flood of calls that need no key, or are refused, waits for its turns like any other."""

        async def answer() -> web.StreamResponse:
            return reply()

        return self._turns.take(STRANGERS, answer)

    async def _in_turn(
        self,
        name: str,
        request: web.Request,
        answer: Callable[[], Awaitable[web.StreamResponse]],
        route: routes.Route[Any] | None,
    ) -> web.StreamResponse:
        def begin() -> Awaitable[web.StreamResponse]:
            if route is None or route.method != "GET":  # A change is seen through, whoever hangs up.
                bodies.connection_of(request).on_lost = None
            return answer()

        if name == BROKER_PRINCIPAL:  # It calls for everyone, in the turns that they took there.
            return await begin()
        try:
            return await self._turns.take(name, begin, route, bodies.size_of(route, request))
        except TooMany as refusal:
            return await self._reply_in_turn(request, partial(_refusal, refusal))

    async def _stream(self, call: Call, chunks: Any, media: str) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": f"{media}; charset=utf-8", **_NO_SNIFFING})
        await response.prepare(call.http)
        try:
            async for chunk in chunks:
                if media != routes.EVENT_STREAM:  # That checks its token for each page, and says why it ends.
                    await self._check_key_holds(call.http)
                bodies.connection_of(call.http).buffers(len(chunk))
                self._turns.sent(call.caller.name, len(chunk))
                await response.write(chunk)
                await self._turns.take_again(call.caller.name)
        except TycoonError:
            # The status line is gone, so only a broken connection can say that the body is cut short.
            if call.http.transport:
                call.http.transport.close()
        return response

    async def _check_key_holds(self, request: web.Request) -> None:
        """A stream may outlast its token, but not the key."""
        try:
            await self._authenticate(self._token(request))
        except Unauthenticated as refusal:
            if refusal.code != "token_expired":
                raise

    def _token(self, request: web.Request) -> str:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "The request has no bearer token.",
                f'Send "Authorization: Bearer $(tycoon token --for {self._service})".',
            )
        return token.strip()

    def _add_guarded(
        self, method: str, path: str, answer: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> None:
        async def guarded(request: web.Request) -> web.StreamResponse:
            task = asyncio.current_task()
            assert task
            connection = None
            self._answering.add(task)
            try:
                connection = bodies.connection_of(request)
                connection.on_lost = task.cancel
                return await answer(request)
            except TycoonError as error:
                return _refusal(error)
            except ConnectionError:
                return web.Response(status=499)
            except Exception:
                log.exception("%s %s failed", method, path)
                return _refusal(TycoonError(f"The {self._service} hit a bug.", "Its log has the traceback."))
            finally:
                if connection:
                    connection.on_lost = None
                self._answering.remove(task)

        async def counted(request: web.Request) -> web.StreamResponse:
            began = time.monotonic()
            response = await guarded(request)
            metrics.requests[label, response.status] += 1
            # A stream or a long poll lasts as long as its caller wants, which says nothing about the service.
            if not response.prepared and not _ASKS_TO_WAIT.search(request.rel_url.raw_query_string):
                metrics.request_times[label].add(time.monotonic() - began)
            return response

        label = "other" if method == "*" else f"{method} {path}"
        self._app.router.add_route(method, path, counted)

    def _no_route(self, request: web.Request) -> web.Response:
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
        def answer_ca(request: web.Request) -> web.Response:
            return web.Response(text=listener.ca, content_type="application/x-pem-file")

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(listener.headers)

        self._app.on_response_prepare.append(add_headers)
        self._app.on_shutdown.append(self._end_calls)
        if listener.ca:
            self._add_public("GET", routes.CA_PATH, answer_ca)
        self._add_public("*", r"/{rest:[\s\S]*}", self._no_route)
        runner = web.AppRunner(self._app, shutdown_timeout=_CLOSE_S, **HTTP_OPTIONS)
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


def _reply(request: web.Request, result: object) -> web.Response:
    if routes.MSGPACK in request.headers.get("Accept", ""):
        body, media = msgspec.msgpack.encode(result), routes.MSGPACK
    else:
        body, media = msgspec.json.encode(result), routes.JSON
    bodies.connection_of(request).buffers(len(body))
    return web.Response(body=body, content_type=media)


def _refusal(error: TycoonError) -> web.Response:
    problem = error.problem()
    # It may quote the request, of any length and with bytes that are not UTF-8.
    problem.detail, problem.hint = (
        text[:_MAX_DETAIL_CHARS].encode(errors="replace").decode() for text in (problem.detail, problem.hint)
    )
    response = web.Response(
        status=error.status, body=msgspec.json.encode(problem), content_type="application/problem+json"
    )
    if isinstance(error, Unauthenticated):
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, TooMany):
        response.headers["Retry-After"] = str(error.retry_after_s)
    return response
