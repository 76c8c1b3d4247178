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

import msgspec

from tycoon.home import Home
from tycoon_cli.cluster.settings import SERVICES
from tycoon_core import timeslice
from tycoon_core.errors import Unavailable
from tycoon_core.files import make_private_folder

_STOP_WAIT_S = 10


def log_path(home: Home, service: str) -> Path:
    return home.path / "run" / f"{service}.log"


def failure_to_start(home: Home, service: str) -> Unavailable:
    log = log_path(home, service)
    text = log.read_text(errors="replace") if log.exists() else ""
    last_words = text.strip().rpartition("\n")[2]
    with contextlib.suppress(ValueError, TypeError, KeyError):  # Redis and Python itself write plain lines.
        last_words = msgspec.json.decode(last_words)["message"]
    return Unavailable(f"The {service} did not start: {last_words}", f"Its log is {log}.")


def _pid_path(home: Home, service: str) -> Path:
    return home.path / "run" / f"{service}.pid"


@contextlib.contextmanager
def exclusively(home: Home, *, wait: bool = True) -> Iterator[None]:
    """One `up`, `down`, `join` or `login` at a time. Without `wait`, a home in use is an OSError."""
    with open(make_private_folder(make_private_folder(home.path) / "run") / "command.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
        yield


def pid_of(home: Home, service: str) -> int | None:
    with contextlib.suppress(FileNotFoundError), open(_pid_path(home, service)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read() or 0) or None
    return None


def running(home: Home) -> dict[str, int]:
    return {service: pid for service in SERVICES if (pid := pid_of(home, service))}


def service_env() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("TYCOON_")}


def take_place(home: Home, service: str) -> None:
    """Set this process up as `start` would have, once no other is that service."""
    timeslice.shorten()
    os.umask(0o077)
    os.chdir(home.path)
    make_private_folder(home.path / "run")
    with open(log_path(home, service), "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    lock = os.open(_pid_path(home, service), os.O_WRONLY | os.O_CREAT, 0o600)
    os.set_inheritable(lock, True)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.ftruncate(lock, 0)
    os.write(lock, str(os.getpid()).encode())


def start(
    home: Home, service: str, argv: Sequence[str], inherit: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    with open(_pid_path(home, service), "w") as lock, open(log_path(home, service), "ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        child = subprocess.Popen(
            argv,
            cwd=home.path,
            env=service_env(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno(), *inherit],
            start_new_session=True,
            umask=0o077,
        )
        lock.write(str(child.pid))
    timeslice.shorten(child.pid)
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
