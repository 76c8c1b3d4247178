"""Teams, and changes to them, on the terminal."""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from tycoon.team_file import value_text
from tycoon_cli import display
from tycoon_core.messages.policy import ROLLS, Difference, KeyChange, TeamInfo
from tycoon_core.messages.teams import Amount, Team, lineage
from tycoon_core.money import format_credits
from tycoon_core.team_values import written
from tycoon_core.text import printable, some_of
from tycoon_core.units import format_size

_HEADERS = ("TEAM", "STATE", "WEIGHT", "INCOME cr/h", "RUNNING", "WAITING", "USED", "MIN", "MAX", "MEMBERS")


def print_tree(teams: Sequence[TeamInfo]) -> None:
    if not teams:
        print("There are no teams. See `tycoon team add --help` and `tycoon team apply --help`.")
        return
    stopped = {team.name for team in teams if team.stopped}
    display.print_table(_HEADERS, [_row(team, not stopped.isdisjoint(lineage(team.name))) for team in teams])
    if not any(team.use for team in teams):
        sys.stdout.flush()
        display.note("The broker does not answer, so use is not shown.")


def _row(team: TeamInfo, stopped: bool) -> list[str]:
    use = team.use
    return [
        "  " * team.name.count(".") + team.name,
        "stopped" if stopped else "open",
        f"{team.weight:g}",
        format_credits(team.income),
        *((str(use.running), str(use.waiting), amount_words(use.used)) if use else "---"),
        amount_words(use.min if use and team.min else team.min),
        amount_words(use.max if use and team.max else team.max, zeros=True),
        some_of(list(team.incomes)),
    ]


def amount_words(amount: Amount | None, *, zeros: bool = False) -> str:
    if amount is None:
        return "-"
    parts = [
        (amount.percent, f"{amount.percent or 0:g}%"),
        (amount.cpus, _count(amount.cpus, "cpu")),
        (amount.gpus, _count(amount.gpus, "gpu")),
        (amount.mem_bytes, format_size(amount.mem_bytes or 0)),
    ]
    return ", ".join(text for value, text in parts if value or (zeros and value is not None)) or "-"


def _count(number: float | None, unit: str) -> str:
    shown = round(number or 0, 2)
    return f"{shown:g} {unit}{'s' * (shown != 1)}"


def print_team(team: TeamInfo) -> None:
    settings = Team(**{field: getattr(team, field) for field in Team.__struct_fields__})
    fields: dict[str, str | None] = {
        "Team": team.name + " (stopped)" * team.stopped,
        "Income": f"{format_credits(team.income)} credits/h",
    }
    if use := team.use:
        fields |= {
            "Jobs": f"{use.running} running and {use.waiting} waiting",
            "Uses": amount_words(use.used),
            "Guaranteed": amount_words(use.min) if team.min else None,
            "At most": amount_words(use.max, zeros=True) if team.max else None,
        }
    display.print_fields(fields)
    print()
    for key, value in ({"weight": team.weight, "order": team.order} | written(settings)).items():
        print(printable(f"{key} = {value_text(value)}"))
    if team.incomes:
        print()
        rows = [[name, format_credits(income)] for name, income in team.incomes.items()]
        display.print_table(["MEMBER", "INCOME cr/h"], rows)


def print_difference(difference: Difference) -> None:
    signs = dict.fromkeys(difference.added, "+") | dict.fromkeys(difference.removed, "-")
    by_team: dict[str, list[KeyChange]] = {name: [] for name in signs}
    for change in difference.keys:
        by_team.setdefault(change.team or "", []).append(change)
    for name in sorted(by_team, key=lambda name: name.split(".")):
        if name:
            print(f"{signs.get(name, '~')} team {name}")
        for change in by_team[name]:
            print(printable("    " * bool(name) + _key_line(change)))
    if difference.incomes:
        print()
        rows = [
            [each.account, format_credits(each.old), format_credits(each.new)] for each in difference.incomes
        ]
        display.print_table(["INCOME OF", "FROM cr/h", "TO cr/h"], rows)
        print()
    if difference.applied:
        print(f"In force as revision {difference.revision}.", flush=True)
    else:
        print("This is a dry run, so nothing was changed." if by_team else "No change.", flush=True)
    for note in difference.notes:
        display.note(note)


def _key_line(change: KeyChange) -> str:
    _, key, old, new = msgspec.structs.astuple(change)
    if old is None or new is None:
        return f"+ {key} = {value_text(new)}" if old is None else f"- {key} = {value_text(old)}"
    if key not in ROLLS:
        return f"~ {key}: {value_text(old)} -> {value_text(new)}"
    before, after = _weights(old), _weights(new)
    entries = [f"-{entry}" for entry in before if entry not in after]
    for entry, weight in after.items():
        if entry not in before:
            entries.append(f"+{entry}" + f"={weight:g}" * (weight != 1))
        elif weight != before[entry]:
            entries.append(f"{entry} {before[entry]:g} -> {weight:g}")
    return f"~ {key}: {', '.join(entries)}"


def _weights(roll: Any) -> dict[str, float]:
    return roll if isinstance(roll, dict) else dict.fromkeys(roll, 1)
