"""What a job takes over from the process that submits it: variables, working folder and umask."""

import _thread  # `threading` takes a hundredth of a command's time to import.
import functools
import os
from collections.abc import Mapping

from tycoon_core.errors import InvalidInput
from tycoon_core.text import OsText, pack_text

_NOT_INHERITED = frozenset(
    # The host sets these for the user that the job runs as, and for the job itself.
    b"HOME USER LOGNAME PWD OLDPWD TYCOON_JOB_ID TYCOON_TASK_ID TYCOON_ATTEMPT TYCOON_CPUS TYCOON_LINE "
    b"TYCOON_PROGRESS TYCOON_RANK TYCOON_NODES TYCOON_HOSTS".split()
)
_OF_A_RANK = (b"MASTER_ADDR", b"MASTER_PORT", b"NODE_RANK", b"PET_", b"GLOO_SOCKET_IFNAME")
_UMASK_LOCK = _thread.allocate_lock()


def variables() -> dict[str, OsText]:
    # Reading the mapping item by item would take a quarter of the time that a submission spends here.
    present: Mapping[bytes, bytes] = getattr(os.environb, "_data", os.environb)
    return _passed_on(tuple(present.items())).copy()


@functools.lru_cache(maxsize=1)
def _passed_on(items: tuple[tuple[bytes, bytes], ...]) -> dict[str, OsText]:
    present = dict(items)
    of_this_job = _OF_A_RANK * (b"TYCOON_RANK" in present) + (b"SLURM",) * (b"TYCOON_JOB_ID" in present)
    # Inside a job, this thread count was the host's choice for that job rather than the user's.
    if present.get(b"OMP_NUM_THREADS", b"") == present.get(b"TYCOON_CPUS"):
        present.pop(b"OMP_NUM_THREADS", None)
    return {
        name.decode(errors="replace"): pack_text(value)
        for name, value in present.items()
        if name and name not in _NOT_INHERITED and not name.startswith(of_this_job)
    }


def working_folder(given: str | bytes | os.PathLike[str] | None) -> bytes:
    try:
        return os.path.abspath(os.fsencode(given)) if given else os.getcwdb()
    except FileNotFoundError:
        raise InvalidInput("The current folder no longer exists.", "Change to one that does.") from None


def umask() -> int:
    # Reading the mask means setting it, so two threads could each take the other's stand-in for the real one.
    with _UMASK_LOCK:
        mask = os.umask(0o077)
        os.umask(mask)
    return mask
