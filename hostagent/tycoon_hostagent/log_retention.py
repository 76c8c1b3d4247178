"""Removes the logs of attempts that ended long ago, by the agent's running time and never by the wall clock.

A log's age counts from the first census that finds it with no attempt under way. So nothing is written as
a job ends, and a lost or damaged record of ages only keeps logs longer. Uploaded folders age alike.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import sqlite3
import time
from collections.abc import Callable, Collection
from pathlib import Path

from tycoon_core.ages import RunningTime, sweep_every_s
from tycoon_hostagent import logfile, uploads

log = logging.getLogger(__name__)
_FILE_NAME = "log-ages.v1.sqlite"
_LONGEST_CENSUS_PAUSE_S = 3600
_TABLES = """
    CREATE TABLE IF NOT EXISTS clock (only PRIMARY KEY, running_s);
    CREATE TABLE IF NOT EXISTS logs (path PRIMARY KEY, found_s, written_ns) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_age ON logs (found_s);
"""


class LogRetention:
    def __init__(self, folder: Path, keep_s: float, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._folder = folder
        self._keep_s = keep_s
        self._monotonic = monotonic
        self._clock: RunningTime | None = None
        self._census_at = -math.inf

    async def run(self, in_use: Callable[[], Collection[str]]) -> None:
        """`in_use` gives the log paths of the attempts that are under way."""
        trouble = None
        while self._keep_s:
            await asyncio.sleep(sweep_every_s(self._keep_s))
            try:
                await asyncio.to_thread(self.sweep, in_use())
                trouble = None
            except (OSError, sqlite3.Error) as error:
                if trouble != (trouble := str(error)):
                    log.warning("Cannot remove old logs: %s", error)

    def sweep(self, in_use: Collection[str]) -> None:
        try:
            with contextlib.closing(sqlite3.connect(self._folder / _FILE_NAME)) as ages, ages:
                ages.executescript(_TABLES)
                self._sweep(ages, in_use)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            (self._folder / _FILE_NAME).unlink()

    def _sweep(self, ages: sqlite3.Connection, in_use: Collection[str]) -> None:
        if self._clock is None:
            (stored_s,) = ages.execute("SELECT total(running_s) FROM clock").fetchone()
            self._clock = RunningTime(stored_s, self._monotonic)
        now_s, cutoff_s = self._clock.now_s(), self._clock.cutoff_s(self._keep_s)
        # Files go before anything is written, since that may be what makes room for it.
        for path, written_ns in ages.execute(
            "SELECT path, written_ns FROM logs WHERE found_s <= ?", (cutoff_s,)
        ):
            # A broker restored from an old copy hands out ids again, so the name may be a newer log's by now.
            if path not in in_use and self._written_ns(path) == written_ns:
                if path.startswith(uploads.NOTES):
                    uploads.remove(self._folder, path)
                else:
                    logfile.remove(f"{self._folder}/{path}")
        ages.execute("DELETE FROM logs WHERE found_s <= ?", (cutoff_s,))
        ages.executemany("DELETE FROM logs WHERE path = ?", ((path,) for path in in_use))
        ages.execute("REPLACE INTO clock VALUES (0, ?)", (now_s,))
        if now_s >= self._census_at:
            for path in itertools.chain(logfile.find_all(self._folder), uploads.find_all(self._folder)):
                if not (
                    path in in_use or ages.execute("SELECT 1 FROM logs WHERE path = ?", (path,)).fetchone()
                ):
                    ages.execute("INSERT INTO logs VALUES (?, ?, ?)", (path, now_s, self._written_ns(path)))
            self._census_at = now_s + min(self._keep_s / 10, _LONGEST_CENSUS_PAUSE_S)

    def _written_ns(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return os.stat(self._folder / path).st_mtime_ns
        return None
