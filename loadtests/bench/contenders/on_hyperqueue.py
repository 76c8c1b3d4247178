"""HyperQueue through its Python API. The wheel has no `hq`, so its server and worker share a process."""

import importlib.metadata
import os
import subprocess
import sys
import time

import hyperqueue

from .. import probes
from . import CORES, Contender

SERVE = f"""
import signal, sys
from hyperqueue.cluster import LocalCluster, WorkerConfig
with LocalCluster(sys.argv[1], WorkerConfig(cores={CORES})):
    print(flush=True)
    signal.pause()
"""
NO_OUTPUT = {"stdout": None, "stderr": None}


class HyperQueue(Contender):
    version = importlib.metadata.version("hyperqueue")

    def __init__(self):
        super().__init__()
        os.mkdir(folder := os.path.abspath("server"))
        self._server = subprocess.Popen([sys.executable, "-c", SERVE, folder], stdout=subprocess.PIPE)
        assert self._server.stdout.readline()
        self._client, self._stamps = hyperqueue.Client(folder), probes.Stamps()

    def start(self, argv, priority=0):
        job = hyperqueue.Job()
        job.program(argv, priority=priority, **NO_OUTPUT)
        self._client.submit(job)
        return lambda: time.sleep(0.002)  # Its own wait lasts whole seconds.

    def start_first(self, argv):
        return self.start(argv, priority=1000)

    def run_array(self, count):
        """Its own wait lasts whole seconds, so the end is told by a task that depends on all the others."""
        job = hyperqueue.Job()
        tasks = [job.program(probes.TRUE, **NO_OUTPUT) for _ in range(count)]
        job.program(self._stamps.job, deps=tasks, **NO_OUTPUT)
        self._client.submit(job)
        assert self._stamps.read_s(120)
