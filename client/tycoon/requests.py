"""Requests as Python objects. Each is the table that a job file would have in its place."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from tycoon.amounts import Duration, plain, seconds, size_bytes
from tycoon_core.errors import InvalidInput
from tycoon_core.requests import Node, check_depth, fault

_KEYS = ("hosts", "require", "time", "same", "spread", "cpus", "mem", "gpus", "one_of", "all_of")


class Settings(TypedDict, total=False):
    """They hold for all that is beneath the request that has them."""

    time: Duration
    same: str
    spread: str
    cpus: float
    mem: int | str
    gpus: int


class Hosts(dict[str, Any]):
    """So many hosts that meet the selector `require`; by default, the job's `nodes`."""

    def __init__(self, count: int | None = None, require: str = "", **settings: Unpack[Settings]) -> None:
        super().__init__(hosts=count, require=require, **settings)


class OneOf(dict[str, Any]):
    """Whichever of these serves the job best."""

    def __init__(self, *requests: Mapping[str, Any], require: str = "", **settings: Unpack[Settings]) -> None:
        super().__init__(one_of=list(requests), require=require, **settings)


class AllOf(dict[str, Any]):
    """All of these at once, on different hosts, as one gang."""

    def __init__(self, *requests: Mapping[str, Any], require: str = "", **settings: Unpack[Settings]) -> None:
        super().__init__(all_of=list(requests), require=require, **settings)


def make_node(request: object, place: str = "request", depth: int = 1) -> Node:
    from tycoon_core.tables import known_keys  # Few commands need it, and it is slow to import.

    check_depth(place, depth)
    if not isinstance(request, Mapping) or not all(isinstance(key, str) for key in request):
        raise fault(place, f"a request is a table, or Hosts, OneOf or AllOf, not {request!r:.60}.")
    fields: dict[str, Any] = {}
    for key, value in known_keys(request, _KEYS, f"At {place}:", "bad_request").items():
        if value is None:
            continue
        if key in ("one_of", "all_of"):
            if isinstance(value, str) or not isinstance(value, Sequence):
                raise fault(f"{place}.{key}", "it must be a list.", f"In a file, write [[{place}.{key}]].")
            fields[key] = [
                make_node(each, f"{place}.{key}[{at}]", depth + 1) for at, each in enumerate(value)
            ]
            continue
        try:
            fields.update([_field(key, value)])
        except InvalidInput as error:
            raise fault(f"{place}.{key}", error.detail, error.hint) from None
    return Node(**fields)


def _field(key: str, value: Any) -> tuple[str, object]:
    if key == "time":
        return "time_s", seconds(value)
    if key == "mem":
        return "mem_bytes", size_bytes(key, value)
    if key in ("require", "same", "spread") and not isinstance(value, str):
        raise InvalidInput(f"it must be text, not {value!r:.60}.")
    return key, plain(value)
