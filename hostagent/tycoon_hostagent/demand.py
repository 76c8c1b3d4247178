"""How many cores a job is trying to use: time on a core plus time spent waiting for one.

The kernel adds up a wait only when it ends, which for a starved thread can take seconds. So a thread that
is runnable and has not slept since the last look counts as a whole core, whatever its counters say.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tycoon_hostagent import procfs

_NOISE_CORES = 0.03
_STARTUP_NOISE_NS = 5_000_000


class _Thread(NamedTuple):
    runnable: bool
    sleeps: int
    ran_ns: int
    waited_ns: int


_UNBORN = _Thread(True, -1, 0, 0)


def _look(thread: int) -> _Thread | None:
    status = procfs.read(f"/proc/{thread}/task/{thread}/status")
    if not status:
        return None
    sleeps = int(status.partition(b"\nvoluntary_ctxt_switches:")[2].split(None, 1)[0])
    ran_ns, waited_ns, *_ = procfs.read_ids(f"/proc/{thread}/task/{thread}/schedstat") or (0, 0)
    return _Thread(b"\nState:\tR" in status, sleeps, ran_ns, waited_ns)


def count_runnable(threads: Iterable[int]) -> int:
    return sum(1 for thread in map(_look, threads) if thread and thread.runnable)


def without_noise(cores: float) -> float:
    """The price jumps from nothing as soon as demand exceeds the cores, so noise must not tip it over."""
    return float(round(cores)) if abs(cores - round(cores)) < _NOISE_CORES else cores


def guess(used_ns: int, elapsed_s: float) -> float:
    """The demand of a job too young to have been watched."""
    return 0.0 if used_ns < _STARTUP_NOISE_NS else float(max(1, round(used_ns / 1e9 / elapsed_s)))


class DemandWatch:
    def __init__(self) -> None:
        self._threads: dict[int, _Thread] = {}

    def sample(self, threads: Iterable[int], used_ns: int, elapsed_s: float) -> float:
        """Demand since the last sample, during which the job used `used_ns` in all."""
        before, elapsed_ns = self._threads, elapsed_s * 1e9
        self._threads = {thread: state for thread in threads if (state := _look(thread))}
        wanted_ns = ran_ns = 0.0
        for thread, state in self._threads.items():
            last = before.get(thread, _UNBORN)
            ran_ns += state.ran_ns - last.ran_ns
            if state.runnable and last.runnable and state.sleeps == last.sleeps:
                wanted_ns += elapsed_ns
            else:
                wanted_ns += min(elapsed_ns, state.ran_ns - last.ran_ns + state.waited_ns - last.waited_ns)
        runnable = sum(state.runnable for state in self._threads.values())
        if not runnable and used_ns < _STARTUP_NOISE_NS:
            return 0.0
        if before.keys() == self._threads.keys():
            return without_noise(wanted_ns / elapsed_ns)
        # Threads that came and went took their waits with them; those runnable now stand in for them.
        return without_noise(max((wanted_ns + max(0, used_ns - ran_ns)) / elapsed_ns, runnable))
