"""Stores a small cluster of this version, with throwaway keys, for later versions to open. It takes root.

python tests/stored/store.py tests/stored/format-N
"""

import contextlib
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import redis

sys.path.insert(0, str(Path(__file__).parent.parent))
from harness import BUSY, Cluster, eventually, kill
from tycoon.home import Home
from tycoon_cli.cluster import settings
from tycoon_hostagent.state import HostState, StateFile

PLAIN = {"cwd": "/", "inherit_env": False}


def live(cluster):
    """Returns the pid of a job that is still running."""
    admin = cluster.client()
    admin.add_account("alice", unix_user="root", income=0, balance=1000)
    alice = cluster.client("alice")
    eventually(lambda: admin.audit().checkpoint, 60)
    cluster.cli("up", "--keep-journal", "400d")
    admin.add_team("vision", members=["root"], weight=2)
    admin.transfer("alice", 12.5, memo="lunch", idempotency_key="lunch")
    admin.invite("bob", life="365d")
    alice.submit(["sh", "-c", "echo out; echo err >&2; exit 3"], **PLAIN).wait()
    alice.submit(["sh", "-c", "echo $0; test $TYCOON_ATTEMPT$0 != 1b"], each_line=list("abc"), **PLAIN).wait()
    charged, rival = (each.submit(BUSY, bid=3600, mem="64M", **PLAIN) for each in (alice, admin))
    eventually(lambda: charged.show().spent > 0.5)
    rival.cancel()
    admin.drain("lab")
    alice.submit(["sh", "-c", "echo $WORD"], env={"WORD": "kept"}, array="1-2", after="any:3", **PLAIN)
    alice.submit(["true"], on={"rack=r1": "1m"}, **PLAIN)
    return charged.show().pid


def forget_machine(path):
    with contextlib.closing(StateFile(path)) as state:
        [host] = state.load(HostState)
        host.driver_roots, host.progress_folder = [], ""
        state.save(host)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM")


def main(target):
    with tempfile.TemporaryDirectory() as folder:
        cluster, (local, founder) = Cluster(folder), settings.found(home := Home(folder))
        local.host, local.ports = "lab", dict.fromkeys(settings.LISTENERS, 0)
        home.save_identity(founder)
        settings.save(home, local)
        cluster.cli("up", "--port", "0", "--cpus", "1", "--label", "rack=r1", "--keep-journal", "1s")
        pid = live(cluster)
        cluster.cli("backup", f"{folder}/backup.zip")
        with redis.from_url(cluster.service("redis")["url"]) as server:  # As text, which any Redis reads.
            server.config_set("aof-use-rdb-preamble", "no")
            server.bgrewriteaof()
            eventually(lambda: not list(cluster.home.glob("redis/*/*.rdb")))
        cluster.cli("down", "--keep-jobs")
        kill(pid)
        eventually(lambda: not cluster.processes())
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("run", "*.sock", "hosts.json"))
        cluster.cli("down", "--force")  # This removes the job's cgroups.
    forget_machine(Path(target, "agent", "state.sqlite"))


if __name__ == "__main__":
    main(sys.argv[1])
