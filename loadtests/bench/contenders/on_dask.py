"""Dask's scheduler, and a worker with one thread for each core."""

import contextlib
import math
import subprocess
from functools import cached_property, partial

import distributed

from .. import probes
from . import CORES, Contender

ADDRESS = "tcp://127.0.0.1:8786"
BATCHES_PER_WORKER = 4


class Dask(Contender):
    version = distributed.__version__

    @cached_property
    def _client(self):
        quiet = ["--host=127.0.0.1", "--no-dashboard"]
        subprocess.Popen(["dask", "scheduler", *quiet])
        subprocess.Popen(["dask", "worker", ADDRESS, f"--nworkers={CORES}", "--nthreads=1", *quiet])
        client = distributed.Client(ADDRESS, timeout=probes.PATIENCE_S)
        client.wait_for_workers(CORES)
        return client

    def start(self, argv, priority=0):
        # Without `pure=False` it would answer a repeated call from memory.
        return self._client.submit(subprocess.call, argv, pure=False, priority=priority).result

    def start_first(self, argv):
        return self.start(argv, priority=1000)

    def _map(self, function, items):
        return self._client.gather(self._client.map(function, items, pure=False))

    def _map_batches(self, function, items):
        step = math.ceil(len(items) / CORES / BATCHES_PER_WORKER)
        # Wrapped, so that Dask does not search each item for the results of other tasks.
        batches = [partial(tuple, items[at : at + step]) for at in range(0, len(items), step)]
        results = self._map(lambda batch: list(map(function, batch())), batches)
        return [result for batch in results for result in batch]

    def run_array(self, count):
        assert not any(self._map(subprocess.call, [probes.TRUE] * count))

    @contextlib.contextmanager
    def pool(self):
        maps = {"map": self._map, "map, batched by hand": self._map_batches}
        yield lambda *call: self._client.submit(*call, pure=False).result(), maps
