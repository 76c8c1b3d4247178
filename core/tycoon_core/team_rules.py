"""What makes a policy sound. A refusal names the team, and the key as a team file spells it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.accounts import check_name
from tycoon_core.messages.policy import ROLLS, Policy
from tycoon_core.messages.teams import Amount, Order, Team, lineage
from tycoon_core.money import MAX_CREDITS, to_micros
from tycoon_core.tables import clean_key
from tycoon_core.units import format_size

ANYONE = "*"
MAX_TEAMS = 1000
MAX_DEPTH = 8
MAX_ENTRIES = 20_000
MAX_HOURS = 90 * 24
LEAST_WEIGHT = 0.000001
AMOUNTS = ("min", "max", "user_max")
COUNTS = ("max_running", "max_waiting", "user_max_running", "user_max_waiting")
_MOST = 1_000_000
_MOST_BYTES = 1 << 60
_MOST_S = 10 * 365 * 86400
_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,31}")
_GROUP = re.compile(r"@[A-Za-z0-9_][A-Za-z0-9_.@\\ -]{0,63}")
_RESOURCES = ("cpus", "mem_bytes", "gpus")

Measure = tuple[str, bool]
"""A resource, and whether it is counted in percent. The bank cannot compare a percentage with an amount."""


def key_of(field: str) -> str:
    """In a file the value carries the unit, so the key does not."""
    return field.removesuffix("_bytes").removesuffix("_s")


FIELDS = {key_of(field): field for field in Team.__struct_fields__ if field != "name"}


def fault(team: str, key: str, problem: str, hint: str = "") -> InvalidInput:
    return InvalidInput(f"In team {team[:300]}, {key[:80]} {problem}.", hint, code="bad_team")


def parent_of(name: str) -> str:
    """The empty name stands for the cluster."""
    return name.rpartition(".")[0]


def check_team_name(name: str) -> str:
    parts = name.split(".")
    if len(parts) > MAX_DEPTH or not all(map(_PART.fullmatch, parts)):
        raise InvalidInput(
            f"{name[:80]!r} cannot be a team's name.",
            f"Use up to {MAX_DEPTH} parts with dots between them, "
            "each of up to 32 letters, digits, _ and -, and not starting with -.",
            code="bad_team",
        )
    if taken := [part for part in parts[1:] if clean_key(part) in FIELDS]:
        raise fault(parts[0], taken[0], "is a key, so it cannot name a team", "Choose another name.")
    return name


def check_team(team: Team) -> Team:
    """The rules that need no other team."""
    name = check_team_name(team.name)

    def check(key: str, value: object, least: float, most: float, *, whole: bool = False) -> None:
        if value is not None and (problem := _out_of_range(value, least, most, whole)):
            raise fault(name, key, problem)

    check("weight", team.weight, LEAST_WEIGHT, _MOST)
    for roll in ROLLS:
        for entry in getattr(team, roll):
            _check_entry(name, roll, entry)
    for entry, weight in team.members.items():
        check(f"members.{entry}", weight, LEAST_WEIGHT, _MOST)
    if team.order not in get_args(Order):
        raise fault(name, "order", f"must be bid, fifo or fair, not {team.order!r:.40}")
    if not isinstance(team.stopped, bool):
        raise fault(name, "stopped", f"must be true or false, not {team.stopped!r:.40}")
    for key in AMOUNTS:
        if (amount := getattr(team, key)) == Amount():
            raise fault(name, key, "is empty", "Give a percentage, or cpus, mem or gpus; or leave it out.")
        if amount:
            check(f"{key}.percent", amount.percent, 0, 100)
            check(f"{key}.cpus", amount.cpus, 0, _MOST)
            check(f"{key}.gpus", amount.gpus, 0, _MOST)
            check(f"{key}.mem (in bytes)", amount.mem_bytes, 0, _MOST_BYTES, whole=True)
    for key in COUNTS:
        check(key, getattr(team, key), int(key.endswith("waiting")), 1000 * _MOST, whole=True)
    check("job_mem (in bytes)", team.job_mem_bytes, 1, _MOST_BYTES, whole=True)
    check("default_mem (in bytes)", team.default_mem_bytes, 1, _MOST_BYTES, whole=True)
    check("job_time (in seconds)", team.job_time_s, 0.1, _MOST_S)
    return team


def checked_policy(policy: Policy) -> Policy:
    """The same with its missing parents, and each team before those beneath it."""
    _check_money(policy)
    _check_count(len(policy.teams))
    if sum(len(getattr(team, roll)) for team in policy.teams for roll in ROLLS) > MAX_ENTRIES:
        raise InvalidInput(
            f"All teams together name at most {MAX_ENTRIES:,} accounts and groups.",
            "Name Unix groups instead of their members.",
            code="bad_team",
        )
    teams: dict[str, Team] = {}
    for team in map(check_team, policy.teams):
        if teams.setdefault(team.name, team) is not team:
            raise InvalidInput(f"The team {team.name} is given twice.", code="bad_team")
    names = sorted({above for name in teams for above in lineage(name)}, key=lambda name: name.split("."))
    _check_count(len(names))
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise InvalidInput(f"The teams {other} and {name} differ only in letter case.", code="bad_team")
    teams = {name: teams.get(name) or Team(name=name) for name in names}
    guarantees(teams)
    _check_memory(teams)
    _check_defaults(teams)
    return msgspec.structs.replace(policy, teams=list(teams.values()))


def guarantees(teams: Mapping[str, Team]) -> dict[str, dict[Measure, float]]:
    """What each team asks of the one above: its own min, or else the sum of those beneath it."""
    asked: dict[str, dict[Measure, float]] = {name: Counter() for name in ("", *teams)}  # type: ignore[misc]
    for name in sorted(teams, key=len, reverse=True):
        own, most = dict(_measures(teams[name].min)), dict(_measures(teams[name].max))
        _check_within(name, "max", most, own, "its min is")
        _check_within(name, "min", own, asked[name], "the mins beneath it add up to")
        _check_within(name, "max", most, asked[name], "the mins beneath it add up to")
        asked[name] = {**asked[name], **own}
        for measure, value in asked[name].items():
            asked[parent_of(name)][measure] += value
    for measure, value in asked[""].items():
        if measure[1] and exceeds(value, 100):
            names = ", ".join(name for name in teams if "." not in name and asked[name].get(measure))
            raise InvalidInput(
                f"The mins of {names[:300]} add up to {describe(measure, value)}.",
                "No more than the whole cluster can be guaranteed.",
                code="bad_team",
            )
    return asked


def exceeds(value: float, bound: float) -> bool:
    return value > bound * (1 + 1e-12)


def describe(measure: Measure, value: float) -> str:
    resource, in_percent = measure
    if in_percent:
        return f"{value:.12g}% of the {key_of(resource)}"
    return f"{format_size(round(value))} of memory" if resource == "mem_bytes" else f"{value:.12g} {resource}"


def _measures(amount: Amount | None) -> Iterator[tuple[Measure, float]]:
    for resource in _RESOURCES:
        if amount and (value := getattr(amount, resource)) is not None:
            yield (resource, False), value
        elif amount and amount.percent is not None:
            yield (resource, True), amount.percent


def _check_within(
    name: str, key: str, bounds: Mapping[Measure, float], values: Mapping[Measure, float], what: str
) -> None:
    for measure, bound in bounds.items():
        if exceeds(value := values.get(measure, 0), bound):
            raise fault(name, key, f"is {describe(measure, bound)}, but {what} {describe(measure, value)}")


def _check_memory(teams: Mapping[str, Team]) -> None:
    for name in teams:
        line = [teams[above] for above in lineage(name)]
        default = next((team for team in line if team.default_mem_bytes), None)
        for team in line:
            if default and 0 < (most := team.job_mem_bytes or 0) < (size := default.default_mem_bytes or 0):
                raise fault(
                    default.name,
                    "default_mem",
                    f"is {format_size(size)}, above the job_mem of {team.name}, {format_size(most)}",
                    f"Give {name} a default_mem within that.",
                )


def _check_defaults(teams: Mapping[str, Team]) -> None:
    """Of two teams that are a group's default, the deeper wins. An account has one."""
    seen: dict[tuple[str, int], str] = {}
    for name, team in teams.items():
        for entry in team.default_for:
            depth = name.count(".") if entry.startswith(("@", ANYONE)) else 0
            if (other := seen.setdefault((entry, depth), name)) != name:
                raise fault(name, "default_for", f"names {entry}, as that of {other} does", "Choose one.")


