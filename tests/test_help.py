"""Each command's help ends with examples that parse, and shells complete its words."""

import argparse
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import TYCOON
from tycoon_cli.main import main, whole_parser


def commands(parser):
    for action in parser._actions:
        for command in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield command
            yield from commands(command)


def test_every_command_has_examples_and_each_parses():
    root = whole_parser()
    assert {"tycoon run", "tycoon team add"} <= {command.prog for command in commands(root)}
    for command in commands(root):
        _, title, section = command.format_help().rpartition("\nexample")
        examples = [shlex.split(line) for line in section.splitlines()[1:]]
        assert title, f"{command.prog} has no example"
        assert examples
        for words in examples:
            assert words[: len(command.prog.split())] == command.prog.split()
            root.parse_args(words[1:])


def test_help_of_an_action_shows_its_own_example(capsys):
    with pytest.raises(SystemExit):
        main(["account", "close", "--help"])
    assert capsys.readouterr().out.endswith("example:\n  tycoon account close alice --to bob\n")


@pytest.fixture
def shell(cluster, capsys, tmp_path):
    """Runs a program in a shell that has loaded the script, in a folder with one file."""

    def run(name, program):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        assert main(["completion", name]) == 0
        (tmp_path / "script").write_text(capsys.readouterr().out)
        env = cluster.env | {"PATH": f"{Path(TYCOON).parent}:{cluster.env['PATH']}", "HOME": str(tmp_path)}
        done = subprocess.run(
            [name, "-c", program], env=env, cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture
def expected(market):
    job = market.submit(["sleep", "60"], name="$(touch owned)")
    return {
        "tycoon canc": ["cancel"],
        "tycoon --as bob canc": ["cancel"],
        "tycoon team rem": ["remove"],
        "tycoon run --urg": ["--urgency"],
        "tycoon run --urgency h": ["high"],
        "tycoon submit --cpus 2 scr": ["script"],
        "tycoon tasks 3 --state f": ["failed"],
        "tycoon bid 3 cr": ["critical"],
        "tycoon restore scr": ["script"],
        f"tycoon logs -f {job.id}": [str(job.id)],
        "tycoon drain ": [market.hosts()[0].name],
    }


def test_bash_completes_commands_options_choices_files_jobs_and_hosts(shell, expected):
    program = "source ./script; complete=$(complete -p tycoon); complete=${complete#*-F }\n"
    for line in expected:
        words = line.split(" ")
        program += f"COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}\n"
        program += '${complete% *}; echo "${COMPREPLY[*]}"\n'
    assert dict(zip(expected, map(str.split, shell("bash", program).splitlines()), strict=True)) == expected


def test_fish_completes_the_same(shell, expected):
    asks = (f"echo (complete -C {shlex.quote(line)} | cut -f1)" for line in expected)
    answers = shell("fish", "\n".join(["source ./script", *asks])).splitlines()
    assert dict(zip(expected, map(str.split, answers), strict=True)) == expected


def test_zsh_takes_the_script_and_asks_for_jobs_only_when_they_are_wanted(shell):
    program = """tycoon() { echo $4 }; compadd() { echo "$@" }
    eval "$(<script)"; echo $_shtab_tycoon_cancel_options[-1]; _tycoon_jobs"""
    option, added = shell("zsh", program).splitlines()
    assert (option.rpartition(":")[2], added) == ("_tycoon_jobs", "-- jobs")


def test_completing_a_job_without_a_cluster_says_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TYCOON_HOME", str(tmp_path))
    done = subprocess.run([TYCOON, "completion", "bash", "--list", "jobs"], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""
