"""The lines of an `--each-line` array, kept as one text and found by number."""

import io
import zlib
from array import array
from typing import Self

from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.ranges import MAX_LINE_BYTES, MAX_LINES_BYTES, MAX_TASKS


class Lines:
    """Blank lines are left out, and the rest are numbered from 1."""

    def __init__(self, text: bytes, packed: bytes | None = None) -> None:
        if len(text) > MAX_LINES_BYTES or text.count(b"\n") > MAX_TASKS:
            raise TooLarge(
                f"An array has at most {MAX_TASKS:,} lines, of {MAX_LINES_BYTES >> 20} MiB in all."
            )
        if b"\0" in text:
            raise InvalidInput("A line contains a NUL byte.")
        self._text = text
        self._starts = array("I")
        self.longest_bytes = at = 0
        for line in io.BytesIO(text):
            if len(line) > self.longest_bytes:
                self.longest_bytes = len(line)
            if len(line) > MAX_LINE_BYTES + len(b"\r\n"):
                raise InvalidInput(f"Line {len(self._starts) + 1} is over {MAX_LINE_BYTES:,} bytes long.")
            if not line.isspace():
                self._starts.append(at)
            at += len(line)
        if not self._starts:
            raise InvalidInput("There are no lines, so the array would have no task.")
        self.packed = packed or zlib.compress(text, 1)
        """As stored. Redis makes several copies of what it is sent."""

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(zlib.decompress(packed), packed)

    @property
    def size_bytes(self) -> int:
        return len(self._text) + len(self.packed) + self._starts.itemsize * len(self)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> bytes:
        start = self._starts[number - 1]
        end = self._text.find(b"\n", start)
        return self._text[start : end if end >= 0 else None].strip()
