"""The CSV file of `tycoon transfer --batch`. The bank's own messages check the names and the amounts."""

import csv
import io
import re
from typing import BinaryIO

from tycoon_core.errors import InvalidInput
from tycoon_core.units import parse_number

_MAX_BYTES = 2 << 20
_HEADERS = (["to", "credits"], ["to", "credits", "memo"])


def read(file: BinaryIO, memo: str) -> list[tuple[str, float, str]]:
    """`memo` is for the rows that have none."""
    if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise InvalidInput(f"A file of transfers has at most {_MAX_BYTES >> 20} MiB.")
    try:
        text = data.decode("utf-8-sig")
        separator = next((char for char in text if char in ",;\t"), ",")  # No account's name has one.
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        return [
            _transfer(row, reader.line_num, memo)
            for row in rows
            if any(row) and [cell.lower() for cell in row if cell] not in _HEADERS
        ]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidInput(f"The file of transfers is not CSV in UTF-8: {error}.") from None


def _transfer(row: list[str], line: int, memo: str) -> tuple[str, float, str]:
    if len(row) < 2 or any(row[3:]):
        raise InvalidInput(
            f"Line {line} is not TO,CREDITS or TO,CREDITS,MEMO.", "Quote a memo that has a comma."
        )
    to, credits, *own_memo = row
    if credits.isdecimal() and re.fullmatch(r"\d[\d.]*", "".join(own_memo)):
        raise InvalidInput(
            f"Line {line} may have a comma within its amount, or a number as its memo.",
            "Write the amount without a comma, and with a decimal point.",
        )
    return to, parse_number(credits, f"amount in line {line}"), "".join(own_memo) or memo
