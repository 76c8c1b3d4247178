"""Names of files for a job's output, with Slurm's placeholders such as `%j` and `%4a`."""

import re
from collections.abc import Mapping

from tycoon_core.faults import check_length, fault_at

_PLACEHOLDER = re.compile(r"%([0-9]{0,2})(.?)", re.DOTALL)
_LETTERS = "%AajJnNtux"
_MAX_CHARS = 4096


def check_pattern(pattern: str) -> str:
    check_length("file name", pattern, _MAX_CHARS, code="bad_pattern")
    if not pattern or "\0" in pattern:
        raise fault_at("file name", pattern, 0, "it is empty or has a NUL byte", code="bad_pattern")
    for match in _PLACEHOLDER.finditer(pattern):
        if not match[2] or match[2] not in _LETTERS:
            hint = f"The placeholders are {', '.join(f'%{letter}' for letter in _LETTERS)}."
            raise fault_at(
                "file name", pattern, match.start(), "that is no placeholder", hint, code="bad_pattern"
            )
    return pattern


def letters_in(pattern: str) -> set[str]:
    return {match[2] for match in _PLACEHOLDER.finditer(pattern)}


def expand(pattern: str, values: Mapping[str, int | str]) -> str:
    """A number is padded with zeros to the width that is given."""

    def value(match: re.Match[str]) -> str:
        found = values.get(match[2], "%")
        return str(found).zfill(int(match[1] or 0)) if isinstance(found, int) else found

    return _PLACEHOLDER.sub(value, pattern)
