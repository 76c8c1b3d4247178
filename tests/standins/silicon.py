"""A card's time. As under NVIDIA's time slicing, all who have kernels queued get equal parts of it.

Programs only append what they launch to a journal, so one that is frozen holds no lock, and any reader can
replay what each really got.
"""

import random
from collections import Counter, deque


class Silicon:
    """With `lumpy`, each sample credits the card's whole use to whichever process had it just then."""

    def __init__(self, now, period_s, lumpy=False, seed=0):
        self.now, self.period_s, self.lumpy = now, period_s, lumpy
        self.queued_s, self.ran_s = {}, Counter()
        self.samples = deque(maxlen=72)
        self._sampled_at, self._sampled_s = now, Counter()
        self._random = random.Random(seed)

    def launch(self, pid, work_s, depth_s):
        self.queued_s[pid] = min(depth_s, self.queued_s.get(pid, 0) + work_s)

    def advance(self, until):
        while self.now < until:
            due = self._sampled_at + self.period_s
            self.queued_s = {pid: left for pid, left in self.queued_s.items() if left > 1e-6}
            users = len(self.queued_s)
            end = min(until, due, *(self.now + left * users for left in self.queued_s.values()))
            for pid in self.queued_s:
                self.queued_s[pid] -= (end - self.now) / users
                self.ran_s[pid] += (end - self.now) / users
            self.now = end
            if end == due:
                self._sample()

    def _sample(self):
        parts = {pid: ran / self.period_s for pid, ran in (self.ran_s - self._sampled_s).items()}
        if self.lumpy and parts:
            parts = {self._random.choice(list(self.queued_s or parts)): sum(parts.values())}
        self.samples.append((self.now, parts))
        self._sampled_at, self._sampled_s = self.now, self.ran_s.copy()


class Replay:
    """One card, brought up to date from its journal of `time pid memory work depth` lines."""

    def __init__(self, path, silicon):
        self.path, self.silicon, self._offset = path, silicon, 0
        self.mem_bytes, self.launched_at = {}, {}
        self.returns = []
        """For each launch after a gap: the pid, the time, and what everyone had run by then."""

    def catch_up(self, now):
        with open(self.path, "rb") as journal:
            journal.seek(self._offset)
            whole = journal.read().rpartition(b"\n")
        self._offset += len(whole[0] + whole[1])
        for line in whole[0].splitlines():
            at, pid, mem_bytes, work_s, depth_s = map(float, line.split())
            pid = int(pid)
            self.silicon.advance(at)
            if work_s:
                if at - self.launched_at.get(pid, at) > 0.2:
                    self.returns.append((pid, at, self.silicon.ran_s.copy()))
                self.launched_at[pid] = at
                self.silicon.launch(pid, work_s, depth_s)
            self.mem_bytes[pid] = int(mem_bytes)
        self.silicon.advance(now)
        return self
