"""What the terminal is shown. Nothing that another user wrote reaches it as a control character."""

import argparse
import os
import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tycoon_cli import status_line
from tycoon_core.errors import TycoonError
from tycoon_core.text import printable

_NUMBER = r"[-+]?\d[\d,.]*( ?[A-Za-z%]{1,3}|[\ddhms]*)|-|"
_RAW_CONTROL = "[\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
"""Compiled at first use, since every command imports this and few need both."""


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object) -> None:
    _write_json(msgspec.json.format(msgspec.json.encode(value)))


def print_json_lines(values: Iterable[object]) -> None:
    for value in values:
        _write_json(msgspec.json.encode(value))
        sys.stdout.flush()


def _write_json(data: bytes) -> None:
    text = re.sub(_RAW_CONTROL, lambda char: f"\\u{ord(char[0]):04x}", data.decode())
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode() + b"\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for line in table_lines(headers, rows):
        print(line)


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Columns that hold only numbers are aligned to the right."""
    columns = []
    for header, *cells in zip(headers, *rows, strict=True):
        numeric = all(map(re.compile(_NUMBER).fullmatch, cells))
        texts = [printable(cell) for cell in (header, *cells)]
        width = max(map(_width, texts))
        pads = [" " * (width - _width(text)) for text in texts]
        columns.append([pad + text if numeric else text + pad for text, pad in zip(texts, pads, strict=True)])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def print_fields(fields: Mapping[str, str | None]) -> None:
    """One labelled line for each field that has a value."""
    width = max(map(len, fields))
    for label, value in fields.items():
        if value:
            print(f"{label:<{width}}  {printable(value)}")


def note(text: str) -> None:
    """One line on stderr. It is unbuffered, so a signal handler may call it, and it never fails."""
    status_line.clear()
    try:
        os.write(2, f"{printable(text)}\n".encode())
    except OSError:
        return


def refusal(error: TycoonError) -> None:
    note(f"tycoon: {error.detail}")
    if error.hint:
        note(error.hint)


def local_time(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_s))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
