"""What a process that does not lead says on its ports: that it is there, and where the other heads are."""

import msgspec
from aiohttp import web

from tycoon_core import heads
from tycoon_core.service.leadership import Seat
from tycoon_core.service.listening import HTTP_OPTIONS, Listener
from tycoon_core.service.monitor import Monitor


async def refuse_all(seat: Seat, listener: Listener, monitor: Monitor) -> None:
    async def refuse(request: web.Request) -> web.StreamResponse:
        if request.method in ("GET", "HEAD") and (reply := monitor.replies.get(request.path)):
            return reply(request)
        return web.Response(
            status=503,
            body=msgspec.json.encode(seat.excuse().problem()),
            content_type="application/problem+json",
            headers={heads.HEADER: seat.heads},
        )

    app = web.Application()
    app.router.add_route("*", "/{rest:.*}", refuse)
    runner = web.AppRunner(app, shutdown_timeout=1, **HTTP_OPTIONS)
    await runner.setup()
    try:
        await listener.serve(runner)
    finally:
        await runner.cleanup()