def _check_entry(team: str, roll: str, entry: object) -> None:
    try:
        if not isinstance(entry, str) or (entry != ANYONE and not _GROUP.fullmatch(entry)):
            check_name(entry if isinstance(entry, str) else "", "an account")
    except InvalidInput:
        raise fault(team, roll, f"has {entry!r:.80}", "Each entry is an account, @group or *.") from None


def _check_count(teams: int) -> None:
    if teams > MAX_TEAMS:
        raise InvalidInput(f"A cluster has at most {MAX_TEAMS:,} teams, not {teams:,}.", code="bad_team")


def _check_money(policy: Policy) -> None:
    currency = policy.currency
    problems = {
        "income": policy.income is not None and _out_of_range(policy.income, 0, MAX_CREDITS),
        "currency.income": _out_of_range(currency.income, 0, MAX_CREDITS),
        "currency.savings_hours": _out_of_range(currency.savings_hours, 1, MAX_HOURS, whole=True),
        "currency.opening_hours": _out_of_range(currency.opening_hours, 0, MAX_HOURS, whole=True),
        "currency.ceiling": _out_of_range(currency.ceiling, 1, _MOST),
    }
    for key, problem in problems.items():
        if problem:
            raise InvalidInput(f"The key {key} {problem}.", code="bad_team")
    to_micros(policy.income or 0, "key income")
    to_micros(currency.income, "key currency.income")
    if currency.opening_hours > currency.savings_hours:
        raise InvalidInput(
            f"The key currency.opening_hours is {currency.opening_hours}, "
            f"above savings_hours, {currency.savings_hours}.",
            code="bad_team",
        )


def _out_of_range(value: object, least: float, most: float, whole: bool = False) -> str:
    is_number = isinstance(value, int) if whole else isinstance(value, int | float)
    if is_number and not isinstance(value, bool) and least <= value <= most:  # type: ignore[operator]
        return ""
    bounds = f"from {least:f}".rstrip("0").rstrip(".") + f" to {most:,}"
    return f"must be a {'whole ' * whole}number {bounds}, not {value!r:.40}"
