"""Carries out steps over blocking, kept-alive connections. Safe to share between threads."""

import http.client
import os
import time
from collections import defaultdict
from typing import TypeVar

from tycoon.session import NoResponse, Pause, Request, Response, Steps

T = TypeVar("T")


class Transport:
    def __init__(self) -> None:
        # Keyed by process too: a forked child must not read its parent's replies.
        self._idle: defaultdict[tuple[int, str], list[http.client.HTTPConnection]] = defaultdict(list)

    def run(self, steps: Steps[T]) -> T:
        answer: Response | NoResponse | None = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as done:
                result: T = done.value
                return result
            if isinstance(step, Pause):
                time.sleep(step.seconds)
                answer = None
            else:
                answer = self._exchange(step)

    def _exchange(self, request: Request) -> Response | NoResponse:
        idle = self._idle[os.getpid(), request.url]
        try:
            connection = idle.pop()
        except IndexError:
            connection = http.client.HTTPConnection(request.url.removeprefix("http://"), timeout=5)
        sent = False
        try:
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(request.timeout_s)
            sent = True
            connection.request(request.method, request.path, request.body, request.headers)
            reply = connection.getresponse()
            response = Response(reply.status, reply.read())
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError | http.client.HTTPException):
                raise
            self.close()  # The other idle connections are most likely dead too.
            return NoResponse(getattr(error, "strerror", None) or str(error), sent)
        idle.append(connection)
        return response

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while True:
                try:
                    idle.pop().close()
                except IndexError:
                    break
