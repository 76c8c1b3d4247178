"""Whether a disk has room enough for the books."""

import os

RESERVE_BYTES = 32 << 20


def has_room(folder: os.PathLike[str]) -> bool:
    try:
        disk = os.statvfs(folder)
    except FileNotFoundError:  # Its home has been deleted, which is noticed elsewhere.
        return True
    free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    return not disk.f_blocks or free_blocks * disk.f_frsize >= RESERVE_BYTES
