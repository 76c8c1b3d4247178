"""Runs the drivers' contract and a whole cluster on a real cgroup v2 kernel, emulated by QEMU.

Once as root, and once as a user who has logged in and gets a delegated group from systemd.
"""

import argparse
import compileall
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import machine

from tycoon.home import xdg_folder
from tycoon_cli.cluster import redis_server

PROJECT = Path(__file__).resolve().parents[2]
SOURCES = ["core", "client", "bank", "broker", "hostagent", "cli", "tests"]
USERS = {"root": "root", "user": "tycoon-check"}
# These stand in for the agent, so they need a scope as an agent does. `tycoon up` asks for its own.
CONTRACT = ["tests/test_confinement.py", "tests/test_driver_guards.py", "-k", "cgroup-v2"]
CLUSTER = ["tests/qemu/whole_cluster.py"]
ENVIRONMENT = ["PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "PATH=/redis:/usr/bin:/bin"]
PYTEST = [sys.executable, "-m", "pytest", "-v", "-rsP", "--tb=short", "--color=no", "--timeout=900"]
PYTEST += ["-p", "pytest_timeout", "-p", "no:cacheprovider", "-p", "qemu.no_skips"]


def commands(who, part, extra):
    scope = ["systemd-run", "--scope", "--quiet", "-p", "Delegate=yes", *["--user"] * (who == "user")]
    if part != "cluster":
        yield f"contract as {who}", [*scope, *PYTEST, *CONTRACT, *extra]
    if part != "contract":
        yield f"cluster as {who}", [*PYTEST, *CLUSTER, *extra]


def script(runs):
    lines = ["uname -r", "systemctl --version | head -1", f"useradd --create-home {USERS['user']}"]
    for name, (user, words) in runs.items():
        inner = shlex.join(["env", "--chdir", str(PROJECT), *ENVIRONMENT, *words])
        lines.append(f"runuser -l {user} -s /bin/sh -c {shlex.quote(inner)} && echo 'Passed: {name}'")
    return "\n".join([*lines, "sleep 1", ""])  # The console takes a moment to drain.


def furnish(guest):
    """The source is copied, so that it can be edited during a run."""
    for name in SOURCES:
        compileall.compile_dir(PROJECT / name, quiet=1)
        shutil.copytree(PROJECT / name, guest.place(PROJECT / name))
    redis = Path(redis_server.obtain()).resolve()
    guest.place("/redis/redis-server").symlink_to(redis)
    for program in (redis, Path(sys.executable), Path(sys.executable).resolve()):
        guest.place(program)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", type=Path, help="a folder with boot/vmlinuz-* and its lib/modules")
    parser.add_argument("--as", dest="who", choices=USERS, help="only as this one")
    parser.add_argument("--only", choices=["contract", "cluster"])
    parser.add_argument("pytest_words", nargs="*", help="after --, passed on to pytest")
    options = parser.parse_args()
    machine.check_tools()
    os.umask(0o22)
    kernel = options.kernel or machine.fetch_kernel(xdg_folder("XDG_CACHE_HOME", "~/.cache"))
    runs = {
        name: (USERS[who], words)
        for who in ([options.who] if options.who else USERS)
        for name, words in commands(who, options.only, options.pytest_words)
    }
    unproven = set(runs)
    with tempfile.TemporaryDirectory(prefix="tycoon-qemu-") as folder:
        guest = machine.Machine(kernel, Path(folder))
        furnish(guest)
        for line in guest.run(script(runs)):
            print(line, end="", flush=True)
            unproven -= {name for name in runs if line.strip() == f"Passed: {name}"}
    if unproven:
        sys.exit(f"Failed on Linux {guest.release}: {', '.join(sorted(unproven))}.")
    print(f"Passed on Linux {guest.release}: {', '.join(runs)}.")


if __name__ == "__main__":
    main()
