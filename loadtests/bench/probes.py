"""The instruments. Every contender runs the same jobs, and is timed by the same clocks."""

import contextlib
import ctypes
import math
import os
import random
import select
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TRUE = [shutil.which("true")]
IN_MODIFY = 2
PATIENCE_S = 30


def series(unit, samples):
    """No samples means that the job was still waiting."""
    return {"unit": unit, "samples": [round(sample, 4) for sample in samples]}


def until(condition, every_s=0.01):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(every_s)


def timed(call, *args):
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def run_quietly(argv, env=None):
    subprocess.run(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def spawn(argv):
    """The floor of a start. Like every way to start a job, it returns a function that waits for the end."""
    pid = os.posix_spawn(argv[0], argv, os.environb)
    return lambda: os.waitpid(pid, 0)


def spawn_many(count, at_once):
    running = 0
    for _ in range(count):
        if running == at_once:
            os.wait()
            running -= 1
        os.posix_spawn(TRUE[0], TRUE, {})
        running += 1
    for _ in range(running):
        os.wait()


def race(rounds, runners, gap_s=0.02):
    """A series for each of the runners, which return seconds. Each runs once in a round, in random order.

    The gaps are random, so that no runner falls in step with a tick, and long enough to cool the caches.
    """
    samples = {name: [] for name in runners}
    for _ in range(rounds):
        for name in random.sample([*runners], len(runners)):
            time.sleep(random.uniform(0.7, 1.3) * gap_s)
            samples[name].append(runners[name]() * 1000)
    return {name: series("ms", times) for name, times in samples.items()}


def race_ways(rounds, ways, floor, gap_s=0.02):
    """The first way alone beside the floor, as for every contender, and then the others for less long."""
    first, *others = ways.items()
    found = race(rounds, dict([first], floor=floor), gap_s)
    return found | race(scaled(rounds, 0.2), dict(others), gap_s)


def scaled(count, size):
    return math.ceil(count * size)


class Stamps:
    """A job that tells the time through a named pipe, so that nothing polls."""

    def __init__(self):
        os.mkfifo(path := f"{tempfile.mkdtemp(dir=os.getcwd())}/stamps")
        self.job = ["/bin/sh", "-c", f"exec date +%s%N >{path}"]
        self._pipe = os.open(path, os.O_RDWR)

    def read_s(self, patience_s=PATIENCE_S):
        """None if no job has told it by then."""
        has_come = select.select([self._pipe], [], [], patience_s)[0]
        return int(os.read(self._pipe, 100)) / 1e9 if has_come else None

    def time_start(self, start):
        began = time.time()
        finish = start(self.job)
        stamp = self.read_s()
        assert stamp, "the job never started"
        finish()
        return stamp - began


class Hogs:
    """Jobs that keep a core busy each."""

    def __init__(self, start, count):
        job = ["/bin/sh", "-c", f"ulimit -t 300; touch {os.getcwd()}/hog-$$; while :; do :; done"]
        self._handles = [start(job) for _ in range(count)]  # Ray and Dask drop a task along with its handle.
        until(lambda: len(list(Path().glob("hog-*"))) == count)
        self._pids = [int(path.name.removeprefix("hog-")) for path in Path().glob("hog-*")]

    def all_run(self):
        return all(state(pid) == "R" for pid in self._pids)

    def end(self):
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)


def state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def time_to_write(files, call):
    """From the start of the call until a thread that inotify wakes has seen one of the files written."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init(), "rb", buffering=0) as events, ThreadPoolExecutor(1) as watcher:
        for file in files:
            assert libc.inotify_add_watch(events.fileno(), bytes(file), IN_MODIFY) >= 0
        seen = watcher.submit(lambda: select.select([events], [], [], 5)[0] and time.perf_counter())
        time.sleep(0.005)
        if seen.done():  # The agent's own correction came first.
            return time_to_write(files, call)
        began = time.perf_counter()
        call()
        assert seen.result(), "no file was written"
        return seen.result() - began


def footprint(pids, seconds):
    """The percentage of a core that the processes use over that time, and then their PSS in MiB."""

    def cpu_s():
        clocks = {}
        for pid in pids:
            with contextlib.suppress(OSError):  # It has ended.
                clocks[pid] = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes the id.
        return clocks

    before = cpu_s()
    time.sleep(seconds)
    used_s = {pid: after - before[pid] for pid, after in cpu_s().items() if state(pid) != "Z"}
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in used_s)
    pss_mib = sum(int(rollup.partition("Pss:")[2].split()[0]) for rollup in rollups) / 1024
    return sum(used_s.values()) / seconds * 100, pss_mib
