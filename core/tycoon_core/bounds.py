"""What keeps a cluster's disks and hosts from filling up. An administrator sets these with `tycoon up`."""

import msgspec

DAY_S = 86400


class Bounds(msgspec.Struct, frozen=True, omit_defaults=True):
    """0 means no bound. The last two hold for each attempt."""

    keep_records_s: float = 90 * DAY_S
    """On a head for finished jobs, and on each host for its logs."""
    keep_journal_s: float = 400 * DAY_S
    max_log_bytes: int = 4 << 30
    max_processes: int = 8192
