"""The state of each of a job's tasks, in four bytes. Tasks that have not been reached yet take none.

A plain job is a job of one task.
"""

import heapq
import struct
from collections.abc import Iterable, Iterator
from itertools import islice

from tycoon_core.messages.jobs import State, TaskCounts

ROW = struct.Struct("<BBH")
"""The state, the failures since the task was last asked for, and the number of its latest attempt."""
MAX_ATTEMPTS = 0xFFFF
_STATES: tuple[State, ...] = ("pending", "running", "succeeded", "failed", "cancelled")
"""Stored by their places here."""
_CODES = {state: code for code, state in enumerate(_STATES)}
_PENDING = _CODES["pending"]
_RESERVED = len(_STATES)
"""A pending task that waits at a host for its turn in a batch. Its row says only that it is pending."""
_UNLESS_SUCCEEDED = bytes.maketrans(bytes([_CODES["failed"], _CODES["cancelled"]]), bytes([_PENDING] * 2))


class TaskTable:
    __slots__ = ("_first_pending", "_states", "_tally", "rows", "total")

    def __init__(self, total: int, rows: bytes = b"") -> None:
        self.total = total
        self._load(bytearray(rows))

    def _load(self, rows: bytearray) -> None:
        self.rows, self._states, self._first_pending = rows, rows[:: ROW.size], 0
        self._tally = [self._states.count(code) for code in range(_RESERVED + 1)]
        self._tally[_PENDING] += self.total - len(self._states)

    def count(self, state: State) -> int:
        return self._tally[_CODES[state]] + self._tally[_RESERVED] * (state == "pending")

    @property
    def unfinished(self) -> int:
        return self.count("pending") + self.count("running")

    @property
    def startable(self) -> int:
        return self._tally[_PENDING]

    @property
    def reached(self) -> int:
        """No task from this position on has ever been tried."""
        return len(self._states)

    @property
    def most_attempts(self) -> int:
        return max((attempt for _, _, attempt in ROW.iter_unpack(self.rows)), default=0)

    def counts(self, *, job_finished: bool) -> TaskCounts:
        """Tasks that their job ended without are cancelled."""
        pending, running, succeeded, failed, cancelled = map(self.count, _STATES)
        dropped = pending * job_finished
        return TaskCounts(self.total, pending - dropped, running, succeeded, failed, cancelled + dropped)

    def state(self, position: int) -> State:
        return _STATES[self._read(position)[0]]

    def failures(self, position: int) -> int:
        return self._read(position)[1]

    def attempt(self, position: int) -> int:
        return self._read(position)[2]

    def positions(self, state: State, start: int = 0) -> Iterator[int]:
        found = self._find(_CODES[state], start)
        return heapq.merge(found, self._find(_RESERVED, start)) if state == "pending" else found

    def _find(self, code: int, start: int) -> Iterator[int]:
        position = start
        while (position := self._states.find(code, position)) >= 0:
            yield position
            position += 1
        if code == _PENDING:
            yield from range(max(start, self.reached), self.total)

    def reserve(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._mark(position, _RESERVED)

    def reserve_next(self, count: int) -> list[int]:
        self.reserve(positions := list(islice(self._find(_PENDING, self._first_pending), count)))
        return positions

    def release(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._mark(position, _PENDING)

    def start(self, position: int | None = None) -> int:
        """Begin an attempt at this task or the first that can start, and return its position."""
        if position is None:
            position = self._first_pending = next(self._find(_PENDING, self._first_pending))
        _, failures, attempt = self._read(position)
        self._write(position, "running", failures, attempt + 1)
        return position

    def take_back(self, position: int) -> None:
        """The attempt never began, so it does not count."""
        _, failures, attempt = self._read(position)
        self._write(position, "pending", failures, attempt - 1)

    def end(self, position: int, state: State, retries: int) -> State:
        """Returns the task's new state, which is pending if it is to be tried again."""
        _, failures, attempt = self._read(position)
        if state == "pending" and attempt == MAX_ATTEMPTS:
            state = "failed"
        if state == "failed" and failures < retries and attempt < MAX_ATTEMPTS:
            state, failures = "pending", failures + 1
        self._write(position, state, failures, attempt)
        return state

    def restart(self) -> None:
        """Make every task pending, whatever became of it."""
        self.rows[:: ROW.size] = bytes(self.reached)
        self._load(self.rows)

    def reopen(self) -> None:
        """Make every task that failed or was cancelled pending, and give all their retries back."""
        reserved = list(self._find(_RESERVED, 0))
        self.rows[:: ROW.size] = self.rows[:: ROW.size].translate(_UNLESS_SUCCEEDED)
        self.rows[1 :: ROW.size] = bytes(self.reached)
        self._load(self.rows)
        self.reserve(reserved)

    def _read(self, position: int) -> tuple[int, int, int]:
        return (
            ROW.unpack_from(self.rows, position * ROW.size) if position < self.reached else (_PENDING, 0, 0)
        )

    def _write(self, position: int, state: State, failures: int, attempt: int) -> None:
        self._mark(position, _CODES[state])
        ROW.pack_into(self.rows, position * ROW.size, _CODES[state], failures, attempt)

    def _mark(self, position: int, code: int) -> None:
        if (new := position + 1 - len(self._states)) > 0:
            self._states += bytes(new)
            self.rows += bytes(new * ROW.size)
        self._tally[self._states[position]] -= 1
        self._tally[code] += 1
        self._states[position] = code
        if code == _PENDING:
            self._first_pending = min(self._first_pending, position)
