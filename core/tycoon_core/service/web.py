"""Serves routes over HTTP: who is calling, what they asked, and the reply or refusal, in JSON or msgpack."""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import hdrs, web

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
from tycoon_core.service import bodies, deeds, metrics, openapi, replies
from tycoon_core.service.connections import STRANGERS, Request, capacity, connection_of
from tycoon_core.service.listening import Listener
from tycoon_core.service.monitor import Monitor
from tycoon_core.service.routing import Router
from tycoon_core.service.turns import Turns
from tycoon_core.tokens import BROKER_PRINCIPAL

log = logging.getLogger(__name__)
R = TypeVar("R")
_PEM = "application/x-pem-file"
_CALLER_LEFT = 499
_LAST_REPLIES_S = 0.05
_ASKS_TO_WAIT = re.compile(r"wait_s=[0.]*[1-9]")


class Call(NamedTuple):
    caller: Member
    http: Request

    @property
    def job_id(self) -> int:
        return parse_job_id(self.http.match_info["id"])

    @property
    def key(self) -> str | None:
        """The Idempotency-Key, within the caller's own namespace."""
        key = self.http.headers.get("Idempotency-Key")
        return None if key is None else f"{self.caller.name}/{check_idempotency_key(key)}"


class _Endpoint(NamedTuple):
    """`label` names it in the metrics."""

    label: str
    answer: Callable[[Request], Awaitable[web.StreamResponse]]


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
        self._router = Router[_Endpoint]()
        self._no_route = _Endpoint("other", partial(self._reply_in_turn, self._refuse_path)), dict[str, str]()
        self._headers: dict[str, str] = {}
        self._answering: set[asyncio.Task[Any]] = set()
        self._turns = Turns(capacity() // 2)
        health = Health(service, cluster, __version__)
        document = cache(lambda: openapi.document(service, self._routes, self._sockets))
        self.add_page(routes.HEALTH.path, lambda request: replies.reply(request, health))
        self.add_page("/openapi.json", lambda request: replies.reply(request, document()))
        self.monitor = Monitor(service if service in heads.SERVICES else "agent")
        for path, reply in self.monitor.replies.items():
            self.add_page(path, reply)

    def add(
        self,
        route: routes.Route[R],
        handler: Callable[[Call, Any], Awaitable[R | AsyncIterator[R]]],
        roles: Sequence[Role],
    ) -> None:
        gives_output = route is routes.OUTPUT or route is routes.LOGS

        async def answer(call: Call) -> web.StreamResponse:
            caller, request = call
            if route.method != "GET":  # A change is seen through, whoever hangs up.
                request.connection.on_lost = None
            message = await bodies.parse(route, request)
            if gives_output and caller.role != "broker" and not getattr(message, "wait_s", 0):
                result = await self._turns.fetch_page(caller.name, partial(handler, call, message))
            else:
                result = await handler(call, message)
            if route in deeds.EVENTS:
                deeds.note(route, caller.name, request.match_info, message, result)
            if route.reply is bytes:
                return await self._stream(call, result, route.media)
            response = replies.reply(request, result)
            self._turns.sent(caller.name, request.connection.buffered_bytes)
            return response

        self._routes.append(route)
        self._add(route.method, route.path, partial(self._admit, answer, roles, route))

    def add_for_guests(self, route: routes.Route[R], handler: Callable[[str, Any], Awaitable[R]]) -> None:
        """For callers who have no key here yet. The handler gets their bearer token, and must judge it."""

        async def answer(request: Request) -> web.StreamResponse:
            request.connection.on_lost = None
            result = await handler(self._token(request), body := await bodies.parse(route, request))
            if route in deeds.EVENTS:
                deeds.note(route, None, request.match_info, body, result)
            return replies.reply(request, result)

        def admit(request: Request) -> Awaitable[web.StreamResponse]:
            size = bodies.size_of(route, request)
            return self._turns.take(STRANGERS, partial(answer, request), route, size)

        self._routes.append(route)
        self._add(route.method, route.path, admit)

    def add_page(self, path: str, reply: Callable[[Any], web.Response]) -> None:
        """For what anyone may read. `reply` gets the request."""
        for method in ("GET", "HEAD"):
            self._add(method, path, partial(self._reply_in_turn, reply))

    def add_raw(
        self,
        method: str,
        path: str,
        answer: Callable[[Call], Awaitable[web.StreamResponse]],
        roles: Sequence[Role],
    ) -> None:
        """For a WebSocket, which sets limits of its own on what it reads."""

        async def take_over(call: Call) -> web.StreamResponse:
            call.http.connection.on_lost = None
            with bodies.reading(call.http):
                return await answer(call)

        self._sockets.append(path)
        self._add(method, path, partial(self._admit, take_over, roles, None))

    async def serve(self, listener: Listener) -> None:
        self._headers = listener.headers
        if ca := listener.ca:
            self.add_page(routes.CA_PATH, lambda _: web.Response(text=ca, content_type=_PEM))
        await listener.serve(self._answer, self._end_calls)

    def _add(
        self, method: str, path: str, answer: Callable[[Request], Awaitable[web.StreamResponse]]
    ) -> None:
        self._router.add(method, path, _Endpoint(f"{method} {path}", answer))

    async def _answer(self, request: Request) -> web.StreamResponse:
        """Every request passes here. Unless its route says otherwise, it ends when its caller hangs up."""
        began, task, url = time.monotonic(), asyncio.current_task(), request.rel_url
        assert task
        if not (connection := connection_of(request)):
            return web.Response(status=_CALLER_LEFT)
        (label, answer), request.match_info = (
            self._router.find(request.method, url.path_safe) or self._no_route
        )
        request.connection, connection.on_lost = connection, task.cancel
        self._answering.add(task)
        try:
            if hdrs.EXPECT in request.headers:
                bodies.invite(request)
            response = await answer(request)
        except TycoonError as error:
            response = replies.refusal(error)
        except ConnectionError:
            response = web.Response(status=_CALLER_LEFT)
        except Exception:
            log.exception("%s failed", label)
            bug = TycoonError(f"The {self._service} hit a bug.", "Its log has the traceback.")
            response = replies.refusal(bug)
        finally:
            connection.on_lost = None
            self._answering.remove(task)
        metrics.requests[label, response.status] += 1
        if not response.prepared:
            if self._headers:
                response.headers.update(self._headers)
            # A stream or a long poll lasts as long as its caller wants, which says nothing about the service.
            if not (url.raw_query_string and _ASKS_TO_WAIT.search(url.raw_query_string)):
                metrics.request_times[label].add(time.monotonic() - began)
        return response

    async def _admit(
        self,
        answer: Callable[[Call], Awaitable[web.StreamResponse]],
        roles: Sequence[Role],
        route: routes.Route[Any] | None,
        request: Request,
    ) -> web.StreamResponse:
        try:
            caller = await self.authenticate_at.get(route, self._authenticate)(self._token(request))
            if caller.role not in roles:
                raise Forbidden(
                    f"This needs the role {' or '.join(roles)}; {caller.name} has the role {caller.role}."
                )
        except TycoonError as refusal:
            return await self._reply_in_turn(replies.refusal, refusal)
        request.connection.belongs_to(caller.name)
        work = partial(answer, Call(caller, request))
        if caller.name == BROKER_PRINCIPAL:  # It calls for everyone, in the turns that they took there.
            return await work()
        try:
            return await self._turns.take(caller.name, work, route, bodies.size_of(route, request))
        except TooMany as refusal:
            return await self._reply_in_turn(replies.refusal, refusal)

    def _reply_in_turn(self, reply: Callable[[R], web.Response], to: R) -> Awaitable[web.StreamResponse]:
        """A flood of calls that need no key, or are refused, waits for its turns like any other."""

        async def answer() -> web.StreamResponse:
            return reply(to)

        return self._turns.take(STRANGERS, answer)

    async def _stream(self, call: Call, chunks: Any, media: str) -> web.StreamResponse:
        headers = {"Content-Type": f"{media}; charset=utf-8", "X-Content-Type-Options": "nosniff"}
        response = web.StreamResponse(headers=headers | self._headers)
        await response.prepare(call.http)
        try:
            async for chunk in chunks:
                if media != routes.EVENT_STREAM:  # That checks its token for each page, and says why it ends.
                    await self._check_key_holds(call.http)
                call.http.connection.buffers(len(chunk))
                self._turns.sent(call.caller.name, len(chunk))
                await response.write(chunk)
                await self._turns.take_again(call.caller.name)
        except TycoonError:
            # The status line is gone, so only a broken connection can say that the body is cut short.
            if call.http.transport:
                call.http.transport.close()
        return response

    async def _check_key_holds(self, request: Request) -> None:
        """A stream may outlast its token, but not the key."""
        try:
            await self._authenticate(self._token(request))
        except Unauthenticated as refusal:
            if refusal.code != "token_expired":
                raise

    def _token(self, request: Request) -> str:
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "The request has no bearer token.",
                f'Send "Authorization: Bearer $(tycoon token --for {self._service})".',
            )
        return token.strip()

    def _refuse_path(self, request: Request) -> web.Response:
        if not (allowed := self._router.methods_of(request.rel_url.path_safe)):
            return replies.refusal(
                NotFound(f"The {self._service} has no such route.", "/openapi.json lists its routes.")
            )
        wrong = WrongMethod(f"This route takes {' or '.join(allowed)}, not {request.method}.")
        response = replies.refusal(wrong)
        response.headers[hdrs.ALLOW] = ", ".join(allowed)
        return response

    async def _end_calls(self) -> None:
        """aiohttp fails if a handler ends just as its own wait for it does, so none is left to it."""
        if self._answering:
            await asyncio.wait(self._answering, timeout=_LAST_REPLIES_S)
        for task in self._answering:
            task.cancel()
