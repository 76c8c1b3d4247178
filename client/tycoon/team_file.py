"""The policy as one TOML file. What `dump` writes, `load` reads as the same."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.policy import Currency, Policy, PolicyInfo
from tycoon_core.tables import clean_key, known_keys, read_toml, suggestion
from tycoon_core.team_rules import AMOUNTS, FIELDS, check_team_name, checked_policy
from tycoon_core.team_values import make_team, plain_number, read_settings, written

_TOP_KEYS = ("revision", "income", "currency", "team")


def load(source: str | os.PathLike[str] | BinaryIO) -> tuple[Policy, int | None]:
    """The policy, and the revision that the file was exported from. Text of several lines is no path."""
    if isinstance(source, str) and "\n" in source:
        return load(io.BytesIO(source.encode()))
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return load(file)
    path, document = getattr(source, "name", "The file"), read_toml(source, "team", "bad_team")
    try:
        return _policy(document)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error.detail}", error.hint, code="bad_team") from None


def _policy(document: dict[str, Any]) -> tuple[Policy, int | None]:
    trees = [_table(document.pop(key), key) for key in list(document) if clean_key(key) == "team"]
    top = known_keys(document, _TOP_KEYS, "At the top,")
    table = _table(top.get("currency", {}), "currency")
    currency = Currency(**known_keys(table, Currency.__struct_fields__, "In [currency],"))
    revision = top.get("revision")
    if revision is not None and not (type(revision) is int and 0 <= revision < 1 << 63):
        raise InvalidInput("The key revision is not as it was exported.", "Remove it, or export again.")
    teams: dict[str, dict[str, Any]] = {}
    for tree in trees:
        for name, branch in tree.items():
            for path, fields in _branches(name, branch):
                if teams.get(path) and fields:
                    raise InvalidInput(f"The team {path} is given twice.")
                teams[path] = teams.get(path) or fields
    made = [make_team(name, fields) for name, fields in teams.items()]
    return checked_policy(Policy(income=top.get("income"), currency=currency, teams=made)), revision


def _table(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInput(
            f"{place[:300]} must be a table.", "A team begins with a line like [team.research]."
        )
    return value


def _branches(name: str, branch: object) -> Iterator[tuple[str, dict[str, Any]]]:
    table = _table(branch, f"team.{name}")
    beneath = [
        key for key, value in table.items() if isinstance(value, dict) and clean_key(key) not in FIELDS
    ]
    settings = {key: table.pop(key) for key in table.keys() - beneath}
    try:
        yield check_team_name(name), read_settings(name, dict(sorted(settings.items())))
    except InvalidInput as error:
        # To TOML, a misspelt key with a table as its value is a team beneath.
        near = suggestion(name.rpartition(".")[2], (*AMOUNTS, "members"))
        if "." in name and near and not FIELDS.keys() & map(clean_key, settings):
            error.hint = f"{name.rpartition('.')[2]} was read as a team. {near}"
        raise
    for key in beneath:
        yield from _branches(f"{name}.{key}", table[key])


def dump(info: PolicyInfo) -> str:
    policy = info.policy
    lines = ["# While this line is here, `tycoon team apply` undoes nobody else's later changes."]
    lines += _lines({"revision": info.revision, "income": policy.income})
    lines += ["", "[currency]", *_lines(msgspec.structs.asdict(policy.currency))]
    for team in policy.teams:
        lines += ["", f"[team.{team.name}]", *_lines(written(team))]
    return "\n".join(lines) + "\n"


def _lines(table: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {value_text(value)}" for key, value in table.items() if value is not None]


def value_text(value: Any) -> str:
    """TOML spells texts, numbers and lists as JSON does."""
    if not isinstance(value, dict):
        return json.dumps(plain_number(value))
    pairs = (f"{key if key.isidentifier() else json.dumps(key)} = {value_text(value[key])}" for key in value)
    return f"{{ {', '.join(pairs)} }}"
