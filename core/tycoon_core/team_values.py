"""A team's settings as people write them in a file, a command or a call. A round trip loses nothing."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.policy import ROLLS
from tycoon_core.messages.teams import Amount, Team
from tycoon_core.tables import known_keys
from tycoon_core.team_rules import AMOUNTS, FIELDS, check_team, fault, key_of
from tycoon_core.units import format_duration, parse_duration, parse_number, parse_size

_AMOUNT_FIELDS = {key_of(field): field for field in Amount.__struct_fields__}
_AMOUNT_EXAMPLE = 'Write it like "25%" or "cpus=64,gpus=8,mem=256G".'
_SIZE_UNITS = "BKMGT"


def read_settings(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values for fields of a Team. None stays None, to mean the default."""
    fields = {}
    for key, value in known_keys(table, FIELDS, f"In team {name[:300]},").items():
        try:
            fields[FIELDS[key]] = None if value is None else _read(key, value)
        except InvalidInput as error:
            raise fault(name, key, f"cannot be read: {error.detail.removesuffix('.')}", error.hint) from None
    make_team(name, fields)
    return fields


def make_team(name: str, fields: Mapping[str, Any]) -> Team:
    return check_team(Team(name=name, **{key: value for key, value in fields.items() if value is not None}))


def read_entries(value: object) -> list[str]:
    """A list, or one text with commas."""
    if isinstance(value, str):
        value = [entry for entry in value.split(",") if entry.strip()]
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(x, str) for x in value):
        raise InvalidInput(f"{value!r:.60} is not a list of names.", 'Write it like ["ada", "@phd"].')
    return list(dict.fromkeys(entry.strip() for entry in value))


def read_members(value: object) -> dict[str, float | None]:
    """A table of weights, or entries such as `ada` and `bob=2`. None where no weight is given."""
    if isinstance(value, Mapping):
        if dotted := [entry for entry, weight in value.items() if isinstance(weight, Mapping)]:
            raise InvalidInput(f"{dotted[0]!r:.60} has no weight.", "Put quotes around a name with a dot.")
        return {str(entry).strip(): weight for entry, weight in value.items()}
    pairs = (entry.partition("=") for entry in read_entries(value))
    return {entry.strip(): parse_number(weight, "weight") if sign else None for entry, sign, weight in pairs}


def _read(key: str, value: Any) -> Any:
    if key == "members":
        return {entry: 1 if weight is None else weight for entry, weight in read_members(value).items()}
    if key in ROLLS:
        return read_entries(value)
    if key in AMOUNTS:
        return _read_amount(value)
    if key.endswith("mem"):
        return parse_size(str(value)[:80])
    if key == "job_time":
        return parse_duration(str(value)[:80])
    return value.strip().lower() if key == "order" and isinstance(value, str) else value


def _read_amount(value: object) -> Amount:
    if isinstance(value, str):
        parts = (re.sub(r"^([^=]*)%$", r"percent=\1", part.strip()) for part in value.split(","))
        pairs = [part.split("=") for part in parts]
        if all(len(pair) == 2 for pair in pairs) and len(dict(pairs)) == len(pairs):
            value = dict(pairs)
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{value!r:.60} is neither a percentage nor amounts.", _AMOUNT_EXAMPLE)
    fields: dict[str, Any] = {}
    for key, each in known_keys(value, _AMOUNT_FIELDS, "among amounts").items():
        if key == "mem":
            fields["mem_bytes"] = parse_size(str(each)[:80])
        else:
            fields[key] = parse_number(each[:80], key) if isinstance(each, str) else each
    return Amount(**fields)


def written(team: Team) -> dict[str, Any]:
    """The settings that are not at their defaults, as keys and values of a file."""
    fields = msgspec.to_builtins(team)
    return {key: _written(key, fields[field]) for key, field in FIELDS.items() if field in fields}


def plain_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _written(key: str, value: Any) -> Any:
    if key == "members":
        weights = {entry: plain_number(weight) for entry, weight in value.items()}
        return list(weights) if set(weights.values()) <= {1} else weights
    if key in AMOUNTS:
        amounts = {key_of(field): _written(key_of(field), each) for field, each in value.items()}
        return f"{amounts['percent']}%" if amounts.keys() == {"percent"} else amounts
    if key.endswith("mem"):
        power = max(power for power in range(len(_SIZE_UNITS)) if not value % 1024**power)
        return f"{value // 1024**power}{_SIZE_UNITS[power]}"
    if key == "job_time":
        short = format_duration(value)
        return short if parse_duration(short) == value else f"{Decimal(repr(value)):f}s"
    return plain_number(value)


def money_keys(income: float | None, currency: msgspec.Struct) -> dict[str, Any]:
    """The keys outside any team."""
    keys = {f"currency.{key}": value for key, value in msgspec.structs.asdict(currency).items()}
    return {key: plain_number(value) for key, value in {"income": income, **keys}.items()}
