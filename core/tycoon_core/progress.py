"""How far a job says it has got. The job may write anything, and nothing that it writes is an error."""

import math

_MAX_LINE_CHARS = 200


def parse_progress(text: str) -> float | None:
    """The fraction in the last line that is not blank: `0.4`, `40%` or `4/10`."""
    lines = text.rstrip()[-_MAX_LINE_CHARS - 1 :].splitlines()
    if not lines or len(line := lines[-1]) > _MAX_LINE_CHARS:
        return None
    done, slash, total = line.partition("/")
    if not slash:
        done, total = (line[:-1], "100") if line.endswith("%") else (line, "1")
    try:
        part, whole = float(done), float(total)
    except ValueError:
        return None
    return part / whole if 0 <= part <= whole and 0 < whole < math.inf else None
