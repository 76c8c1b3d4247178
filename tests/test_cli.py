"""The `tycoon` command, run as a user runs it."""

import getpass
import json
import signal
import subprocess
import sys

import pytest

from harness import TYCOON, Cluster, eventually, is_alive
from tycoon.home import Addresses, Home, Identity
from tycoon_cli import display
from tycoon_cli.interrupts import start_cancellable
from tycoon_cli.main import main


def submit(cluster, *words, **options):
    return int(cluster.cli("submit", *words, **options).stdout)


def start(cluster, *words):
    return subprocess.Popen([TYCOON, *words], env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_arguments_arrive_byte_for_byte(cluster):
    words = [b"two words", b"{'k':{'n':1}}", b"", b"--", b"--help", b"--as", b"-5", b"$HOME *", b"\xff\n"]
    done = cluster.cli("run", "--", "printf", r"%s\0", *words)
    assert (done.stdout.split(b"\0")[:-1], done.stderr) == (words, b"")


def test_shell_line_as_one_word_suggests_sh(cluster):
    done = cluster.cli("run", "--", "echo hi > out.txt", check=False)
    assert done.returncode == 127
    assert b"sh -c" in done.stderr


def test_streams_stay_apart_in_run_and_logs(cluster):
    command = ["--", "sh", "-c", r"printf 'out\377'; printf err >&2; cat"]
    for done in (
        cluster.cli("run", "--no-stdin", *command, input=b"not passed on"),
        cluster.cli("logs", "-f", str(submit(cluster, *command))),
    ):
        assert (done.stdout, done.stderr) == (b"out\xff", b"err")


def test_script_runs_as_it_was_at_submit(cluster, market, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/bash -l\nshopt -q login_shell && echo "login $1 $2"\n')
    script.chmod(0o644)
    done = cluster.cli("submit", script, "--cpus", "two words")
    script.unlink()
    assert b"--cpus goes to the script" in done.stderr
    assert market.wait(int(done.stdout)).state == "succeeded"
    assert market.logs(int(done.stdout), "stdout").endswith("login --cpus two words\n")


def test_first_word_may_be_a_program_or_a_piped_script(cluster):
    assert cluster.cli("run", "/bin/echo", "hi").stdout == b"hi\n"
    assert cluster.cli("run", "/dev/stdin", input=b"echo piped\n").stdout == b"piped\n"


def test_env_and_cwd_reach_the_job(cluster, tmp_path):
    done = cluster.cli(
        "run", "--env", "A=b=c", "--cwd", tmp_path, "sh", "-c", "echo $A $B; pwd", env={"B": "d"}
    )
    assert done.stdout.decode() == f"b=c d\n{tmp_path}\n"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["sh", "-c", "exit 3"], 3, b""),
        (["sh", "-c", "ulimit -c 0; kill -SEGV $$"], 139, b"signal 11"),
        (["--time", "0.1s", "sleep", "60"], 124, b"limit"),
        (["--cwd", "/no/such/folder", "true"], 127, b"/no/such/folder"),
        (["--cpus", "4000", "true"], 125, b"No host"),
        (["--cpu", "1", "true"], 125, b"--cpu"),
        ([], 125, b"no command"),
    ],
)
def test_run_exits_with_the_jobs_code_and_explains_any_other(cluster, words, code, message):
    done = cluster.cli("run", *words, check=False)
    assert done.returncode == code
    assert message in done.stderr if message else not done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_in_run_leaves_no_survivor(cluster, market, number):
    program = "import os, time; print(os.environ['TYCOON_JOB_ID'], os.getpid(), flush=True); time.sleep(60)"
    shell = ["sh", "-c", '"$@"; :', "sh"]
    with start(cluster, "run", "--", *shell, *shell, sys.executable, "-c", program) as run:
        job_id, pid = map(int, run.stdout.readline().split())
        run.send_signal(number)
        assert run.wait() == 130
    job = market.show(job_id)
    assert (job.state, job.paying, is_alive(pid)) == ("cancelled", 0, False)


