"""Calls as steps that do no I/O themselves, so blocking and async clients share every rule.

An operation is a generator that yields a Request or a Pause, and is sent the Response.
"""

import os
import time
from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from tycoon.heads import Heads
from tycoon.retries import Retries
from tycoon_core import heads, tls, tokens
from tycoon_core.errors import Problem, TooLarge, TycoonError, Unavailable, error_from
from tycoon_core.routes import HEALTH, MAX_BODY_BYTES, MSGPACK, Route
from tycoon_core.signing import Key

T = TypeVar("T")
_TOKEN_REUSE_S = 60
_REPLY_TIMEOUT_S = 30
_PROMPT_S = 2
_SLOW_BYTES_PER_S = 1 << 20


class Request(msgspec.Struct, frozen=True):
    url: str
    method: str
    path: str
    headers: dict[str, str]
    body: bytes | None
    timeout_s: float
    peer: tls.Peer | None = None


class Response(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str] = {}


class NoResponse(NamedTuple):
    """`sent` is false only if the service certainly never saw the request."""

    cause: str
    sent: bool


class Pause(NamedTuple):
    seconds: float


Steps = Generator[Request | Pause, Response | NoResponse | None, T]


class Session:
    """One identity's view of one cluster. Hosts may be added to `urls` at any time."""

    def __init__(
        self, cluster: str, name: str, key: Key, urls: Mapping[str, str], ca: str | None = None
    ) -> None:
        self.cluster = cluster
        self.name = name
        self.urls = dict(urls)
        self.heads = Heads()
        self.clock_skew_s = 0.0
        self._key = key
        self._ca = ca
        self._on_loopback = {audience: url for audience, url in urls.items() if not tls.is_secure(url)}
        self._tokens: dict[str, tuple[float, str]] = {}

    def now(self) -> float:
        return time.time() + self.clock_skew_s

    def token(self, audience: str, life_s: float) -> str:
        return tokens.issue(self._key, self.cluster, self.name, audience, self.now(), life_s)

    def authorization(self, audience: str) -> dict[str, str]:
        made_at, token = self._tokens.get(audience, (0.0, ""))
        if not 0 <= self.now() - made_at < _TOKEN_REUSE_S:
            made_at, token = self._tokens[audience] = self.now(), self.token(audience, tokens.DEFAULT_LIFE_S)
        return {"Authorization": f"Bearer {token}"}

    def candidates(self, audience: str) -> list[str]:
        """Where it may be, the likeliest first."""
        url = self.urls[audience]
        # What this machine advertises to others may be out of its own reach, as behind NAT.
        given = self._on_loopback.get(audience, url) if tls.is_secure(url) else url
        return self.heads.candidates(audience, given)

    def own_urls(self) -> list[str]:
        """The plain ones that it was given, and those of any standby."""
        return [*self._on_loopback.values(), *(url for urls in self.heads.urls.values() for url in urls)]

    def peer(self, audience: str, url: str) -> tls.Peer | None:
        """Who must answer there, if it speaks TLS."""
        if not tls.is_secure(url):
            return None
        if self._ca is None:
            raise Unavailable(
                f"The {audience} at {url} speaks TLS, and this home lacks the cluster's CA.",
                "Import a new `tycoon account export`, or use `tycoon login`.",
                code="no_ca",
            )
        return tls.Peer(self._ca, tls.role_name(audience))

    def call(
        self,
        audience: str,
        route: Route[T],
        message: msgspec.Struct | None = None,
        *,
        key: str | None = None,
        patience_s: float = 0,
        timeout_s: float = _REPLY_TIMEOUT_S,
        **path: object,
    ) -> Steps[T]:
        """Make one call, repeating it through an outage of up to `patience_s`.

        A call that may have arrived is repeated for a few seconds in any case, to learn its outcome.
        That is safe: every route is idempotent, by nature or by key. While another head may lead, one that
        says nothing is not waited for for long.
        """
        target, headers, body = _target(route.path, path), {"Accept": MSGPACK}, None
        if message is not None and route.method == "GET":
            target += "?" + urlencode(msgspec.to_builtins(message))
        elif message is not None:
            headers["Content-Type"], body = MSGPACK, msgspec.msgpack.encode(message)
            if len(body) > MAX_BODY_BYTES:
                raise TooLarge(f"A request has at most {MAX_BODY_BYTES >> 20} MiB.")
        if route.keyed:
            headers["Idempotency-Key"] = key or os.urandom(16).hex()
        prompt_s = _PROMPT_S + len(body or b"") / _SLOW_BYTES_PER_S
        if timeout_s > _REPLY_TIMEOUT_S and len(self.candidates(audience)) > 1:
            yield from self.call(audience, HEALTH)  # Slow work is not to be asked for twice.
            prompt_s = timeout_s
        retries = Retries(is_keyed=route.keyed, patience_s=patience_s, prompt_s=prompt_s)
        wait_s = getattr(message, "wait_s", 0)
        while True:
            while url := retries.next_url(urls := self.candidates(audience)):
                limit_s = wait_s + (timeout_s if len(urls) == 1 else min(timeout_s, retries.prompt_s))
                request = Request(url, route.method, target, headers, body, limit_s, self.peer(audience, url))
                outcome = yield from self._try(audience, request)
                if isinstance(outcome, bytes):
                    return _decoded(audience, url, outcome, route)
                if isinstance(outcome, NoResponse):
                    retries.note_silence(url, _unreachable(audience, url, outcome), was_sent=outcome.sent)
                else:
                    retries.note_refusal(url, outcome)
                if retries.stays_with(url):
                    self.heads.prefer(audience, url)
            yield Pause(retries.end_round())

    def call_at(self, url: str, audience: str, route: Route[T], timeout_s: float) -> Steps[T]:
        """One try at one process, with a route that takes no arguments."""
        headers, peer = {"Accept": MSGPACK}, self.peer(audience, url)
        request = Request(url, route.method, route.path, headers, None, timeout_s, peer)
        outcome = yield from self._try(audience, request)
        if isinstance(outcome, bytes):
            return _decoded(audience, url, outcome, route)
        raise outcome if isinstance(outcome, TycoonError) else _unreachable(audience, url, outcome)

    def _try(self, audience: str, request: Request) -> Steps[bytes | TycoonError | NoResponse]:
        url = request.url
        answer = yield msgspec.structs.replace(
            request, headers=request.headers | self.authorization(audience)
        )
        if not isinstance(answer, Response):
            assert answer
            return answer
        if audience in heads.SERVICES:
            self.heads.learn(answer.headers.get(heads.HEADER, ""), url)
        if answer.status == 200:
            self.heads.prefer(audience, url)
            return answer.body
        error = error_from(_problem(audience, url, answer))
        if error.code == "token_expired" and self._adopt_clock(audience, url, answer):
            return (yield from self._try(audience, request))
        return error

    def _adopt_clock(self, audience: str, url: str, refusal: Response) -> bool:
        """Only from a head that has proved itself, since anyone else could collect tokens for the future."""
        if audience not in heads.SERVICES or not tls.is_secure(url):
            return False
        told = heads.told_time(refusal.headers)
        if told is None or abs(told - self.now()) <= _TOKEN_REUSE_S:
            return False
        self.clock_skew_s = told - time.time()
        return True


def _target(template: str, path: Mapping[str, object]) -> str:
    for name, value in path.items():
        text = str(value)
        template = template.replace(f"{{{name}}}", text if isinstance(value, int) else quote(text, safe=""))
    return template


def _decoded(audience: str, url: str, body: bytes, route: Route[T]) -> T:
    try:
        return msgspec.msgpack.decode(body, type=route.reply)
    except (ValueError, RecursionError):
        raise error_from(_problem(audience, url, Response(200, b""))) from None


def _problem(audience: str, url: str, response: Response) -> Problem:
    try:
        return msgspec.json.decode(response.body, type=Problem)
    except (ValueError, RecursionError):
        detail = f"What answers at {url} with status {response.status} is not Tycoon's {audience}."
        return Unavailable(detail, "See `tycoon status`.", code="unreachable").problem()


def _unreachable(audience: str, url: str, failure: NoResponse) -> Unavailable:
    detail = f"The {audience} at {url} does not answer ({failure.cause})."
    hint = "See `tycoon status`; `tycoon up` starts what is down."
    if tls.is_secure(url):
        hint = "Check the network, and `tycoon status` on that machine."
    return Unavailable(detail, hint, code="unreachable")
