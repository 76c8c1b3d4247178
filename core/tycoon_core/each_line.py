"""How a task gets its line. A line is data: it becomes a variable or an argument, and never part of code."""

import re
from collections.abc import Sequence

from tycoon_core.errors import InvalidInput
from tycoon_core.text import OsText, text_bytes

VARIABLE = b"TYCOON_LINE"
_PLACE = b"{}"
_INTERPRETER = rb"(sh|python[\d.]*|perl|ruby|node)$"
_CODE_FOLLOWS = rb"-[a-z]{0,3}[ce]|--(eval|command)"


def _reads_variable(argv: Sequence[bytes]) -> bool:
    return any(VARIABLE in word for word in argv)


def check_command(command: Sequence[OsText]) -> None:
    argv = [text_bytes(word) for word in command]
    if _reads_variable(argv):
        return
    for before, word in zip([b"", *argv], argv, strict=False):
        is_code = re.search(rb"[\n;|&<>$`'\"()]", word) or (
            re.fullmatch(_CODE_FOLLOWS, before) and (b" " in word or re.search(_INTERPRETER, argv[0]))
        )
        if _PLACE in word and is_code:
            raise InvalidInput(
                f"The argument {word[:80].decode(errors='replace')!r} looks like code, "
                "and a line put in place of its {} could run as code too.",
                f"Read the variable {VARIABLE.decode()} there, as in: sh -c 'gzip \"${VARIABLE.decode()}\"'.",
            )


def growth_bytes(command: Sequence[OsText], line_bytes: int) -> int:
    """The most that a line of this length adds to the command."""
    return line_bytes * max(1, sum(text_bytes(word).count(_PLACE) for word in command))


def with_line(argv: Sequence[bytes], line: bytes) -> list[bytes]:
    """The line takes the place of each `{}`, or comes last; unless the command reads the variable itself."""
    if _reads_variable(argv):
        return list(argv)
    if any(_PLACE in word for word in argv):
        return [word.replace(_PLACE, line) for word in argv]
    # After `sh -c CODE` the first word becomes $0, and most scripts read $1.
    ends_in_script = len(argv) > 2 and argv[-3].endswith(b"sh") and re.fullmatch(rb"-[a-z]*c", argv[-2])
    return [*argv, *[line] * (2 if ends_in_script else 1)]
