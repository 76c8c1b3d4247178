"""Standard input, terminals and uploads, from a laptop to a joined host over TLS."""

import fcntl
import hashlib
import os
import pwd
import random
import re
import select
import shutil
import signal
import subprocess
import termios
from pathlib import Path

import pytest

from harness import TYCOON, eventually, running_cluster
from tycoon_core.errors import Forbidden, InvalidInput
from tycoon_core.messages.inputs import Input

BYTES = random.Random(1).randbytes(3 << 20)
DIGEST = hashlib.sha256(BYTES).hexdigest()


@pytest.fixture(scope="module")
def site():
    with running_cluster("--cpus", "1", "--listen", "127.0.0.1") as head:
        head.cli("drain", head.client().hosts()[0].name)
        head.host, head.laptop = head.join("far", "--cpus", "1"), head.login("ada")
        yield head
        for note in (head.host.home / "agent").glob("uploads/*.v1"):
            shutil.rmtree(f"/var/tmp/tycoon-job-{note.stem}", ignore_errors=True)


@pytest.fixture
def ada(site):
    return site.laptop.client()


class Screen:
    """An interactive bash on a real terminal at the laptop."""

    def __init__(self, laptop):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (31, 97))
        self.shell = subprocess.Popen(
            ["bash", "--norc", "--noediting", "-i"],
            env=laptop.env | {"T": TYCOON, "TERM": "vt220", "SHELL": "/bin/bash", "HISTFILE": os.devnull},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # noqa: PLW1509
        )
        self.unread = b""

    def type(self, keys, expected=""):
        os.write(self.master, keys.encode())
        while not (found := re.search(expected.encode(), self.unread)):
            assert select.select([self.master], [], [], 60)[0], self.unread
            self.unread += os.read(self.master, 65536)
        self.unread = self.unread[found.end() :]
        return found

    def is_raw(self):
        return not termios.tcgetattr(self.slave)[3] & termios.ICANON

    def hang_up(self):
        if self.shell.poll() is None:
            os.close(self.master)
            os.close(self.slave)
            self.shell.wait()


@pytest.fixture
def screen(site):
    yield (screen := Screen(site.laptop))
    screen.hang_up()


def test_run_passes_exact_bytes_and_their_end(site):
    assert site.laptop.cli("run", "--", "cat", "/dev/stdin", input=BYTES).stdout == BYTES


def test_an_endless_input_does_not_hold_up_a_job_that_ends(site):
    with open("/dev/zero", "rb") as zeros:
        assert site.laptop.cli("run", "--", "head", "-c3", stdin=zeros).stdout == bytes(3)


def test_no_stdin_leaves_the_input_to_the_caller(site, tmp_path):
    (tmp_path / "list").write_text("a\nb\n")
    with open(tmp_path / "list", "rb") as lines:
        assert site.laptop.cli("run", "--no-stdin", "--", "cat", stdin=lines).stdout == b""
        assert lines.read() == b"a\nb\n"


def test_repeated_and_early_pieces_change_nothing_and_only_the_owner_writes(site, ada):
    job = ada.submit(["cat"], stdin="pipe")
    job.wait(until="started")
    with pytest.raises(Forbidden):
        site.client().send_input(job.id, Input(0, b"admin"))
    pieces = [
        Input(0, b"abc"),
        Input(0, b"abc"),
        Input(9, b"early", True),
        Input(1, b"bcde"),
        Input(0, b"a", True),
    ]
    assert [job.send_input(piece).offset for piece in pieces] == [3, 3, 3, 5, 5]
    assert not job.send_input(Input(5, b"f")).closed
    job.send_input(Input(6, end=True))
    assert (job.wait().state, job.logs()) == ("succeeded", "abcdef")


def test_a_job_that_does_not_read_holds_the_writer_back(ada):
    job = ada.submit(["sleep", "600"], stdin="pipe")
    job.wait(until="started")
    offset = 0
    for _ in range(8):
        offset = job.send_input(Input(offset, BYTES[: 512 << 10])).offset
    assert 0 < offset <= 2 << 20
    job.cancel()


def test_input_and_a_waiting_upload_outlast_the_broker_and_the_agent(site, ada, tmp_path):
    (tmp_path / "data").write_bytes(BYTES)
    job = ada.submit(["sha256sum"], stdin="pipe")
    waiting = ada.submit(["sha256sum", "data"], cwd=tmp_path, upload=True, after=job)
    (tmp_path / "data").unlink()
    job.wait(until="started")
    with job.stdin() as pipe:
        pipe.write(BYTES[: 2 << 20])
        site.host.kill("agent")
        site.kill("broker")
        site.revive()
        site.host.revive()
        pipe.write(BYTES[2 << 20 :])
    assert (job.wait().state, job.logs()[:64]) == ("succeeded", DIGEST)
    assert (waiting.wait().state, waiting.logs()[:64]) == ("succeeded", DIGEST)


def test_a_cut_off_input_fails_the_job_that_reads_on_and_no_other(ada):
    reader = ada.submit(["sh", "-c", "wc -l; echo whole"], stdin="pipe")
    other = ada.submit(
        ["sh", "-c", "trap 'cat; exit' USR1; echo up; while :; do sleep 0.1; done"], stdin="pipe"
    )
    eventually(other.logs)
    other.send_input(Input(patience_s=0))
    reader.send_input(Input(0, b"half\n", wait_s=30, patience_s=0.2))
    assert (reader.wait().reason, reader.logs()) == ("input_lost", "")
    with other.stdin() as pipe:  # Its writer comes back.
        pipe.write(b"late")
    os.kill(other.show().pid, signal.SIGUSR1)
    assert (other.wait().state, other.logs()) == ("succeeded", "up\nlate")


