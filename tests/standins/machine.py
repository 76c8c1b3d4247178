"""What tests use: a pretended machine, its programs, and what they really got of its cards.

with gpu_machine(2) as machine, running_cluster(env=machine.env) as cluster:
    job = cluster.client().submit(machine.program(), gpu_mem="2G")
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from harness import eventually
from standins import pynvml
from standins.silicon import Replay, Silicon

_HERE = Path(__file__).parent
FOREIGN = 2**22
"""As a `pid_shift`, this puts every pid beyond those of this namespace."""


class Machine:
    """`cards` is a count, or a list of settings as for `change`. A job stands for its first process."""

    def __init__(self, folder, cards, *, period_s=1 / 6, lumpy=False, pid_shift=0, driver="570.124.06"):
        self.folder = Path(folder)
        self.cards = [
            {"uuid": f"GPU-{uuid.uuid4()}", "name": "NVIDIA H100 80GB HBM3", "mem_mib": 81559, **card}
            for card in ([{}] * cards if isinstance(cards, int) else cards)
        ]
        self.uuids = [card["uuid"] for card in self.cards]
        self.env = {"STANDIN_GPUS": str(folder), "PYTHONPATH": str(_HERE)}
        """With these variables, an agent finds the cards."""
        self.children = []
        began = time.monotonic()
        self._settings = {
            "began": began,
            "period_s": period_s,
            "lumpy": lumpy,
            "pid_shift": pid_shift,
            "driver": driver,
        }
        self._replays = [Replay(self.folder / name, Silicon(began, period_s)) for name in self.uuids]
        self.folder.chmod(0o755)
        for replay in self._replays:
            replay.path.touch()
            replay.path.chmod(0o666)
        self._save()

    def change(self, card, **settings):
        """Such as `lost`, `hung`, `mig`, `compute_mode`, `unsupported=[call]` or `graphics=[(pid, MiB)]`."""
        self.cards[card].update(settings)
        self._save()

    def program(self, duty=1.0, *, mem_mib=1024, queue_s=0.05, seconds=600):
        """A command. Kernels worth `queue_s` go on running when it is frozen."""
        options = {"duty": duty, "mem-mib": mem_mib, "queue-s": queue_s, "seconds": seconds}
        words = [f"--{name}={value}" for name, value in options.items()]
        return [sys.executable, "-IS", str(_HERE / "program.py"), str(self.folder), *words]

    def start(self, command, card=0, env=None):
        """Run a program outside any broker, until the machine is taken down. Returns it once on the card."""
        child = subprocess.Popen(command, env={"CUDA_VISIBLE_DEVICES": self.uuids[card], **(env or {})})
        self.children.append(child)
        eventually(lambda: child.pid in self._replay(card).mem_bytes)
        return child

    def set_duty(self, job, duty):
        self._write(f"duty-{_pid(job)}", str(duty))

    def cards_of(self, job):
        """The indices of the cards that it has opened."""
        return [card for card in range(len(self.cards)) if _pid(job) in self._replay(card).mem_bytes]

    def shares(self, jobs, seconds, card=0):
        """The part of the card that each job gets from now on; over whole rounds, if they take turns."""
        pids, replay = [_pid(job) for job in jobs], self._replay(card)
        marks = [(replay.silicon.now, replay.silicon.ran_s.copy())]
        time.sleep(seconds)
        marks.append((self._replay(card).silicon.now, replay.silicon.ran_s))
        rounds = [(at, ran_s) for pid, at, ran_s in replay.returns if pid == pids[0] and at > marks[0][0]]
        if rounds and rounds[-1][0] - rounds[0][0] > seconds / 3:
            marks = rounds
        (start, before), (end, after) = marks[0], marks[-1]
        return [(after[pid] - before[pid]) / (end - start) for pid in pids]

    def _replay(self, card):
        return self._replays[card].catch_up(time.monotonic())

    def _save(self):
        self._write("machine.json", json.dumps({**self._settings, "cards": self.cards}))

    def _write(self, name, text):
        (self.folder / "draft").write_text(text)
        os.replace(self.folder / "draft", self.folder / name)


def _pid(job):
    if isinstance(job, subprocess.Popen):
        return job.pid
    return job if isinstance(job, int) else job.wait(until="started").pid


@contextlib.contextmanager
def gpu_machine(cards=1, **settings):
    """Code in this process sees the cards too, and programs end when the machine goes."""
    with tempfile.TemporaryDirectory(prefix="standin-gpus-") as folder, pytest.MonkeyPatch.context() as patch:
        machine = Machine(folder, cards, **settings)
        patch.setenv("STANDIN_GPUS", folder)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setitem(sys.modules, "pynvml", pynvml)
        try:
            yield machine
        finally:
            for child in machine.children:
                child.kill()
                child.wait()
