"""The services as background processes.

Each holds a lock on the file that names its pid for as long as it lives. So a stale file or a reused pid
is never mistaken for a service, and nothing else is ever signalled.
"""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from tycoon.home import Home
from tycoon_core.files import make_private_folder

SERVICES = ("redis", "bank", "broker", "agent")
"""In the order in which they start; they stop in the reverse."""
_STOP_WAIT_S = 10


def log_path(home: Home, service: str) -> Path:
    return home.path / "run" / f"{service}.log"


@contextlib.contextmanager
def exclusively(home: Home) -> Iterator[None]:
    """One `up` or `down` at a time."""
    with open(make_private_folder(make_private_folder(home.path) / "run") / "command.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def pid_of(home: Home, service: str) -> int | None:
    with contextlib.suppress(FileNotFoundError), open(home.path / "run" / f"{service}.pid") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read() or 0) or None
    return None


def start(
    home: Home, service: str, argv: Sequence[str], inherit: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    with open(home.path / "run" / f"{service}.pid", "w") as lock, open(log_path(home, service), "ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        child = subprocess.Popen(
            argv,
            cwd=home.path,
            env={name: value for name, value in os.environ.items() if not name.startswith("TYCOON_")},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno(), *inherit],
            start_new_session=True,
            umask=0o077,
        )
        lock.write(str(child.pid))
    return child


def stop(home: Home, service: str) -> None:
    """Return once the service has ended."""
    if (pid := pid_of(home, service)) is None:
        return
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb") as process:
        for number in (signal.SIGTERM, signal.SIGKILL):
            signal.pidfd_send_signal(process.fileno(), number)
            if select.select([process], [], [], _STOP_WAIT_S)[0]:
                return
