"""What lies between the simulated processes: calls and replies that go astray, and links that break."""

import asyncio
import re
from collections import deque
from email.utils import formatdate
from types import SimpleNamespace
from unittest.mock import MagicMock
from urllib.parse import parse_qsl, unquote

import aiohttp
import msgspec

from tycoon.session import NoResponse, Response
from tycoon_core import heads, routes
from tycoon_core.errors import TycoonError
from tycoon_core.messages import link
from tycoon_core.service.web import Call

_TIMED_OUT = NoResponse("timed out", sent=True)


class Api:
    """Stands in for the HTTP server. Tokens are checked and messages decoded as they are there."""

    def __init__(self, service, cluster, authenticate, *_, **__):
        self.authenticate, self.routes, self.accept = authenticate, [], None
        self.monitor, self.authenticate_at = MagicMock(), {}

    def add_page(self, *_, **__):
        """Nobody opens the dashboard."""

    def add(self, route, handler, *_, **__):
        self.routes.append((route, handler))

    def add_for_guests(self, *_, **__):
        """Nobody joins a simulated cluster."""

    def add_raw(self, method, path, accept, *_, **__):
        self.accept = accept

    async def serve(self, listener):
        await listener.serve(self)

    async def call(self, headers, match_info=None, **more):
        caller = await self.authenticate(headers["Authorization"].partition(" ")[2])
        return Call(caller, SimpleNamespace(headers=headers, match_info=match_info, **more))

    async def answer(self, request):
        path, _, query = request.path.partition("?")
        route, handler, match = next(
            (route, handler, match)
            for route, handler in self.routes
            if route.method == request.method and (match := _match(route.path, path))
        )
        try:
            call = await self.call(request.headers, {k: unquote(v) for k, v in match.groupdict().items()})
            if route.method == "GET" and route.request:
                message = msgspec.convert(dict(parse_qsl(query)), route.request, strict=False)
            else:
                message = route.request and msgspec.msgpack.decode(request.body, type=route.request)
            return Response(200, msgspec.msgpack.encode(await handler(call, message)))
        except TycoonError as error:
            return Response(error.status, msgspec.json.encode(error.problem()))


class Standby:
    """Turns every caller away."""

    def __init__(self, seat):
        self._seat = seat

    async def call(self, *_, **__):
        raise self._seat.excuse()

    async def answer(self, request):
        problem = msgspec.json.encode(self._seat.excuse().problem())
        return Response(503, problem, {heads.HEADER: self._seat.heads})


class Listener:
    def __init__(self, network):
        self._network, self.process = network, network.loop.current
        self.headers, self.api, self.calls = {}, None, {}

    async def serve(self, api):
        """When it ends, so do the calls that it has taken."""
        network, self.api = self._network, api
        network.listeners[url_of(self.process.name)] = self
        self.process.on_death.append(self._hang_up)
        try:
            await network.loop.create_future()
        finally:
            self._hang_up()

    def _hang_up(self):
        calls, self.calls, self.api = self.calls, {}, None
        for task, lose in calls.items():
            task.cancel()
            lose()


def url_of(name):
    """No socket is ever opened, but callers learn of a head without TLS only if it is on loopback."""
    return f"http://{name}" if name.startswith("node") else f"http://127.0.0.1:{name}"


def _match(template, path):
    return re.fullmatch(template.replace("{", "(?P<").replace("}", ">[^/]+)"), path)


