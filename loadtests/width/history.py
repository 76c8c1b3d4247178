"""A cluster with many finished jobs and a long journal, made through the same routes that users call."""

import contextlib
import sys
import time

from harness import eventually, running_cluster
from tycoon_core.messages.accounts import MAX_BATCH
from width.scene import ACCOUNT, FEW_HOSTS, KEYS, OTHER, PLAIN, found, hosts, in_bulk


def fill_jobs(cluster, count):
    with hosts(cluster, FEW_HOSTS):
        in_bulk(cluster, lambda market, _: market.submit(["true"], require="kind", **PLAIN), range(count))
        eventually(lambda: not cluster.client().jobs(everyone=True, finished=0, limit=1), 600, 0.2)


def fill_journal(cluster, entries):
    rows = [(OTHER, 1e-6)] * MAX_BATCH
    for _ in range(entries // MAX_BATCH):
        cluster.client(ACCOUNT).transfer_many(rows)


@contextlib.contextmanager
def cluster_with(jobs, entries, kept):
    """A cluster that is filled now, or restored from the backup `kept` if an earlier run has made that."""
    began, is_kept = time.monotonic(), kept and kept.exists()
    with running_cluster("--cpus", "1", is_started=not is_kept) as cluster:
        if is_kept:
            cluster.cli("restore", kept, "--port", "0")
            (cluster.home / KEYS).symlink_to(kept.absolute())
        else:
            found(cluster)
            fill_jobs(cluster, jobs)
            fill_journal(cluster, entries)
            if kept:
                cluster.cli("backup", kept)
        print(f"The history took {time.monotonic() - began:.0f} s.", file=sys.stderr)
        yield cluster
