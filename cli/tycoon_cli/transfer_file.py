"""The CSV file of `tycoon transfer --batch`. The bank's own messages check the names and the amounts."""

import csv
import io
from typing import BinaryIO

from tycoon_core.errors import InvalidInput
from tycoon_core.units import parse_number

_MAX_BYTES = 2 << 20


def read(file: BinaryIO, memo: str) -> list[tuple[str, float, str]]:
    """`memo` is for the rows that have none."""
    if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise InvalidInput(f"A file of transfers has at most {_MAX_BYTES >> 20} MiB.")
    try:
        rows = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), strict=True)
        return [_transfer(row, rows.line_num, memo) for row in rows if any(row)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidInput(f"The file of transfers is not CSV in UTF-8: {error}.") from None


def _transfer(row: list[str], line: int, memo: str) -> tuple[str, float, str]:
    if len(row) not in (2, 3):
        raise InvalidInput(
            f"Line {line} is not TO,CREDITS or TO,CREDITS,MEMO.", "Quote a memo that has a comma."
        )
    to, credits, *own_memo = (cell.strip() for cell in row)
    return to, parse_number(credits, f"amount in line {line}"), "".join(own_memo) or memo
