"""Whose the processes on one card are: a job's that was given the card, or a stranger's.

In a container NVML may report the host's pids, which match no process here. Until one of its pids has matched
a job, such a process that appears while the card has jobs is taken for theirs, though for none in particular.
"""

import os
import pwd
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from tycoon_core.messages.cards import Stranger
from tycoon_hostagent import procfs
from tycoon_hostagent.nvml import Process

_GRACE_S = 1.0
"""A process that is starting or ending can be on the card and in no job for a moment."""
_DISPLAY_BYTES = 512 << 20
_COARSE_BYTES = 64 << 20


@dataclass
class _Entry:
    since: float
    presumed_ours: bool
    slot: str | None = None
    checked_at: float = -_GRACE_S
    seen_at: float = 0.0
    identity: tuple[str, str] | None = None


class Census:
    def __init__(self, pids_of: Callable[[str], list[int]]) -> None:
        self._pids_of = pids_of
        self._entries: dict[int, _Entry] = {}
        self._pids_match = False
        self.strangers: tuple[Stranger, ...] = ()

    def take(self, now: float, processes: Mapping[int, Process], slots: Collection[str]) -> None:
        for pid in processes:
            if pid not in self._entries:
                # On a card with no job, a new process cannot be one that is about to be found in a job.
                self._entries[pid] = _Entry(now - _GRACE_S * (not slots), bool(slots) and not _exists(pid))
            self._entries[pid].seen_at = now
        # Samples lag, so a process is remembered for a while after it has left.
        self._entries = {pid: e for pid, e in self._entries.items() if now - e.seen_at <= _GRACE_S}
        for entry in self._entries.values():
            if (entry.slot and entry.slot not in slots) or (entry.presumed_ours and not slots):
                entry.slot, entry.presumed_ours, entry.since = None, False, now
        self._place(now, slots)
        self.strangers = tuple(
            self._describe(pid, process)
            for pid, process in sorted(processes.items())
            if self._is_stranger(now, pid) and (process.computes or (process.mem_bytes or 0) > _DISPLAY_BYTES)
        )

    def slot_of(self, pid: int) -> str | None:
        return self._entries[pid].slot if pid in self._entries else None

    def is_unplaced(self, pid: int) -> bool:
        """Whether it is taken for some job's, without knowing which."""
        return not self._pids_match and pid in self._entries and self._entries[pid].presumed_ours

    def _place(self, now: float, slots: Collection[str]) -> None:
        unknown = {pid: entry for pid, entry in self._entries.items() if entry.slot is None}
        if all(now - entry.checked_at < _GRACE_S / 2 for entry in unknown.values()):
            return
        owners = {pid: slot for slot in slots for pid in self._pids_of(slot)}
        for pid, entry in unknown.items():
            entry.slot, entry.checked_at = owners.get(pid), now
            self._pids_match |= pid in owners

    def _is_stranger(self, now: float, pid: int) -> bool:
        entry = self._entries[pid]
        return entry.slot is None and entry.since <= now - _GRACE_S and not self.is_unplaced(pid)

    def _describe(self, pid: int, process: Process) -> Stranger:
        entry = self._entries[pid]
        entry.identity = entry.identity or _identify(pid)
        return Stranger(pid, *entry.identity, process.mem_bytes and coarse(process.mem_bytes))


def coarse(mem_bytes: int) -> int:
    """Rounded up, so that small changes are not news."""
    return mem_bytes + -mem_bytes % _COARSE_BYTES


def _exists(pid: int) -> bool:
    """Unlike a look in /proc, this also finds a process that `hidepid` hides."""
    try:
        return pid > 0 and os.getpgid(pid) >= 0
    except OSError as error:
        return isinstance(error, PermissionError)


def _identify(pid: int) -> tuple[str, str]:
    """The user and the program's name. Arguments can hold secrets, so they are left out."""
    program = procfs.read(f"/proc/{pid}/comm").decode(errors="replace").strip()
    program = "".join(filter(str.isprintable, program))
    try:
        uid = os.stat(f"/proc/{pid}").st_uid
        return pwd.getpwuid(uid).pw_name, program
    except KeyError:
        return str(uid), program
    except OSError:
        return "", program
