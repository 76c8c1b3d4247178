"""Limits on the depth and the number of values in JSON, msgpack and TOML, checked before any is decoded.

One byte can decode to an object of a hundred, so a limit on bytes alone would not bound the memory.
Faults of syntax are left for the decoder to name.
"""

import re
from collections.abc import Sequence
from itertools import islice

from tycoon_core.errors import InvalidInput, TooLarge

MAX_DEPTH = 32
MAX_VALUES = 250_000
_SHOWN_STEPS = 6
_SHOWN_CHARS = 40
_JSON_TOKEN = re.compile(rb'"[^"]*"?|[\[\]{}:,]')
_TOML_TOKEN = "|".join(
    (
        r'"{3}[\s\S]*?(?:"{3,5}|\Z)',
        r"'{3}[\s\S]*?(?:'{3,5}|\Z)",
        r'"[^"\n]*"?',
        r"'[^'\n]*'?",
        r"#.*",
        r"[][{}.,\n]",
    )
)
_NOT_JSON_OPENERS = bytes(set(range(256)) - set(b"[{"))
_NOT_MSGPACK_OPENERS = bytes(set(range(256)) - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})
_MSGPACK_FIXED = {
    **dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), strict=True)),
    **{lead: lead & 31 for lead in range(0xA0, 0xC0)},
}
"""The bytes that follow a value's first, and below, the bytes that state its length."""
_MSGPACK_COUNTED = {
    **dict(zip(range(0xC4, 0xCA), (1, 2, 4, 1, 2, 4), strict=True)),
    **dict(zip(range(0xD9, 0xE0), (1, 2, 4, 2, 4, 2, 4), strict=True)),
}
Step = int | slice
"""An index in a list, or where a key is written."""


def check_json(data: bytes) -> None:
    if _is_plainly_small(data, _NOT_JSON_OPENERS):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    path: list[Step] = []
    values, text = 0, slice(0)
    # An entry has at most five tokens, so more than these can only be a fault of syntax.
    for token in islice(_JSON_TOKEN.finditer(data), 6 * MAX_VALUES):
        mark = chr(data[token.start()])
        if mark == '"':
            text = slice(token.start() + 1, token.end() - 1)
        elif mark in "[{":
            path.append(0 if mark == "[" else slice(0))
            _check_depth(data, path)
            values += 1
        elif not path:
            return
        elif mark == ":":
            path[-1] = text
        elif mark == ",":
            values += 1
            if isinstance(path[-1], int):
                path[-1] += 1
        else:
            path.pop()
        if values > MAX_VALUES:
            raise _too_many(data, path)


def check_msgpack(data: bytes) -> None:
    if _is_plainly_small(data, _NOT_MSGPACK_OPENERS):
        return
    path: list[Step] = []
    left: list[int] = []
    at = values = 0
    while at < len(data):
        lead, start = data[at], at + 1
        size = _MSGPACK_FIXED.get(lead, 0)
        if width := _MSGPACK_COUNTED.get(lead):
            size, start = int.from_bytes(data[start : start + width]) + (0xC7 <= lead <= 0xC9), start + width
        opens = 0x80 <= lead < 0xA0 or 0xDC <= lead < 0xE0
        at = start if opens else start + size
        if left:
            left[-1] -= 1
            if isinstance(path[-1], int):
                path[-1] += 1
            elif left[-1] % 2:
                path[-1] = slice(start, at)
        if opens:
            count, is_map = size if width else lead & 15, lead < 0x90 or lead > 0xDD
            if count > len(data) - at:
                return
            path.append(slice(0) if is_map else -1)
            left.append(count * 2 if is_map else count)
            _check_depth(data, path)
            if (values := values + count) > MAX_VALUES:
                raise _too_many(data, path)
        while left and not left[-1]:
            del left[-1], path[-1]
        if not left:
            return


def too_deep_in_toml(text: str) -> int | None:
    """The number of the first line that is. A key with many dots takes tomllib minutes and gigabytes."""
    depths, dots = [0], 0
    # A backslash means nothing in single quotes, but neither do these pairs there.
    for token in re.finditer(_TOML_TOKEN, text := re.sub(r'\\[\\"]', "__", text)):
        mark = text[token.start()]
        if mark in "[{":
            depths.append(depths[-1] + dots + 1)
        elif mark in "]}" and len(depths) > 1:
            depths.pop()
        dots = dots + 1 if mark == "." else dots * (mark in "\"'")
        if depths[-1] + dots > MAX_DEPTH:
            return text.count("\n", 0, token.start()) + 1
    return None


def _is_plainly_small(data: bytes, not_openers: bytes) -> bool:
    return len(data) <= MAX_VALUES and len(data.translate(None, not_openers)) <= MAX_DEPTH


def _check_depth(data: bytes, path: Sequence[Step]) -> None:
    if len(path) > MAX_DEPTH:
        raise InvalidInput(
            f"At {_place(data, path[:_SHOWN_STEPS])}...: lists and maps are nested at most {MAX_DEPTH} deep.",
        )


def _too_many(data: bytes, path: Sequence[Step]) -> TooLarge:
    return TooLarge(
        f"At {_place(data, path[:-1][:_SHOWN_STEPS]) or 'its top'}: "
        f"a request's lists and maps have at most {MAX_VALUES:,} entries in all."
    )


def _place(data: bytes, path: Sequence[Step]) -> str:
    return "".join(
        f"[{step}]" if isinstance(step, int) else f".{data[step][:_SHOWN_CHARS].decode(errors='replace')}"
        for step in path
    ).removeprefix(".")
