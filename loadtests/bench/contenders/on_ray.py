"""Ray's tasks, each of which runs a command. Only its `job` command needs the dashboard, which is costly."""

import os
import subprocess
from functools import cached_property, partial
from pathlib import Path

from .. import probes
from . import CORES, Contender

# Ray reads these as it is imported. Despite its name, the second keeps it on loopback on Linux too.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
import ray

ADDRESS = "127.0.0.1"


class Ray(Contender):
    version = ray.__version__
    command_rounds = 4

    def _start_head(self, *, dashboard):
        Path("~/ray_bootstrap_config.yaml").expanduser().write_text("{}")  # Or it asks which cloud this is.
        probes.run_quietly(["ray", "get-auth-token", "--generate"])
        options = {
            "node-ip-address": ADDRESS,
            "num-cpus": CORES,
            "num-gpus": 0,
            "include-dashboard": dashboard,
            "temp-dir": Path("r").absolute(),
        }
        subprocess.run(["ray", "start", "--head", *(f"--{k}={v}" for k, v in options.items())], check=True)

    @cached_property
    def _task(self):
        self._start_head(dashboard=False)
        ray.init(f"{ADDRESS}:6379", log_to_driver=False)
        return ray.remote(num_cpus=1)(lambda argv: subprocess.call(argv))  # noqa: PLW0108

    def start(self, argv, task=None):
        return partial(ray.get, (task or self._task).remote(argv))

    start_first = start  # Its tasks have no priorities.

    def urgent_starters(self, hogs):
        return {"library, asking for no core": partial(self.start, task=self._task.options(num_cpus=0))}

    def run_array(self, count):
        assert not any(ray.get([self._task.remote(probes.TRUE) for _ in range(count)]))

    def commands(self):
        self._start_head(dashboard=True)
        submit = ["ray", "job", "submit", f"--address=http://{ADDRESS}:8265", "--no-wait", "--", "true"]
        return {"ray job submit": submit}
