"""On cgroup v2 the agent needs a group of its own, which only systemd can hand out."""

import os
import shutil
import subprocess


def has_cgroup_v2() -> bool:
    return os.path.exists("/sys/fs/cgroup/cgroup.controllers")


def launcher() -> list[str]:
    """Words that run a command, under the same pid, in a new delegated scope, if that can be done."""
    if not (has_cgroup_v2() and shutil.which("systemd-run")):
        return []
    words = ["systemd-run", "--scope", "--quiet", "--collect", "--no-ask-password", "--property=Delegate=yes"]
    # By default systemd stops a whole scope when the kernel kills one job in it for lack of memory.
    for extra in (["--property=OOMPolicy=continue"], []):
        attempt = [*words, *extra, *(["--user"] if os.geteuid() else [])]
        if subprocess.run([*attempt, "true"], capture_output=True, check=False).returncode == 0:
            return attempt
    return []
