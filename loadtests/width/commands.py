"""Every command, from its start to its end on a pseudo-terminal. Fields are the scene's attributes."""

import contextlib
import os
import re
import shlex
import subprocess
import termios
import time
from functools import partial

from harness import TYCOON
from tycoon_cli.main import whole_parser
from width.timing import Timing

LINES = [
    "run -n --require host={head} -- true",
    "submit --require host={head} -- true",
    "submit --require kind --bid 100 -- true",
    "bid {job} 2",
    "jobs",
    "jobs --all --finished 1000",
    "show {job}",
    "why {job}",
    "why {waiting}",
    "tasks {array}",
    "logs {job}",
    "logs {array}",
    "wait {ended}",
    "rerun {new_failed_array}",
    "cancel {new_job}",
    "top",
    "top --all --once",
    "events --once",
    "quote",
    "quote --gpus 1 --time 1h",
    "quote --on kind 1h --on gpu.model 30m",
    "dashboard --link",
    "hosts",
    "hosts --require rack=r0",
    "host {head}",
    "host node0 --label shelf={new_name}",
    "drain node0 --undo",
    "prices {head} --since 7d",
    "scheduler",
    "balance",
    "transfer {other} 0.01",
    "transfer --batch {batch_file}",
    "statement",
    "audit",
    "usage",
    "usage --since 3000d",
    "currency",
    "account add {new_name}",
    "account set {other} --income 100",
    "account close {new_account}",
    "account list",
    "account export {other}",
    "team",
    "team list",
    "team show {team}",
    "team add {new_name}",
    "team set {team} --weight 2",
    "team remove {new_team}",
    "team stop {new_team}",
    "team start {team}",
    "team apply {teams_file} --dry-run --force",
    "team export",
    "invite {new_name}",
    "invite --list",
    "revoke {new_account}",
    "revoke --host {new_host}",
    "token",
    "up",
    "status",
    "systemd",
    "doctor",
]
IN_A_NEW_HOME = ["account import {export}", "login {new_login}", "join {new_join} --name {new_name} --port 0"]
WITHOUT_A_CLUSTER = [
    "--help",
    "completion bash",
    "simulate --jobs 100 --seeds 1 --no-report",
    "demo --seconds 4",
]
OF_SERVICES = ["standby", "down", "backup", "restore"]
"""These have an order, and `services` times them."""
_FIRST_FRAME = b"\x1b[1;1H"
_STATUS_LINE = re.compile(rb"[^\r]\x1b\[K\r\Z")


def missing():
    lines = [f"{line} " for line in (*LINES, *IN_A_NEW_HOME, *WITHOUT_A_CLUSTER, *OF_SERVICES)]
    return [name for name in _names(whole_parser()) if not any(line.startswith(f"{name} ") for line in lines)]


def _names(parser):
    for action in parser._actions:
        for name, command in action.choices.items() if isinstance(action.choices, dict) else ():
            yield name
            yield from (f"{name} {each}" for each in _names(command))


def on_terminal(env, *words):
    """It is silent between two writes, unless the first has left a status line. A live screen is quit."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (40, 140))
    began = written = time.perf_counter()
    silent_s, shown = 0, b""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([TYCOON, *words], env=env | {"TERM": "xterm"}, **streams) as process:
        os.close(theirs)
        for data in _pieces(ours):
            if not _STATUS_LINE.search(shown):
                silent_s = max(silent_s, time.perf_counter() - written)
            written, shown = time.perf_counter(), (shown + data)[-2000:]
            if _FIRST_FRAME in data:
                os.write(ours, b"q")
    ended = time.perf_counter()
    os.close(ours)
    assert process.returncode == 0, (words, shown.decode(errors="replace"))
    return Timing(ended - began, silent_s)


def _pieces(descriptor):
    """The last one is empty."""
    with contextlib.suppress(OSError):  # How a pseudo-terminal says that the other end is closed.
        yield from iter(partial(os.read, descriptor, 1 << 16), b"")
    yield b""


def cases(scene):
    env = scene.cluster.env

    def at_head(line):
        return on_terminal(env, "--as", scene.account, *shlex.split(line.format_map(scene)))

    def in_new_home(line):
        guest = scene.cluster.guest()
        timing = on_terminal(guest.env, *shlex.split(line.format_map(scene)))
        if line.startswith("join"):
            guest.cli("down")
        return timing

    yield from ((f"tycoon {line}", partial(at_head, line)) for line in LINES)
    yield from ((f"tycoon {line}", partial(in_new_home, line)) for line in IN_A_NEW_HOME)
    if not scene.has_history:
        yield from (
            (f"tycoon {line}", partial(on_terminal, env, *line.split())) for line in WITHOUT_A_CLUSTER
        )
