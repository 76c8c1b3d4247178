"""The room on a host's disk that jobs' output leaves to the agent, the keeper and Redis."""

import os
from pathlib import Path

_RESERVE_BYTES = 128 << 20
_RESERVE_FILES = 64
_LONG_LOG_BYTES = 16 << 20


def has_room(folder: str | Path, log_bytes: int = 0) -> bool:
    """Whether a log of this size may grow. Long ones stop earlier, so that one job stops no other."""
    disk = os.statvfs(folder)
    reserve_bytes = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 3)
    if log_bytes > _LONG_LOG_BYTES:
        reserve_bytes *= 2
    has_files = disk.f_favail >= _RESERVE_FILES or not disk.f_files  # Some file systems do not count them.
    return has_files and disk.f_bavail * disk.f_frsize >= reserve_bytes