def test_output_after_ctrl_c_still_arrives(cluster):
    with start(cluster, "run", "sh", "-c", "trap 'echo saved; exit 0' TERM; echo up; sleep 60 & wait") as run:
        run.stdout.readline()
        run.send_signal(signal.SIGINT)
        assert (run.stdout.read(), run.wait()) == (b"saved\n", 130)


def test_signal_during_submit_cancels_the_job(market, monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)

    def interrupted_submit():
        handlers[signal.SIGTERM]()
        return market.submit(["sleep", "60"])

    assert start_cancellable(interrupted_submit).wait(10).state == "cancelled"


def test_closed_pipe_cancels_the_job(cluster, market):
    with start(cluster, "run", "sh", "-c", "while :; do echo $TYCOON_JOB_ID; sleep 0.05; done") as run:
        job_id = int(run.stdout.readline())
        run.stdout.close()
        assert (run.wait(), run.stderr.read()) == (141, b"")
    assert market.show(job_id).state == "cancelled"


@pytest.mark.parametrize(
    ("mem", "time"), [("24MB", "90m"), ("24M", "1h30m"), ("24 MiB", "1.5h"), ("24m", "01:30:00")]
)
def test_units_are_parsed_and_echoed(cluster, mem, time):
    done = cluster.cli("submit", "--mem", mem, "--time", time, "--urgency", "low", "--", "true")
    assert done.stdout == b"%d\n" % int(done.stdout)
    assert b"1 core, 24 MiB of memory, at most 1h30m" in done.stderr
    assert b"urgency low" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("submit --time 60 true", "with a unit"),
        ("submit --mem -5G true", "with a unit"),
        ("submit --bid -1e3 true", "from 0 to"),
        ("submit --budget 1e30 true", "from 0 to"),
        ("submit --cpus nan true", "number of CPUs"),
        ("submit --env A true", "NAME=VALUE"),
        ("bid JOB -5", "from 0 to"),
        ("bid JOB -inf", "from 0 to"),
        ("bid JOB 1,5", "neither a rate nor an urgency"),
        ("transfer someone -1", "from 0 to"),
        ("account add someone --income inf", "from 0 to"),
        ("show 1e3", "not a job's id"),
    ],
)
def test_bad_number_is_explained_and_changes_nothing(cluster, market, line, message):
    job = market.submit(["sleep", "60"], bid=7)
    done = cluster.cli(*line.replace("JOB", str(job.id)).split(), check=False)
    assert (done.returncode, done.stdout) == (1, b"")
    assert message in done.stderr.decode()
    assert (job.show().bid, market.jobs()[-1].id) == (7, job.id)


def test_bid_wait_and_cancel(cluster, market):
    first, second = (str(market.submit(["sleep", "60"]).id) for _ in range(2))
    assert b"40.00 credits/h" in cluster.cli("bid", first, "40").stdout
    assert json.loads(cluster.cli("bid", second, "high", "--json").stdout)["urgency"] == "high"
    assert cluster.cli("wait", first, "--timeout", "0.05s", check=False).returncode == 75
    done = cluster.cli("cancel", first, "999999", second, check=False)
    assert (done.returncode, done.stdout.count(b"is cancelled")) == (1, 2)
    assert cluster.cli("wait", first, second, check=False).returncode == 130


def test_names_cannot_drive_the_terminal(cluster):
    name = "a\x1b[2J\n\x9b\u202eb"
    job_id = str(submit(cluster, "--name", name, "--", "true", name))
    for words in (["jobs", "--all"], ["show", job_id], ["show", job_id, "--json"]):
        shown = cluster.cli(*words).stdout.decode()
        assert shown.replace("\n", "").isprintable()
    assert json.loads(shown)["name"] == name


def test_table_aligns_wide_characters_and_numbers(capsys):
    display.print_table(["NAME", "N"], [["日本語", "1,000.50"], ["e\u0301", "2"]])
    assert capsys.readouterr().out.splitlines() == [
        "NAME           N",
        "日本語  1,000.50",
        "e\u0301              2",
    ]