class Socket:
    """One end of a host's link: frames arrive in order, until it closes or falls silent."""

    def __init__(self, network, process):
        self._network, self._loop, self.process = network, network.loop, process
        self._frames, self._waiter, self._clear_at = deque(), None, 0.0
        self.peer, self.closed, self.silent = None, False, False

    def can_prepare(self, request):
        return SimpleNamespace(protocol=link.PROTOCOL)

    async def prepare(self, request):
        request.on_prepared(self)

    def __aiter__(self):
        return self

    async def __anext__(self):
        while not (self._frames or self.closed):
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.closed:
            raise StopAsyncIteration
        return SimpleNamespace(type=aiohttp.WSMsgType.BINARY, data=self._frames.popleft())

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()

    async def send_bytes(self, data):
        if self.process.may_act() and not self.closed:
            self._network.on_frame(self, data)
            self._carry(data)

    async def close(self):
        self.hang_up()

    def hang_up(self):
        if not self.closed:
            self._carry(None)
            self.receive(None)

    def _carry(self, data):
        if not self.silent:
            self._clear_at = max(self._clear_at, self._loop.now + self._network.delay_s("frame")) + 1e-6
            self._loop.later(self._clear_at - self._loop.now, self.peer.process, self.peer.receive, data)

    def receive(self, data):
        if data is None:
            self.closed = True
        else:
            self._frames.append(data)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Network:
    """`trouble` is the chance of each mishap for each message. `cuts` holds (machine, service) pairs."""

    def __init__(self, world):
        self._world, self.loop, self._random = world, world.loop, world.random
        self.trouble = 0.0
        self.cuts = []
        self.doubtful_keys = set()
        """Of requests that may arrive after their senders have had an answer."""
        self.listeners, self._links = {}, []

    def _listener(self, url, client):
        listener = self.listeners.get(url)
        return listener if listener and listener.api and not self.is_cut(client, listener.process) else None

    def is_cut(self, one, other):
        return any((a.machine.name, b.name.rstrip("2")) in self.cuts for a, b in ((one, other), (other, one)))

    def befalls(self, mishap, weight=1.0):
        if happens := self.trouble and self._random.random() < self.trouble * weight:
            self._world.count(mishap)
        return happens

    def delay_s(self, what):
        if self.befalls(f"{what} delayed", 0.3 if what == "frame" else 1):
            return self._random.uniform(0, 1) ** 3 * (1 if what == "frame" else 6)
        return self._random.uniform(0.0002, 0.004)

    async def exchange(self, request):
        client, answer = self.loop.current, self.loop.create_future()
        key = request.headers.get("Idempotency-Key")

        def tell(delay_s, outcome):
            self.loop.later(delay_s, client, lambda: answer.done() or answer.set_result(outcome))

        def lose():
            tell(self._random.uniform(0, 2), NoResponse("connection reset", sent=True))

        def reply(response):
            if self.is_cut(client, listener.process) or self.befalls("reply dropped"):
                lose()
            else:
                tell(self.delay_s("reply"), response)

        if not (client.may_act() and (listener := self._listener(request.url, client))):
            await asyncio.sleep(0.2)
            return NoResponse("connection refused", sent=False)
        if self.befalls("request dropped"):
            lose()
        else:
            self._take(listener, self._answer(listener, request, self.delay_s("request"), reply), lose)
        if self.befalls("request repeated"):
            self.doubtful_keys.add(key)
            again = self._answer(listener, request, self._random.random() ** 3 * 6, lambda response: None)
            self._take(listener, again, lambda: None)
        timer = self.loop.later(request.timeout_s, None, tell, 0, _TIMED_OUT)
        if (outcome := await answer) is _TIMED_OUT:
            self.doubtful_keys.add(key)
        timer.cancel()
        return outcome

    def _take(self, listener, work, lose):
        async def guarded():
            try:
                await work
            except Exception as error:
                self._world.fail(error)
            listener.calls.pop(task, None)

        listener.calls[task := self.loop.spawn(listener.process, guarded())] = lose
        self.loop.keep(work)

    async def _answer(self, listener, request, delay_s, reply):
        await asyncio.sleep(delay_s)
        response = await listener.api.answer(request)
        if listener.process.may_act():
            self._world.note_call(request, response)
            reply(response._replace(headers=listener.headers | response.headers))

    async def ws_connect(self, url, *, headers, **_):
        client, outcome = self.loop.current, self.loop.create_future()
        if not (
            client.may_act() and (listener := self._listener(url.removesuffix(routes.LINK_PATH), client))
        ):
            await asyncio.sleep(0.2)
            raise aiohttp.ClientConnectionError("connection refused")
        near = Socket(self, client)

        def tell(error):
            self.loop.later(0.001, client, lambda: outcome.done() or outcome.set_result(error))

        def join(far):
            near.peer, far.peer = far, near
            self._links.append(near)
            client.on_death.append(near.hang_up)
            if not client.alive or outcome.done() or self.is_cut(client, listener.process):
                self.silence(near)
            tell(None)

        def lose():
            tell(aiohttp.ServerDisconnectedError())
            if near.peer:
                near.peer.hang_up()

        async def accept():
            await asyncio.sleep(self.delay_s("request"))
            try:
                call = await listener.api.call(headers, on_prepared=join)
                await listener.api.accept(call)
            except TycoonError as refusal:
                date = {"Date": formatdate(self.loop.wall(), usegmt=True)}
                tell(aiohttp.WSServerHandshakeError(None, (), status=refusal.status, headers=date))
            lose()

        self._take(listener, accept(), lose)
        if error := await outcome:
            raise error
        return near

    def on_frame(self, socket, data):
        self._world.note_frame(socket, data)
        if self.befalls("link cut", 0.05):
            self.silence(socket, notice_s=0.01)
        elif self.befalls("link half open", 0.03):
            self.silence(socket, one_way=self._random.random() < 0.5)

    def links_of(self, process):
        self._links = [end for end in self._links if not (end.closed and end.peer.closed)]
        return [end for near in self._links for end in (near, near.peer) if end.process is process]

    def silence(self, socket, *, one_way=False, notice_s=None):
        """Nothing more gets through, and each end finds that out in its own time, as heartbeats make it."""
        socket.silent, socket.peer.silent = True, socket.peer.silent or not one_way
        notice_s = notice_s or min(15, self._world.host_timeout_s)
        for end in (socket, socket.peer):
            self.loop.later(self._random.random() ** 2 * notice_s, end.process, end.hang_up)
