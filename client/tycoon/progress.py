"""Called from inside a job, to say how far it has got."""

import contextlib
import os

from tycoon_core.errors import InvalidInput


def report_progress(done: float, total: float = 1) -> None:
    """Report that `done` of `total` is done. Outside a job, or on a full disk, it does nothing."""
    if not (total > 0 and 0 <= done <= total):
        raise InvalidInput(f"Progress runs from 0 to the total, so it cannot be {done!r} of {total!r}.")
    with contextlib.suppress(OSError), open(os.environ.get("TYCOON_PROGRESS") or os.devnull, "w") as file:
        file.write(f"{float(done / total):.6f}\n")