def test_cut_list_says_so(cluster, market):
    for _ in range(2):
        job = market.submit(["sleep", "60"])
    eventually(lambda: job.show().state == "running")
    done = cluster.cli("jobs", "--limit", "1", "--finished", "0")
    assert (len(done.stdout.splitlines()), b"--limit" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "line", ["jobs", "hosts", "quote --time 1h", "balance", "statement", "audit", "token", "account list"]
)
def test_reading_command_has_both_forms(cluster, line):
    assert cluster.cli(*line.split()).stdout
    json.loads(cluster.cli(*line.split(), "--json").stdout)


def test_file_of_transfers_is_made_whole_or_not_at_all(cluster):
    sender, receiver = (cluster.user(income=0, balance=10) for _ in range(2))
    words, to = ("--as", sender.account, "transfer", "--batch", "-", "--memo", "grant"), receiver.account
    refused = cluster.cli(*words, input=f"{to},1\n{to},lots\n".encode(), check=False)
    assert (refused.returncode, b"line 2" in refused.stderr) == (1, True)
    done = cluster.cli(*words, input=f'\ufeff{to},1\r\n\r\n{to},2.5,"rent, in part"\r\n'.encode())
    assert b"3.5 credits in 2 transfers" in done.stdout
    lines = {(line.credits, line.memo) for line in receiver.statement().lines if line.kind == "transfer"}
    assert lines == {(1, "grant"), (2.5, "rent, in part")}


def test_transfer_with_an_id_applies_once(cluster):
    sender, receiver = cluster.user(income=0, balance=10), cluster.user(income=0, balance=0)
    cluster.cli("--as", sender.account, "transfer", receiver.account, "2.5", "--id", "rent")
    cluster.cli("transfer", receiver.account, "--id", "rent", "2.5", "--as", sender.account)
    assert (sender.balance().balance, receiver.balance().balance) == (7.5, 2.5)


def test_exported_account_works_in_another_home(cluster, tmp_path):
    assert b"no Unix user" in cluster.cli("account", "add", "visiting-fellow").stderr
    cluster.cli("account", "set", "visiting-fellow", "--unix-user", getpass.getuser())
    exported, other = cluster.cli("account", "export", "visiting-fellow").stdout, Cluster(tmp_path / "home")
    for _ in range(2):
        other.cli("account", "import", input=exported)
    assert json.loads(other.cli("balance", "--json").stdout)["name"] == "visiting-fellow"
    assert other.cli("run", "echo", "hi").stdout == b"hi\n"
    assert Home(other.home).identity_path("visiting-fellow").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("obstacle", ["another cluster", "different key", "not in the format"])
def test_refused_import_changes_nothing(cluster, tmp_path, obstacle):
    name = cluster.user().account
    exported = cluster.cli("account", "export", name).stdout
    if obstacle == "another cluster":
        Home(tmp_path).save_addresses(Addresses("elsewhere", name, {}))
    elif obstacle == "different key":
        Home(tmp_path).save_identity(Identity(name, bytes(32)))
    else:
        exported = exported[:50]
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    done = Cluster(tmp_path).cli("account", "import", input=exported, check=False)
    assert (done.returncode, obstacle in done.stderr.decode()) == (1, True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json")} == before


def test_mistakes_say_what_to_do_next(tmp_path):
    empty = Cluster(tmp_path)
    assert b"`tycoon jobs`" in empty.cli("jbos", check=False).stderr
    assert b"`tycoon up`" in empty.cli("jobs", check=False).stderr


def test_every_listed_command_has_help(capsys):
    assert main(["--help"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    for name in names:
        with pytest.raises(SystemExit, match="0"):
            main([name, "--help"])
        assert f"usage: tycoon {name}" in capsys.readouterr().out


def test_submit_imports_nothing_heavy(cluster):
    report = cluster.cli("submit", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.decode()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()}
    assert "msgspec" in imported
    assert not imported & {"aiohttp", "asyncio", "numpy", "redis", "rich"}
