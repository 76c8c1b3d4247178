"""One row for one contender, in a process and a folder of its own. As a program, this is that process.

A peer gets namespaces too: its network is loopback alone, since Ray tries outside addresses, and whatever it
leaves running ends with its first process.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import contenders
from .rows import ROWS

ROOT = Path(__file__).resolve().parents[2]
PEERS = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "tycoon-peers/venv"
LIMIT_S = 150
KEPT_VARIABLES = ("HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
ENCLOSE = """
ip link set lo up
# Slurm resolves names only where it sees an address other than 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
for groups in $(findmnt --list --noheadings --output TARGET --types cgroup,cgroup2); do
    mount -o remount,bind,ro "$groups" || true
done
"$@"
exit  # Until here the shell stays the first process, which collects orphans.
"""


def enclosed(*argv):
    namespaces = ["--net", "--pid", "--ipc", "--mount-proc", *["--map-root-user"] * (os.geteuid() != 0)]
    return ["unshare", "--fork", "--kill-child", *namespaces, "sh", "-ec", ENCLOSE, "sh", *argv]


def run(row, name, args):
    """Its `series` and `version`, or why it is `missing`."""
    began, is_peer = time.monotonic(), name != "tycoon"
    python = str(args.peers / "bin/python") if is_peer and name != "slurm" else sys.executable
    path = os.pathsep.join([os.path.dirname(python), os.environ["PATH"], "/usr/sbin"])
    if not shutil.which(python):
        return {"missing": f"it is not installed in {args.peers}"}
    if is_peer and subprocess.run(enclosed("true"), env={"PATH": path}, check=False).returncode:
        return {"missing": "this user cannot make namespaces"}
    if name == "slurm" and os.geteuid():
        return {"missing": "it needs root"}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, open(f"{folder}/log", "w+") as log:
        os.chmod(folder, 0o755)  # Munge wants its socket open to all.
        env = {key: os.environ[key] for key in KEPT_VARIABLES if key in os.environ}
        env = {"HOME": folder, "TMPDIR": folder, "USER": "root"} if is_peer else env
        argv = [python, "-m", __name__, row, name, str(args.size), str(args.sleepers), folder]
        process = subprocess.Popen(
            enclosed(*argv) if is_peer else argv,
            cwd=ROOT,
            env=env | {"PATH": path, "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process.wait(LIMIT_S * max(1, args.size))
        except subprocess.TimeoutExpired:
            print("It ran out of time.", file=log, flush=True)
        finally:
            process.send_signal(signal.SIGKILL if is_peer else signal.SIGINT)  # Tycoon has cgroups to remove.
            process.wait()
        if process.returncode:
            print(Path(log.name).read_text(errors="replace")[-3000:], file=sys.stderr)
            return {"missing": "its run failed", "failed": True}
        return json.loads(Path(folder, "trial.json").read_text()) | {"took_s": time.monotonic() - began}


def perform(row, name, size, sleepers):
    try:
        contender = contenders.load(name)
        with contender:
            series = ROWS[row].measure(contender, size, sleepers)
            return {"version": contender.version, "series": series}
    except contenders.Missing as reason:
        return {"missing": str(reason)}


if __name__ == "__main__":
    row, name, size, sleepers, folder = sys.argv[1:]
    sys.path.append(str(ROOT / "tests"))
    os.chdir(folder)
    Path("trial.json").write_text(json.dumps(perform(row, name, float(size), int(sleepers))))
    os._exit(0)  # The peers' clients take seconds to say goodbye.
