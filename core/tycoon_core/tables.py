"""Tables as people type them: TOML files, and keys in any letter case."""

import difflib
import io
import json
import tomllib
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.shapes import MAX_DEPTH, too_deep_in_toml

MAX_FILE_BYTES = 4 << 20


def read_toml(file: BinaryIO, kind: str, code: str) -> dict[str, Any]:
    if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise TooLarge(f"A {kind} file has at most {MAX_FILE_BYTES >> 20} MiB.")
    path = getattr(file, "name", None)
    try:
        # Other than ASCII in a comment changes nothing, and in a value it must not be guessed at.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="surrogateescape").read()
        if line := too_deep_in_toml(text):
            place = f"Line {line} of {path or 'the file'}"
            raise InvalidInput(f"{place} is nested more than {MAX_DEPTH} deep.", code=code)
        return tomllib.loads(text)
    except ValueError as error:
        raise InvalidInput(f"{path or 'The file'} is not TOML: {str(error)[:300]}.", code=code) from None


def clean_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def known_keys(
    table: Mapping[str, Any], known: Collection[str], place: str, code: str = "bad_team"
) -> dict[str, Any]:
    """The table with its keys in their own spelling. `place` begins the sentence of a refusal."""
    found: dict[str, Any] = {}
    for typed, value in table.items():
        if (key := clean_key(typed)) not in known:
            hint = suggestion(key, known) or f"The keys are {', '.join(known)}."
            raise InvalidInput(f"{place} there is no key {typed[:80]!r}.", hint, code=code)
        if key in found:
            raise InvalidInput(f"{place} {key} is given twice.", code=code)
        found[key] = value
    return found


def suggestion(word: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(word[:300], known, n=1)
    return f"Did you mean {near[0]}?" if near else ""
