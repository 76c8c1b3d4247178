"""The agent's state on disk, in SQLite: enough for a restarted agent to adopt its jobs and settle for them.

A commit survives the agent's death but not always a power cut. That is enough, because a reboot changes
the epoch, after which the broker sends no old job again, and a charge is synced before it is claimed.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import sqlite3
from pathlib import Path
from typing import TypeVar

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.batches import Done
from tycoon_core.messages.jobs import State
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Terms
from tycoon_hostagent.prices import PriceHour
from tycoon_hostagent.purse import Purse

FORMAT = 3
"""Earlier formats differ only in lacking fields that have defaults, and the first also price history."""
log = logging.getLogger(__name__)
T = TypeVar("T")


class Outcome(msgspec.Struct):
    state: State
    reason: str | None
    detail: str | None


class JobState(msgspec.Struct):
    terms: Terms
    status: Status
    slot: str
    keeper_lineage: str
    metered_at: float
    """On the monotonic clock, which runs on through a restart of the agent."""
    cpu_ns: int = 0
    progress_s: float = 0.0
    stop: Outcome | None = None
    """Set once the agent has begun to stop the job, with the outcome that it will report."""
    is_confined: bool = False
    """False for a job from before memory limits were enforced."""
    followers: list[tuple[int, int]] = []
    """Each one's task and attempt, until the keeper has said which are `done`."""
    done: list[Done] = []


class HostState(msgspec.Struct):
    identity: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    boot: str = ""
    driver: str = ""
    driver_roots: list[str] = []
    clock_skew_s: float = 0.0
    members: dict[str, Member] = {}
    peers: dict[str, str] = {}
    progress_folder: str = ""
    heads: dict[str, list[str]] = {}
    heard_at: float = 0.0
    """When the broker last told the time, on the monotonic clock."""


Saved = JobState | Purse | HostState | PriceHour


class StateFile:
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._db, self._log_path = sqlite3.connect(path), f"{path}-wal"
        # First, so that opening the file takes no room: an agent must be able to restart on a full disk.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        stored = self._db.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= stored <= FORMAT:
            raise InvalidInput(
                f"{path} has format {stored}, and this Tycoon reads format {FORMAT}.",
                "Upgrade Tycoon.",
                code="bad_format",
            )
        self._db.executescript(
            """
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS state (kind, key, value, PRIMARY KEY (kind, key)) WITHOUT ROWID;
            """
        )
        if stored != FORMAT:
            self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._unsaved: dict[tuple[str, int | str], Saved | None] = {}
        self._failing = False

    def load(self, kind: type[T]) -> list[T]:
        rows = self._db.execute("SELECT value FROM state WHERE kind = ? ORDER BY key", (_KINDS[kind],))
        return [msgspec.msgpack.decode(value, type=kind) for (value,) in rows]

    def touch(self, *items: Saved) -> None:
        """Include these in the next commit."""
        self._unsaved.update((_key(item), item) for item in items)

    def save(self, *items: Saved) -> bool:
        self.touch(*items)
        return self.commit()

    def delete(self, item: Saved) -> None:
        self._unsaved[_key(item)] = None

    def commit(self) -> bool:
        """Store all changes in one transaction. On a full disk say so, and keep them for the next try."""
        try:
            with self._db:
                for key, item in self._unsaved.items():
                    if item is None:
                        self._db.execute("DELETE FROM state WHERE kind = ? AND key = ?", key)
                    else:
                        self._db.execute(
                            "REPLACE INTO state VALUES (?, ?, ?)", (*key, msgspec.msgpack.encode(item))
                        )
        except sqlite3.OperationalError as error:
            if not self._failing:
                log.error("Cannot store the agent's state: %s", error)
            self._failing = True
            return False
        self._failing = False
        self._unsaved.clear()
        return True

    async def sync(self) -> bool:
        """Make the commits so far survive a power cut. Those that have left the log have been synced."""

        def flush() -> None:
            with contextlib.suppress(FileNotFoundError), open(self._log_path, "rb") as file:
                os.fdatasync(file)

        try:
            await asyncio.to_thread(flush)
        except OSError as error:
            log.error("Cannot sync the agent's state: %s", error)
            return False
        return True

    def close(self) -> None:
        self.commit()
        self._db.close()


_KINDS: dict[type, str] = {JobState: "job", Purse: "purse", HostState: "host", PriceHour: "prices"}


def _key(item: Saved) -> tuple[str, int | str]:
    kind = _KINDS[type(item)]
    match item:
        case JobState():
            return kind, item.terms.key
        case Purse():
            return kind, item.account
        case PriceHour():
            return kind, item.start
    return kind, ""
