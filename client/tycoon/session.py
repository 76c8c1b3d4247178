"""Calls as steps that do no I/O themselves, so blocking and async clients share every rule.

An operation is a generator that yields a Request or a Pause, and is sent the Response.
"""

import os
import time
from collections.abc import Generator, Mapping
from math import inf
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from tycoon.heads import Heads
from tycoon_core import heads, tls, tokens
from tycoon_core.errors import Problem, TooLarge, TycoonError, Unauthenticated, Unavailable, error_from
from tycoon_core.routes import HEALTH, MAX_BODY_BYTES, MSGPACK, Route
from tycoon_core.signing import Key

T = TypeVar("T")
_TOKEN_REUSE_S = 60
_REPLY_TIMEOUT_S = 30
_RECOVERY_S = 5
_PROMPT_S = 2
_SLOW_BYTES_PER_S = 1 << 20
_PASSING_S = 15
"""How long a call outlasts a takeover, or a limit on its account's calls."""
_SWAP_S = 5
"""For this long, a standby that is taking over is waited for without another try at the silent leader."""
_LONGEST_PAUSE_S = 0.25
_TOO_MANY = 429
_PASSING = (_TOO_MANY, Unavailable.status)
_CHECK = "It may have acted on the request: check before you ask again."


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
        request = Request("", route.method, target, headers, body, timeout_s)
        return (yield from self._persist(audience, route, request, getattr(message, "wait_s", 0), patience_s))

    def call_at(self, url: str, audience: str, route: Route[T], timeout_s: float) -> Steps[T]:
        """One try at one process, with a route that takes no arguments."""
        request = Request(url, route.method, route.path, {"Accept": MSGPACK}, None, timeout_s)
        outcome = yield from self._try(audience, request)
        if isinstance(outcome, bytes):
            return _decoded(audience, url, outcome, route)
        raise outcome if isinstance(outcome, TycoonError) else _unreachable(audience, url, outcome, False)

    def _persist(
        self, audience: str, route: Route[T], request: Request, wait_s: float, patience_s: float
    ) -> Steps[T]:
        """Go round the heads. While another may lead, one that says nothing is not waited for for long."""
        timeout_s, prompt_s = request.timeout_s, _PROMPT_S + len(request.body or b"") / _SLOW_BYTES_PER_S
        if timeout_s > _REPLY_TIMEOUT_S and len(self.candidates(audience)) > 1:
            yield from self.call(audience, HEALTH)  # Slow work is not to be asked for twice.
            prompt_s = timeout_s
        failing_since, maybe_applied, pause_s, successor = None, False, 0.0, None
        while True:
            tried, errors, stale, has_leader = set(), [], False, False
            while url := next((url for url in self.candidates(audience) if url not in tried), None):
                tried.add(url)
                is_alone = len(self.candidates(audience)) == 1
                limit_s = wait_s + (timeout_s if is_alone else min(timeout_s, prompt_s))
                outcome = yield from self._try(audience, request._replace(url=url, timeout_s=limit_s))
                if isinstance(outcome, bytes):
                    return _decoded(audience, url, outcome, route)
                if isinstance(outcome, NoResponse):
                    maybe_applied |= outcome.sent and route.keyed
                    # A connection that the service closed while it was idle deserves one more try at once.
                    stale |= outcome.sent and failing_since is None
                    outcome = _unreachable(audience, url, outcome, maybe_applied)
                elif outcome.status not in _PASSING:
                    # A caller who is not let in is not told what became of its key.
                    raise _most_telling([outcome], maybe_applied and outcome.status == Unauthenticated.status)
                else:
                    has_leader |= outcome.code not in (heads.STANDBY, heads.TAKING_OVER)
                maybe_applied |= outcome.code == "outcome_unknown" and route.keyed
                errors.append(outcome)
                if outcome.code == heads.TAKING_OVER:
                    successor = url
                # It closes its connections as it begins to lead, which is no reason to look elsewhere.
                if url == successor and time.monotonic() - (failing_since or inf) < _SWAP_S:
                    self.heads.prefer(audience, url)
                    break
            codes = {error.code for error in errors}
            changing = heads.TAKING_OVER in codes or (heads.STANDBY in codes and not has_leader)
            if changing or any(error.status == _TOO_MANY for error in errors):
                patience_s = max(patience_s, _PASSING_S)
            prompt_s *= 2 if heads.STANDBY in codes else 1
            failing_since = failing_since or time.monotonic()
            allowed_s = max(patience_s, _RECOVERY_S if maybe_applied else 0)
            if not stale and time.monotonic() - failing_since >= allowed_s:
                raise _most_telling(errors, maybe_applied)
            yield Pause(pause_s)
            pause_s = min(pause_s * 2 + 0.01, _LONGEST_PAUSE_S)

    def _try(self, audience: str, request: Request) -> Steps[bytes | TycoonError | NoResponse]:
        url = request.url
        answer = yield request._replace(
            headers=request.headers | self.authorization(audience), peer=self.peer(audience, url)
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
        if audience not in heads.SERVICES or not tls.is_secure(url) or "Date" not in refusal.headers:
            return False
        from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

        try:
            ahead_s = parsedate_to_datetime(refusal.headers["Date"]).timestamp() - self.now()
        except (ValueError, OverflowError):
            return False
        if is_off := abs(ahead_s) > _TOKEN_REUSE_S:
            self.clock_skew_s += ahead_s
        return is_off


def _most_telling(errors: list[TycoonError], maybe_applied: bool) -> TycoonError:
    """A leader's own refusal says more than a head that is down, and that more than a standby."""
    ranks = {"outcome_unknown": 0, "unreachable": 2, heads.TAKING_OVER: 3, heads.STANDBY: 3}
    error = min(errors, key=lambda error: ranks.get(error.code, 1))
    if maybe_applied and error.code != "outcome_unknown":
        return Unavailable(error.detail.removesuffix(" Nothing was changed."), _CHECK, code="outcome_unknown")
    return error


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


def _unreachable(audience: str, url: str, failure: NoResponse, maybe_applied: bool) -> Unavailable:
    detail = f"The {audience} at {url} does not answer ({failure.cause})."
    if maybe_applied:
        return Unavailable(detail, _CHECK, code="outcome_unknown")
    hint = "See `tycoon status`; `tycoon up` starts what is down."
    if tls.is_secure(url):
        hint = "Check the network, and `tycoon status` on that machine."
    return Unavailable(detail, hint, code="unreachable")
