"""Text from the operating system keeps its bytes on the wire; text from users stays text on a terminal."""

from collections.abc import Sequence

import msgspec


class RawText(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An argument, path or variable whose bytes are not UTF-8 (base64 in JSON)."""

    raw: bytes


OsText = str | RawText


def pack_text(data: bytes) -> OsText:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return RawText(data)


def text_bytes(text: OsText) -> bytes:
    return text.encode() if isinstance(text, str) else text.raw


def has_nul(texts: Sequence[OsText]) -> bool:
    try:
        return "\0" in "".join(texts)  # type: ignore[arg-type]
    except TypeError:  # Seldom is any raw.
        return any(b"\0" in text_bytes(text) for text in texts)


def some_of(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + f" and {len(names) - shown:,} more" * (len(names) > shown)


def printable(text: OsText) -> str:
    """Spell out control characters, so that the text can neither move the cursor nor forge a line."""
    decoded = text if isinstance(text, str) else text.raw.decode(errors="backslashreplace")
    if decoded.isprintable():
        return decoded
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in decoded)
