"""Bearer tokens: signed by the caller's own key, short-lived, and good at one service of one cluster."""

import functools
from collections.abc import Mapping

from tycoon_core import signing
from tycoon_core.errors import Forbidden, InvalidInput, Unauthenticated
from tycoon_core.messages.accounts import Member
from tycoon_core.units import format_duration

BANK = "bank"
BROKER = "broker"
BROKER_PRINCIPAL = "service:broker"
DEFAULT_LIFE_S = 900
MAX_LIFE_S = 86400
_CLOCK_SLACK_S = 900
_MAX_TOKEN_CHARS = 1024
_NEW_TOKEN = "Make a new one with `tycoon token`."


class Token(signing.Signable, frozen=True, tag="tycoon.token.v1"):
    cluster: str
    subject: str
    audience: str
    expires_at: float


def host_principal(host: str) -> str:
    """A host's name at the bank, and the audience of tokens meant for it."""
    return f"host:{host}"


def issue(key: signing.Key, cluster: str, subject: str, audience: str, now: float, life_s: float) -> str:
    if not 0 < life_s <= MAX_LIFE_S:
        raise InvalidInput(f"A token lives for more than 0s and at most {format_duration(MAX_LIFE_S)}.")
    return signing.to_text(key.sign(Token(cluster, subject, audience, now + life_s)))


def authenticate(text: str, cluster: str, audience: str, members: Mapping[str, Member], now: float) -> Member:
    """Who is calling. The key is looked up on every call, so a replaced key stops working at once."""
    if len(text) > _MAX_TOKEN_CHARS:
        raise Unauthenticated("The token is too long to be one of ours.", _NEW_TOKEN, code="malformed")
    try:
        token = _read(text)
        if token.cluster != cluster:
            raise Unauthenticated("The token is for another cluster.", _NEW_TOKEN, code="wrong_audience")
        member = members.get(token.subject)
        if member is None:
            raise Unauthenticated(
                f"There is no account {token.subject!r} here.",
                "Ask an administrator for `tycoon invite`.",
                code="unknown_account",
            )
        if member.revoked:
            raise Unauthenticated(
                f"The key of {member.name} has been revoked.",
                "Ask an administrator for a new invitation.",
                code="revoked",
            )
        _check_signature(text, member.public_key)
    except Forbidden as error:
        raise Unauthenticated(error.detail, _NEW_TOKEN, code=error.code) from None
    if token.audience != audience:
        raise Unauthenticated(
            f"The token is for {token.audience!r}, and this is {audience!r}.",
            f"Make one with `tycoon token --for {audience}`.",
            code="wrong_audience",
        )
    if not now < token.expires_at <= now + MAX_LIFE_S + _CLOCK_SLACK_S:
        raise Unauthenticated(
            "The token has expired, or the clock that made it is wrong.", _NEW_TOKEN, code="token_expired"
        )
    return member


@functools.lru_cache(maxsize=8192)
def _read(text: str) -> Token:
    return signing.peek(signing.from_text(text), Token)


@functools.lru_cache(maxsize=8192)
def _check_signature(text: str, public_key: bytes) -> None:
    signing.verify(signing.from_text(text), Token, public_key)
