"""What a process that does not lead says on its ports: that it is there, and where the other heads are."""

from aiohttp import web

from tycoon_core import heads
from tycoon_core.errors import Unavailable
from tycoon_core.service import replies
from tycoon_core.service.connections import Request
from tycoon_core.service.leadership import Seat
from tycoon_core.service.listening import Listener
from tycoon_core.service.monitor import Monitor


async def refuse_all(
    seat: Seat, listener: Listener, monitor: Monitor, why: Unavailable | None = None
) -> None:
    """`why` is for one that leads, but cannot serve yet."""

    async def refuse(request: Request) -> web.StreamResponse:
        if request.method in ("GET", "HEAD") and (reply := monitor.replies.get(request.path)):
            return reply(request)
        response = replies.refusal(why or seat.excuse())
        response.headers[heads.HEADER] = seat.heads
        return response

    await listener.serve(refuse)
