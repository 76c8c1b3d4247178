"""Bounded reading of a trace's lines, columns and numbers."""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_sim.traces.trace import Item, Skipped, Unusable, sift

MAX_CHARS = 256 << 20
MAX_LINES = 2_000_000
MAX_LINE_CHARS = 100_000
MAX_DURATION_S = 10 * 365 * 86400
MAX_MOMENT_S = 2**32
HEAD_LINES = 200
"""A header, or the first job, must come within this many lines that are not blank or a comment."""

_SEPARATORS = "|,\t;"
_FILLER = _SEPARATORS + ' "\xa0\x1a\ufeff'
_TOTALS = ("total", "totals", "grandtotal", "subtotal", "sum")
# `12.000` is twelve to some and twelve thousand to others.
_WHOLE = re.compile(r"\+?\d+(\.00?|(\.\d+)?[eE]\+?\d+)?")

Line = tuple[int, str]
Cells = dict[str, str]


def read_lines(path: Path) -> list[Line]:
    """The lines that hold anything, with their numbers."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
            text = file.read(MAX_LINE_CHARS)
            if "\0" in text:
                raise InvalidInput(
                    f"{path} is not UTF-8 text.",
                    "Save it as UTF-8 text or CSV. A gzip file's name must end in .gz.",
                    code="bad_trace",
                )
            text += file.read(MAX_CHARS + 1 - len(text))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidInput(f"{path} cannot be read: {reason}.", code="bad_trace") from None
    if len(text) > MAX_CHARS or text.count("\n") > MAX_LINES:
        raise TooLarge(
            f"{path} holds more than {MAX_CHARS >> 20} MiB or {MAX_LINES:,} lines.",
            "Export a shorter period.",
        )
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip(_FILLER)]
    if not lines:
        raise InvalidInput(f"{path} is empty.", code="bad_trace")
    for number, line in lines:
        if len(line) > MAX_LINE_CHARS:
            raise TooLarge(f"Line {number} of {path} is longer than {MAX_LINE_CHARS:,} characters.")
    return lines


def key(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\W_]", "", name).lower()


class Table(NamedTuple):
    file: str
    columns: list[str]
    separator: str
    lines: Sequence[Line]

    def missing(self, needed: Collection[str]) -> list[str]:
        """Those of `needed` that are absent. Each is a name, or several joined by ' or '."""
        return [names for names in needed if not set(map(key, names.split(" or "))) & set(self.columns)]

    def parse(self, parse: Callable[[Cells], Item | None]) -> tuple[dict[int, Item], list[Skipped]]:
        """Cells are keyed by `key` of their column. The header comes again where files were joined."""

        def parse_line(line: str) -> Item | None:
            cells, width = _cells(line, self.separator), len(self.columns)
            if key(cells[0]) == self.columns[0] and list(map(key, cells[:width])) == self.columns:
                return None
            if key(cells[0]) in _TOTALS:
                raise Unusable("it is a row of totals")
            if len(cells) < width or any(cells[width:]):
                raise Unusable(f"it does not have the header's {width} cells", line)
            return parse(dict(zip(self.columns, cells, strict=False)))

        return sift(self.file, self.lines, parse_line)


def find_table(file: str, lines: Sequence[Line], names: Collection[str]) -> Table | None:
    """The table under the first line that has two of these columns. What is above it is a title."""
    wanted = set(map(key, names))
    for at, (number, line) in enumerate(lines[:HEAD_LINES]):
        separator = max(_SEPARATORS, key=line.count)
        columns = [key(cell) for cell in _cells(line.rstrip(_SEPARATORS + " "), separator)]
        if len(wanted.intersection(columns)) >= 2:
            if twice := sorted(name for name in wanted if columns.count(name) > 1):
                raise InvalidInput(
                    f"Line {number} of {file} names the column {twice[0]} twice.", code="bad_trace"
                )
            return Table(file, columns, separator, lines[at + 1 :])
    return None


def _cells(line: str, separator: str) -> list[str]:
    if separator == "|":  # sacct quotes nothing, so a quote in a job's name is only text.
        return [cell.strip().strip('"') for cell in line.split(separator)]
    # A line at a time, so that a stray quote spoils one row and not the rest of the file.
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def within(value: float, what: str, most: float, text: str, least: float = 0) -> float:
    if not least <= value <= most:
        raise Unusable(f"{what} is not between {least:,} and {most:,}", text)
    return value


def number(text: str, what: str, most: float, least: float = 0) -> float:
    try:
        return within(float(text), what, most, text, least)
    except ValueError:
        raise Unusable(f"{what} is not a number", text) from None


def whole(text: str, what: str, most: float, least: float = 0) -> int:
    if not _WHOLE.fullmatch(text):
        raise Unusable(f"{what} is not a whole number in plain digits" if text else f"{what} is empty", text)
    return int(number(text, what, most, least))


def once(seen: set[object], identity: object) -> None:
    if identity in seen:
        raise Unusable("it repeats an earlier row")
    seen.add(identity)
