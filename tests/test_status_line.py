"""The line that shows that a command is at work, on a real terminal, while the command waits for a job."""

import os
import re
import signal

import pytest

from harness import TYCOON, eventually
from test_top import terminal

ERASED = b"\r\x1b[K\r"


@pytest.fixture
def job(cluster):
    job = cluster.client().submit(["sleep", "600"])
    yield job
    job.cancel()


def test_line_shows_while_a_command_is_silent_and_is_erased_before_its_output(cluster, job):
    with terminal(cluster, TYCOON, "wait", str(job.id)) as pty:
        eventually(lambda: f"Waiting for job {job.id}".encode() in pty.read())
        job.cancel()
        assert pty.exit_code() == 130
        drawn, _, rest = pty.read().partition(ERASED)
    assert re.fullmatch(rb"(\r[^\r\n]+\x1b\[K\r)+", drawn)
    assert rest.startswith(f"Job {job.id}".encode())
    assert b"\x1b" not in rest


def test_line_is_erased_before_stdout_is_written(cluster):
    os.kill(bank := cluster.service("bank")["pid"], signal.SIGSTOP)
    with terminal(cluster, TYCOON, "balance") as pty:
        try:
            eventually(lambda: b"tycoon balance" in pty.read())
        finally:
            os.kill(bank, signal.SIGCONT)
        assert pty.exit_code() == 0
        assert pty.read().partition(ERASED)[2].startswith(b"Account")


@pytest.mark.parametrize("line", ["{} --json", "{} | cat", "TERM=dumb {}", "set -m; {} & wait"])
def test_no_line_with_json_a_pipe_a_dumb_terminal_or_in_the_background(cluster, job, line):
    with terminal(cluster, "sh", "-c", line.format(f"{TYCOON} wait {job.id} --timeout 0.5s")) as pty:
        pty.exit_code()
        assert b"timed out" in pty.read()
        assert b"\x1b" not in pty.read()
