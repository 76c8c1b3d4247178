"""Slurm tuned for quick starts: it schedules at once, and a job of the upper partition suspends another."""

import os
import shlex
import shutil
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

from .. import probes
from . import CORES, Contender, Missing

SETTINGS = """
ClusterName=peer
SlurmUser=root
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/controller
SlurmctldPidFile={folder}/controller.pid
SlurmctldDebug=error
SlurmdSpoolDir={folder}/node
SlurmdPidFile={folder}/node.pid
SlurmdDebug=error
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=SUSPEND,GANG
SchedulerTimeSlice=5
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores} Sockets=1 CoresPerSocket={cores} RealMemory=1000
PartitionName=lower Nodes=ALL PriorityTier=1 OverSubscribe=FORCE:1 Default=YES
PartitionName=upper Nodes=ALL PriorityTier=2 OverSubscribe=FORCE:1 PreemptMode=OFF
"""
RESUME_S = 2.2
"""Slurm stops a job in two steps, 2 s apart, and is slow to answer until it has taken both."""


def ask(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split()


class Slurm(Contender):
    rounds, busy_rounds, command_rounds = 20, 8, 10
    gap_s = 0.25  # Sooner, it would still be clearing up after the last job.
    array_tasks = 50

    def __init__(self):
        super().__init__()
        if not all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))):
            raise Missing("it is not installed (on Debian: slurm-wlm and munge)")
        folder, host = Path.cwd(), socket.gethostname().partition(".")[0]
        os.environ["SLURM_CONF"] = str(settings := folder / "slurm.conf")
        settings.write_text(SETTINGS.format(folder=folder, host=host, cores=CORES))
        for name in ("controller", "node"):
            os.mkdir(name)
        ask("mungekey", "--create", f"--keyfile={folder}/munge.key-file")
        files = ("key-file", "socket", "pid-file", "log-file", "seed-file")
        ask("munged", *(f"--{name}={folder}/munge.{name}" for name in files))
        for daemon in ("slurmctld", "slurmd"):
            subprocess.run([daemon, "-c"], check=True)
        probes.until(lambda: ask("sinfo", "-h", "-p", "lower", "-o", "%T") == ["idle"], 0.1)
        self.version = ask("srun", "--version")[-1]
        self._srun = [shutil.which("srun"), "--ntasks=1", "--mem=10"]

    def start(self, argv, partition="lower"):
        return probes.spawn([*self._srun, f"--partition={partition}", *argv])

    def starters(self):
        return {"srun": self.start}

    def _settle(self, hogs):
        time.sleep(RESUME_S)
        probes.until(lambda: ask("squeue", "-h", "-o", "%t") == ["R"] * CORES and hogs.all_run(), 0.1)

    def urgent_starters(self, hogs):
        def start(argv):
            finish = self.start(argv, "upper")
            return lambda: (finish(), self._settle(hogs))

        return {"srun": start}

    def start_hog(self, argv):
        ask("sbatch", "--output=/dev/null", "--mem=10", "--wrap", f"exec {shlex.join(argv)}")

    def run_array(self, count):
        """By `srun`, which starts tasks several times faster than an array of `sbatch`."""
        argv = ["xargs", f"--max-procs={CORES}", "--max-args=1", *self._srun, *probes.TRUE]
        subprocess.run(argv, input=b"task\n" * count, check=True)

    def race_bids(self, size, floor):
        """Its nearest to a bid: from the start of a command until a running job has been stopped."""
        hogs = probes.Hogs(self.start_hog, CORES)
        job_id = ask("squeue", "-h", "-o", "%i")[0]

        def time_stop(start, undo=()):
            began = time.perf_counter()
            finish = start()
            probes.until(lambda: not hogs.all_run(), 0.0002)
            elapsed_s = time.perf_counter() - began
            finish()
            if undo:
                ask(*undo)
            self._settle(hogs)
            return elapsed_s

        preempt = partial(time_stop, partial(self.start, ["sleep", "0.1"], "upper"))
        suspend = partial(probes.spawn, [shutil.which("scontrol"), "suspend", job_id])
        by_hand = partial(time_stop, suspend, ["scontrol", "resume", job_id])
        ways = {"an urgent srun": preempt, "scontrol suspend": by_hand}
        return probes.race_ways(probes.scaled(self.busy_rounds, size), ways, floor)

    def commands(self):
        return {"srun": [*self._srun, "true"], "squeue": ["squeue"]}