def test_each_task_and_retry_reads_the_whole_input_or_fails(site, ada):
    script = "cat; test $TYCOON_ATTEMPT = 2"
    done = site.laptop.cli(
        "run", "--array", "1-2", "--retries", "1", "--", "sh", "-c", script, input=b"all\n"
    )
    assert done.stdout == b"all\n" * 4
    refused = site.laptop.cli("run", "--array", "1-2", "--", "cat", input=bytes(5 << 20), check=False)
    assert b"at most 4 MiB" in refused.stderr
    job = ada.submit(["sh", "-c", "test $TYCOON_TASK_ID = 1 || cat"], array="1-2", stdin="withheld")
    job.wait()
    assert [task.reason for task in job.tasks()] == [None, "input_lost"]
    with pytest.raises(InvalidInput, match="runs once"):
        ada.submit(["cat"], stdin="pipe", retries=1)


def test_run_at_a_terminal_reads_it_only_in_the_foreground(screen):
    screen.type("$T run -- cat & wait $!; echo code=$?\n", "code=0")
    screen.type("$T run -- sh -c 'echo up$((1)); sed s/^/got-/'\n", "up1")
    screen.type("\x1a", "Stopped")
    screen.type("bg\n", "&")
    screen.type("echo mine$((2))\n", "mine2")
    screen.type("jobs\n", "Running")
    screen.type("fg; echo code=$?\n", "sed")
    screen.type("typed\n\x04", r"got-typed\s+code=0")


def test_pty_is_a_shell_with_job_control(screen):
    modes = termios.tcgetattr(screen.slave)
    screen.type("$T run --pty; echo code=$?\n")
    eventually(screen.is_raw, 60)
    screen.type("echo $TYCOON_JOB_ID-$TERM-$(stty size </dev/tty)\r", r"\d+-vt220-31 97")
    termios.tcsetwinsize(screen.master, (40, 120))
    screen.type("until stty size | grep ^40; do sleep 0.05; done\r", "40 120")
    screen.type("sh -c 'echo up$((1)); exec sed s/^/got-/'\r", "up1")
    screen.type("\x1a", "Stopped")
    screen.type("PS1='inner=$?.'; fg\nline\n", "got-line")
    screen.type("\x03", "inner=130")
    screen.type("exit 7\r", "code=7")
    assert termios.tcgetattr(screen.slave) == modes


def test_the_escape_and_a_hang_up_each_end_a_job_with_a_terminal(ada, screen):
    screen.type("$T run --pty -- sh -c 'echo up$((1)); exec bash --norc'; echo code=$?\n", "up1")
    screen.type("\r~.", "code=130")
    assert not screen.is_raw()
    job_id = int(screen.type("$T run --pty -- sh -c 'echo id$TYCOON_JOB_ID.; cat'\n", r"id(\d+)\.")[1])
    screen.hang_up()
    assert ada.wait(job_id).state == "cancelled"


def test_a_terminal_whose_holder_has_gone_ends_its_job(ada):
    job = ada.submit(["bash", "--norc"], pty=True)
    job.send_input(Input(wait_s=30, patience_s=0.1))
    assert job.wait().reason == "input_lost"


def test_an_array_runs_in_one_private_copy_whose_results_can_be_fetched(site, tmp_path):
    (tmp_path / "go").write_text("#!/bin/sh\ncat link > out.$TYCOON_TASK_ID; ! test -e big.log\n")
    (tmp_path / "go").chmod(0o755)
    (tmp_path / "link").symlink_to("data")
    for name, text in {"data": "sent", "big.log": "", ".gitignore": "*.log"}.items():
        (tmp_path / name).write_text(text)
    done = site.laptop.cli("run", "--upload", "--array", "1-6", "--", "./go", cwd=tmp_path)
    folder = re.search(r"--cwd (\S+)", done.stderr.decode())[1]
    assert Path(folder).parent.stat().st_mode & 0o777 == 0o700
    fetched = site.laptop.cli("run", "--require", "host=far", "--cwd", folder, "--", "sh", "-c", "cat out.*")
    assert fetched.stdout == b"sent" * 6
    assert not list(tmp_path.glob("out.*")) + list(site.host.home.glob("agent/uploads/*.tgz"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs jobs as another user")
def test_the_jobs_own_user_gets_its_upload_its_pipe_and_its_terminal(site, tmp_path):
    (tmp_path / "data").write_text("sent ")
    client, uid = site.user(unix_user="nobody"), pwd.getpwnam("nobody").pw_uid
    command = ["sh", "-c", "cat data /dev/stdin; stat -c %u .. . data"]
    piped = client.submit(command, cwd=tmp_path, upload=True, stdin="pipe")
    with piped.stdin() as pipe:
        pipe.write(b"piped ")
    assert (piped.wait().state, piped.logs().split()) == ("succeeded", ["sent", "piped", *[str(uid)] * 3])
    shell = client.submit(["sh", "-c", "stat -c %u $(tty) >/dev/tty"], cwd="/", pty=True)
    assert (shell.wait().state, shell.logs()) == ("succeeded", f"{uid}\r\n")
