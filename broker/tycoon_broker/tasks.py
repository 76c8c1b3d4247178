"""The state of each of a job's tasks, in four bytes. Tasks that have not been reached yet take none.

A plain job is a job of one task.
"""

import struct
from collections.abc import Iterator

from tycoon_core.messages.jobs import State, TaskCounts

ROW = struct.Struct("<BBH")
"""The state, the failures since the task was last asked for, and the number of its latest attempt."""
MAX_ATTEMPTS = 0xFFFF
_STATES: tuple[State, ...] = ("pending", "running", "succeeded", "failed", "cancelled")
"""Stored by their places here."""
_CODES = {state: code for code, state in enumerate(_STATES)}
_PENDING = _CODES["pending"]
_UNLESS_SUCCEEDED = bytes(
    _PENDING if state in ("failed", "cancelled") else _CODES[state] for state in _STATES
)


class TaskTable:
    __slots__ = ("_first_pending", "_states", "_tally", "rows", "total")

    def __init__(self, total: int, rows: bytes = b"") -> None:
        self.total = total
        self._load(bytearray(rows))

    def _load(self, rows: bytearray) -> None:
        self.rows, self._states, self._first_pending = rows, rows[:: ROW.size], 0
        self._tally = [self._states.count(code) for code in range(len(_STATES))]
        self._tally[_PENDING] += self.total - len(self._states)

    def count(self, state: State) -> int:
        return self._tally[_CODES[state]]

    @property
    def unfinished(self) -> int:
        return self.count("pending") + self.count("running")

    @property
    def reached(self) -> int:
        """No task from this position on has ever been tried."""
        return len(self._states)

    @property
    def most_attempts(self) -> int:
        return max((attempt for _, _, attempt in ROW.iter_unpack(self.rows)), default=0)

    def counts(self, *, job_finished: bool) -> TaskCounts:
        """Tasks that their job ended without are cancelled."""
        pending, running, succeeded, failed, cancelled = self._tally
        dropped = pending * job_finished
        return TaskCounts(self.total, pending - dropped, running, succeeded, failed, cancelled + dropped)

    def state(self, position: int) -> State:
        return _STATES[self._read(position)[0]]

    def failures(self, position: int) -> int:
        return self._read(position)[1]

    def attempt(self, position: int) -> int:
        return self._read(position)[2]

    def row(self, position: int) -> bytes:
        return ROW.pack(*self._read(position))

    def positions(self, state: State, start: int = 0) -> Iterator[int]:
        position = start
        while (position := self._states.find(_CODES[state], position)) >= 0:
            yield position
            position += 1
        if state == "pending":
            yield from range(max(start, self.reached), self.total)

    def start(self) -> int:
        """Begin an attempt at the first pending task, and return its position."""
        position = self._first_pending = next(self.positions("pending", self._first_pending))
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
        self.rows[:: ROW.size] = self._states.translate(_UNLESS_SUCCEEDED.ljust(256))
        self.rows[1 :: ROW.size] = bytes(self.reached)
        self._load(self.rows)

    def _read(self, position: int) -> tuple[int, int, int]:
        return (
            ROW.unpack_from(self.rows, position * ROW.size) if position < self.reached else (_PENDING, 0, 0)
        )

    def _write(self, position: int, state: State, failures: int, attempt: int) -> None:
        code = _CODES[state]
        if position == self.reached:
            self._states.append(_PENDING)
        self._tally[self._states[position]] -= 1
        self._tally[code] += 1
        self._states[position] = code
        self.rows[position * ROW.size : (position + 1) * ROW.size] = ROW.pack(code, failures, attempt)
        if code == _PENDING:
            self._first_pending = min(self._first_pending, position)
