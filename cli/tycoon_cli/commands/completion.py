"""completion: a script that has a shell complete commands, options, their choices and jobs' ids."""

import argparse
import contextlib
import re
import signal
from collections.abc import Mapping

from tycoon import Client, TycoonError
from tycoon_core.market import URGENCIES

_SHELLS = ("bash", "zsh", "fish")
_FILES = ("FILE", "JOB.toml", "PATH", "TRACE", "NODES")
_MOST_JOBS = 200
_PATIENCE_S = 2
_SETUP = """\
To try it in bash or zsh: eval "$(tycoon completion SHELL)". To keep it, save it as
  bash: ~/.local/share/bash-completion/completions/tycoon
  zsh:  _tycoon, in a folder of your $fpath
  fish: ~/.config/fish/completions/tycoon.fish"""


def completion_options(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description}\n\n{_SETUP}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("shell", choices=_SHELLS, metavar="SHELL", help=", ".join(_SHELLS))
    parser.add_argument("--list", choices=("jobs", "hosts"), help=argparse.SUPPRESS)


def completion(args: argparse.Namespace) -> None:
    if args.list:
        _print_names(args.list)
        return
    import shtab

    from tycoon_cli.main import whole_parser

    parser = whole_parser()
    _add_hints(parser, args.shell)
    print(shtab.complete(parser, args.shell))


def _print_names(kind: str) -> None:
    """For the script. A key press must neither print an error nor hang on a broker that is silent."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_PATIENCE_S)
    with contextlib.suppress(TycoonError), Client() as client:
        names = (
            [job.id for job in client.jobs(limit=_MOST_JOBS)]
            if kind == "jobs"
            else [host.name for host in client.hosts()]
        )
        # A shell expands what it is given, so it gets nothing that it could take for a command.
        print(*(name for name in names if re.fullmatch(r"[\w.@-]+", str(name), re.ASCII)), sep="\n")


def _listed(shell: str, kind: str) -> Mapping[str, object]:
    import shtab

    command = f"tycoon completion {shell} --list {kind}"
    if shell != "zsh":
        return shtab.cmd(command)
    # shtab's way would run the command once, as the script loads.
    return {"zsh": f"_tycoon_{kind}", "preamble": {"zsh": f"_tycoon_{kind}() {{ compadd -- $({command}) }}"}}


def _add_hints(parser: argparse.ArgumentParser, shell: str) -> None:
    """What an argument's metavar says about its values."""
    import shtab

    hints = {
        **dict.fromkeys(_FILES, shtab.FILE),
        "FOLDER": shtab.DIRECTORY,
        "JOB": _listed(shell, "jobs"),
        "HOST": _listed(shell, "hosts"),
    }
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _add_hints(command, shell)
        elif action.metavar in ("LEVEL", "RATE|LEVEL"):
            action.choices = URGENCIES
        elif action.nargs == argparse.REMAINDER:
            action.nargs, action.help = "*", "a script, or a command after --"
            action.complete = shtab.FILE  # type: ignore[attr-defined]
        elif action.metavar in hints:
            action.complete = hints[action.metavar]  # type: ignore[attr-defined]
