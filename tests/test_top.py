"""`tycoon top` on a real terminal, with real jobs; and names that stay plain text in every command."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import termios

import pytest

from harness import TYCOON, eventually, family
from tycoon_cli.main import main

HOSTILE = "=[red]<b>\x1b]0;x\x07\x9b2J\u202e\n"
SPELT = r"=[red]<b>\x1b]0;x\x07\x9b2J\u202e\n"
DRAWN = re.compile(r"\x1b\[(\d+);1H\x1b\[2K((?:[^\x1b]|\x1b\[[\d;]*m)*)")
TAKEN, GIVEN_BACK = b"\x1b[?1049h", b"\x1b[?1049l"


class Pty:
    """A session of its own, whose screen is the lines that were last drawn."""

    def __init__(self, env, argv):
        self.master, self.slave = os.openpty()
        self.mode, self.written = termios.tcgetattr(self.slave), b""
        self.resize(140, 30)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        env = env | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
        self.process = subprocess.Popen(["setsid", "--ctty", *argv], env=env, **streams)

    def resize(self, columns, lines):
        termios.tcsetwinsize(self.master, (lines, columns))

    def press(self, keys):
        os.write(self.master, keys.encode())

    def read(self):
        while select.select([self.master], [], [], 0)[0]:
            self.written += os.read(self.master, 1 << 16)
        return self.written

    def lines(self):
        drawn = DRAWN.findall(self.read().rpartition(TAKEN)[2].decode(errors="replace"))
        return {int(number): re.sub(r"\x1b\[[\d;]*m", "", text) for number, text in drawn}

    def shows(self, text):
        eventually(lambda: any(text in line for line in self.lines().values()), 30, 0.1)

    def is_as_found(self):
        return (
            self.read().count(TAKEN) == self.written.count(GIVEN_BACK)
            and termios.tcgetattr(self.slave) == self.mode
        )

    def exit_code(self):
        eventually(lambda: self.read() and self.process.poll() is not None)
        assert self.is_as_found()
        assert b"Traceback" not in self.written
        return self.process.returncode


@contextlib.contextmanager
def terminal(cluster, *argv):
    pty = Pty(cluster.env, argv)
    try:
        yield pty
    finally:
        for pid in family(pty.process.pid) if pty.process.poll() is None else ():
            os.kill(pid, signal.SIGKILL)
        pty.process.wait()
        os.close(pty.master)
        os.close(pty.slave)


def test_keys_select_a_job_and_change_its_bid(cluster):
    user = cluster.user()
    first = user.submit(["sleep", "600"], bid=3)
    second = user.submit(
        ["sh", "-c", r"seq 300000; printf 'old\n10%%\r99%% \033[2Jdone\n'; sleep 600"], bid=4, name=HOSTILE
    )
    waiting = user.submit(["true"], after=[first.id])
    second.wait(until="started"), first.wait(until="started")
    with terminal(cluster, TYCOON, "top", "--as", user.account) as pty:
        pty.shows(f"Job {first.id} on")
        pty.press("\x1b[B+")
        pty.shows(f"Job {second.id} bids 8.00 credits/h")
        assert (user.show(first.id).bid, user.show(second.id).bid) == (3, 8)
        pty.shows(SPELT)
        pty.shows(r"99% \x1b[2Jdone")
        pty.press("\x1b[200~++++4\x1b[201~\x1b[24~--")
        eventually(lambda: user.show(second.id).bid == 2)
        pty.press("4")
        critical = eventually(lambda: (job := user.show(second.id)).urgency == "critical" and job.bid)
        pty.press("1")
        eventually(lambda: user.show(second.id).urgency == "low")
        pty.press("+" * 200)
        assert eventually(lambda: (bid := user.show(second.id).bid) > critical / 2 and bid) < critical * 1.1
        pty.press("G")
        pty.shows(user.why(waiting.id).lines[0][:60])
        pty.press("x")
        pty.resize(30, 5)
        eventually(lambda: pty.lines()[5].startswith("q quit") and len(pty.lines()[1]) <= 30)
        pty.press("q")
        assert pty.exit_code() == 0
        assert not re.search("[\x07\x9b\u202e]|\x1b\\[2J", pty.written.decode())


def test_ctrl_z_and_ctrl_c_leave_the_terminal_as_it_was(cluster):
    script = f"trap : INT; {TYCOON} top; echo stopped with $?; read line; fg; echo ended with $?"
    with terminal(cluster, "sh", "-mc", script) as pty:
        pty.shows("HOSTS")
        assert not pty.is_as_found()
        pty.press("\x1a")
        eventually(lambda: b"stopped with 148" in pty.read())
        assert pty.is_as_found()
        pty.press("\n")
        eventually(lambda: pty.read().count(TAKEN) == 2)
        pty.shows("HOSTS")
        pty.press("\x03")
        assert pty.exit_code() == 0
        assert b"ended with 130" in pty.written


def test_a_broker_that_goes_away_is_shown_and_waited_for(own_cluster):
    user = own_cluster.client()
    job = user.submit(["sleep", "600"], bid=4)
    job.wait(until="started")
    with terminal(own_cluster, TYCOON, "top") as pty:
        pty.shows(f"Job {job.id} on")
        own_cluster.kill("broker")
        pty.shows("Not live")
        pty.press("-")
        pty.shows(f"Job {job.id} bids 2.00 credits/h")
        own_cluster.revive()
        user.submit(["sleep", "600"], name="afterwards")
        pty.shows("afterwards")
        eventually(lambda: not any("Not live" in line for line in pty.lines().values()))
        pty.process.terminate()
        assert pty.exit_code() == 128 + signal.SIGTERM


@pytest.fixture
def say(cluster, capfd, monkeypatch):
    """All that a command writes, from this process."""
    monkeypatch.setenv("TYCOON_HOME", str(cluster.home))

    def run(*words):
        main(list(map(str, words)))
        return "".join(capfd.readouterr())

    return run


def test_a_name_stays_plain_text_in_every_command(cluster, market, say):
    running = market.submit(["sleep", "600"], name=HOSTILE)
    failed = market.submit([HOSTILE], name=HOSTILE, array="1-2")
    waiting = market.submit(["true"], name=HOSTILE, after=[running.id])
    market.transfer(cluster.user().account, 1, memo=HOSTILE)
    failed.wait()
    naming = [
        ("jobs",),
        ("top",),
        ("events", "--once"),
        ("show", running.id),
        ("why", waiting.id),
        ("statement",),
    ]
    others = [
        ("show", failed.id),
        ("tasks", failed.id),
        ("wait", failed.id),
        ("bid", running.id, 2),
        ("hosts",),
    ]
    for words in naming + others:
        plain, as_json = say(*words), say(*words, "--json")
        assert all(line.isprintable() for line in (plain + as_json).split("\n")), words
        if words in naming:
            assert SPELT[:20] in plain, words
            assert json.dumps(HOSTILE) in as_json, words
    assert all(line.isprintable() for line in say("cancel", waiting.id, failed.id).split("\n"))
    assert "[red]" not in say("usage", "--by", "both", "--csv")


def test_events_prints_a_line_for_each_change(cluster):
    user = cluster.user()
    job = user.submit(["sleep", "600"], bid=3, name="followed")
    job.wait(until="started")
    with terminal(cluster, TYCOON, "events", "--no-hosts", "--as", user.account) as pty:
        for change, words in (
            (job.show, b"3.00 credits/h"),
            (lambda: job.set_bid(5), b"5.00"),
            (job.cancel, b"cancelled"),
        ):
            change()
            eventually(lambda words=words: words in pty.read())
        pty.press("\x03")
        assert pty.exit_code() == 130
    lines = [line.partition("  ")[2] for line in pty.written.decode().splitlines()]
    assert lines[0].startswith(f"Job {job.id} of {user.account} (followed): running on")
    assert len(set(lines)) == len(lines)
