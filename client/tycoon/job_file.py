"""A job as a TOML file: its command, the options of `submit`, and its request."""

import os
import shlex
from datetime import datetime
from typing import Any

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.requests import fault

_Texts = str | list[str]
_KINDS: dict[str, Any] = {
    "command": _Texts,
    **dict.fromkeys(
        ("script", "name", "cwd", "urgency", "team", "spread", "same", "array", "each_line"), str
    ),
    **dict.fromkeys(("output", "error"), str),
    **dict.fromkeys(("time", "fade", "mem", "gpu_mem"), str),
    **dict.fromkeys(("cpus", "bid", "budget", "share", "max_price"), float),
    **dict.fromkeys(("gpus", "nodes", "retries", "throttle", "max_failures"), int),
    **dict.fromkeys(("require", "prefer", "tolerate"), _Texts),
    **dict.fromkeys(("preemptible", "append", "sbatch", "upload"), bool),
    "deadline": str,
    "env": dict[str, str | int],
    "after": int | str | list[int | str],
    "request": dict,
}
_SHELL_WORDS = frozenset({"|", "||", "&&", ";", ">", ">>", "<", "&", "2>&1"})
_NEEDS_UNIT = 'Write it in quotes and with a unit, such as "90m" or "24G".'


def read_job(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments for `submit` that a job file stands for: `client.submit(**read_job("job.toml"))`."""
    # Few commands need them, and they are slow to import.
    from tycoon_core.tables import known_keys, read_toml

    with open(path, "rb") as file:
        document = read_toml(file, "job", "bad_request")
    try:
        options = known_keys(document, _KINDS, "At the top,", "bad_request")
        return {key: _read(key, value) for key, value in options.items()}
    except InvalidInput as error:
        raise InvalidInput(f"{os.fspath(path)}: {error.detail}", error.hint, code=error.code) from None


def _read(key: str, value: Any) -> Any:
    if key == "deadline" and isinstance(value, datetime):
        return value
    try:
        value = msgspec.convert(value, _KINDS[key])
    except msgspec.ValidationError as error:
        raise fault(key, f"{error}.", _NEEDS_UNIT * (key in ("time", "fade", "mem", "gpu_mem"))) from None
    if key == "request":
        _check_units(value)
    if key == "env":
        return {name: str(each) for name, each in value.items()}
    return _words(value) if key == "command" and isinstance(value, str) else value


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise fault("command", f"{error}.") from None
    if _SHELL_WORDS.intersection(words):
        raise fault("command", "no shell reads it.", 'For pipes or redirection write ["sh", "-c", "..."].')
    return words


def _check_units(request: dict[str, Any]) -> None:
    """A program may pass seconds and bytes, but in a file a bare 90 could as well mean minutes."""
    from tycoon_core.tables import clean_key

    left: list[tuple[str, object]] = [("request", request)]
    for place, node in left:
        for key, value in node.items() if isinstance(node, dict) else ():
            if clean_key(key) in ("time", "mem") and not isinstance(value, str):
                raise fault(f"{place}.{key}", f"{value!r:.40} has no unit.", _NEEDS_UNIT)
            if isinstance(value, list):
                left += ((f"{place}.{key}[{at}]", each) for at, each in enumerate(value))
