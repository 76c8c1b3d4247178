"""Refusals. Each has a stable code, names its cause and, where there is one, the next step."""

from typing import ClassVar

import msgspec


class Problem(msgspec.Struct, omit_defaults=True):
    """An error reply, as in RFC 9457."""

    title: str
    status: int
    code: str
    detail: str
    hint: str = ""


class TycoonError(Exception):
    """The base of everything Tycoon raises on purpose."""

    status: ClassVar[int] = 500
    title: ClassVar[str] = "Internal Server Error"
    code = "internal"

    def __init__(self, detail: str, hint: str = "", *, code: str = "") -> None:
        super().__init__(detail)
        self.detail = detail
        self.hint = hint
        self.code = code or self.code

    def __str__(self) -> str:
        return f"{self.detail} {self.hint}".rstrip()

    def problem(self) -> Problem:
        return Problem(self.title, self.status, self.code, self.detail, self.hint)


class InvalidInput(TycoonError):
    status, title, code = 400, "Bad Request", "invalid_input"


class Unauthenticated(TycoonError):
    status, title, code = 401, "Unauthorized", "unauthenticated"


class InsufficientFunds(TycoonError):
    status, title, code = 402, "Payment Required", "insufficient_funds"


class Forbidden(TycoonError):
    status, title, code = 403, "Forbidden", "forbidden"


class NotFound(TycoonError):
    status, title, code = 404, "Not Found", "not_found"


class WrongMethod(TycoonError):
    status, title, code = 405, "Method Not Allowed", "wrong_method"


class Conflict(TycoonError):
    status, title, code = 409, "Conflict", "conflict"


class TooLarge(TycoonError):
    status, title, code = 413, "Content Too Large", "too_large"


class TooMany(TycoonError):
    """Nothing was done, so the call can be repeated after `retry_after_s`."""

    status, title, code = 429, "Too Many Requests", "too_many"
    retry_after_s: ClassVar[int] = 1


class Unavailable(TycoonError):
    status, title, code = 503, "Service Unavailable", "unavailable"


_BY_STATUS = {kind.status: kind for kind in TycoonError.__subclasses__()}


def error_from(problem: Problem) -> TycoonError:
    """The exception that a service raised to produce this reply."""
    return _BY_STATUS.get(problem.status, TycoonError)(problem.detail, problem.hint, code=problem.code)
