"""Calls as steps that do no I/O themselves, so blocking and async clients share every rule.

An operation is a generator that yields a Request or a Pause, and is sent the Response.
"""

import os
import time
from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from tycoon_core import tls, tokens
from tycoon_core.errors import Problem, TooLarge, Unavailable, error_from
from tycoon_core.routes import MAX_BODY_BYTES, MSGPACK, Route
from tycoon_core.signing import Key

T = TypeVar("T")
_TOKEN_REUSE_S = 60
_REPLY_TIMEOUT_S = 30
_RECOVERY_S = 5


class Request(NamedTuple):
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

    def locate(self, audience: str) -> tuple[str, tls.Peer | None]:
        """Where to connect, and over TLS who must answer there."""
        url = self.urls[audience]
        if not tls.is_secure(url):
            return url, None
        # What this machine advertises to others may be out of its own reach, as behind NAT.
        if audience in self._on_loopback:
            return self._on_loopback[audience], None
        if self._ca is None:
            raise Unavailable(
                f"The {audience} at {url} speaks TLS, and this home lacks the cluster's CA.",
                "Import a new `tycoon account export`, or use `tycoon login`.",
                code="no_ca",
            )
        return url, tls.Peer(self._ca, tls.role_name(audience))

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
        That is safe: every route is idempotent, by nature or by key.
        """
        target = route.path.format_map({name: quote(str(value), safe="") for name, value in path.items()})
        headers, body = {"Accept": MSGPACK}, None
        if message is not None and route.method == "GET":
            target += "?" + urlencode(msgspec.to_builtins(message))
        elif message is not None:
            headers["Content-Type"], body = MSGPACK, msgspec.msgpack.encode(message)
            if len(body) > MAX_BODY_BYTES:
                raise TooLarge(f"A request has at most {MAX_BODY_BYTES >> 20} MiB.")
        if route.keyed:
            headers["Idempotency-Key"] = key or os.urandom(16).hex()
        timeout_s += getattr(message, "wait_s", 0)
        url, peer = self.locate(audience)
        failing_since, maybe_applied, pause_s = None, False, 0.0
        while True:
            answer = yield Request(
                url, route.method, target, headers | self.authorization(audience), body, timeout_s, peer
            )
            assert answer is not None
            if isinstance(answer, Response):
                if answer.status == 200:
                    return msgspec.msgpack.decode(answer.body, type=route.reply)
                error = error_from(_problem(audience, url, answer))
                if not isinstance(error, Unavailable):
                    raise error
            else:
                maybe_applied |= answer.sent and route.keyed
                error = _unreachable(audience, url, answer, maybe_applied)
            # A connection that the service closed while it was idle deserves one more try at once.
            stale = failing_since is None and isinstance(answer, NoResponse) and answer.sent
            failing_since = failing_since or time.monotonic()
            allowed_s = max(patience_s, _RECOVERY_S if maybe_applied else 0)
            if not stale and time.monotonic() - failing_since >= allowed_s:
                raise error
            yield Pause(pause_s)
            pause_s = min(pause_s * 2 + 0.01, 0.5)


def _problem(audience: str, url: str, response: Response) -> Problem:
    try:
        return msgspec.json.decode(response.body, type=Problem)
    except ValueError:
        detail = f"What answers at {url} with status {response.status} is not Tycoon's {audience}."
        return Unavailable(detail, "See `tycoon status`.", code="unreachable").problem()


def _unreachable(audience: str, url: str, failure: NoResponse, maybe_applied: bool) -> Unavailable:
    detail = f"The {audience} at {url} does not answer ({failure.cause})."
    if maybe_applied:
        hint = "It may have acted on the request: check before you ask again."
        return Unavailable(detail, hint, code="outcome_unknown")
    hint = "See `tycoon status`; `tycoon up` starts what is down."
    if tls.is_secure(url):
        hint = "Check the network, and `tycoon status` on that machine."
    return Unavailable(detail, hint, code="unreachable")
