"""The lines that an array runs over. However the file was saved, the same lines give the same bytes."""

import codecs
import io
import os

from tycoon_core.errors import InvalidInput
from tycoon_core.ranges import MAX_LINE_BYTES, MAX_LINES_BYTES, MAX_TASKS
from tycoon_core.text import pack_text, printable

_BLOCK_BYTES = 1 << 18


def read_lines(path: str | bytes | os.PathLike[str]) -> bytes:
    """The lines that are not blank, trimmed and joined by newlines. `-` is standard input."""
    piped = path in ("-", b"-")
    shown = "standard input" if piped else printable(pack_text(os.fsencode(path)))
    try:
        with open(0 if piped else path, "rb", closefd=not piped) as file:
            data = file.read(MAX_LINES_BYTES + 1)
    except OSError as error:
        raise InvalidInput(
            f"Cannot read lines from {shown}: {error.strerror}.", "Name a text file with one line per task."
        ) from None
    if len(data) > MAX_LINES_BYTES:
        raise InvalidInput(f"There is over {MAX_LINES_BYTES >> 20} MiB in {shown}.", "Split it into several.")
    if b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidInput(
            f"There is UTF-16 or binary data in {shown}.", "Save it as UTF-8 text, one line per task."
        )
    lines = _tidy(data.removeprefix(codecs.BOM_UTF8), shown)
    if not lines:
        raise InvalidInput(f"There is nothing to run: {shown} is empty.", "Each line becomes one task.")
    if lines.count(b"\n") >= MAX_TASKS:
        raise InvalidInput(f"There are over {MAX_TASKS:,} lines in {shown}.", "Split it into several.")
    return lines


def _tidy(data: bytes, shown: str) -> bytes:
    stream = io.BytesIO(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
    blocks, seen = [], 0
    # In blocks, because millions of short lines held as objects would take a gigabyte.
    while lines := list(map(bytes.strip, stream.readlines(_BLOCK_BYTES))):
        if max(map(len, lines)) > MAX_LINE_BYTES:
            number = next(n for n, line in enumerate(lines, seen + 1) if len(line) > MAX_LINE_BYTES)
            raise InvalidInput(
                f"Line {number} of {shown} is over {MAX_LINE_BYTES:,} bytes.",
                "Put each task's data in a file, and list the files' names.",
            )
        blocks.append(b"\n".join(filter(None, lines)))
        seen += len(lines)
    return b"\n".join(filter(None, blocks))
