"""Stands in for `systemctl --user`: runs each unit's real ExecStart, and signals only its main process."""

import codecs
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from harness import eventually, is_alive


def exec_start(unit):
    (line,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    words = shlex.split(line.removeprefix("ExecStart=").replace("%%", "%").replace("$$", "$"))
    return [codecs.escape_decode(word.encode())[0] for word in words]


def main(verb, *words):
    if verb not in ("stop", "restart", "is-active"):
        return 0
    unit = Path(os.environ["XDG_CONFIG_HOME"], "systemd/user", words[-1])
    record = Path(os.environ["XDG_CONFIG_HOME"], f"{unit.name}.pid")
    pid = int(record.read_text()) if record.exists() else None
    if verb == "is-active":
        return 0 if pid and is_alive(pid) else 3
    if pid and is_alive(pid):
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not is_alive(pid))
    record.unlink(missing_ok=True)
    if verb == "restart":
        silence = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        record.write_text(
            str(subprocess.Popen(exec_start(unit), cwd="/", start_new_session=True, **silence).pid)
        )
    return 0


if __name__ == "__main__":
    assert sys.argv[1] == "--user"
    sys.exit(main(*sys.argv[2:]))
