"""Picks the command and turns refusals into messages. Only the chosen command's module is imported."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from tycoon_cli import display, exits, status_line
from tycoon_core import __version__
from tycoon_core.errors import TycoonError
from tycoon_core.text import printable

_GROUPS = {
    "Jobs": {
        "run": ("launch", "Run a command, stream its output and exit with its code"),
        "submit": ("launch", "Start a command or a script and print the job's id"),
        "bid": ("jobs", "Change what a job bids, at once"),
        "jobs": ("views", "List jobs with their bids and shares"),
        "show": ("views", "Show one job in full"),
        "why": ("views", "Say what holds a job back, and the bid that would change that"),
        "tasks": ("views", "List an array's tasks"),
        "logs": ("jobs", "Print a job's output"),
        "wait": ("jobs", "Wait for jobs to end and exit with their code"),
        "rerun": ("jobs", "Run an array's failed tasks again"),
        "cancel": ("jobs", "Stop jobs and all their processes"),
    },
    "Market": {
        "top": ("top", "Watch hosts, jobs and your balance live, and change bids with keys"),
        "events": ("events", "Print changes of jobs and hosts as they happen"),
        "quote": ("market", "Show what each urgency would buy now"),
        "dashboard": ("dashboard", "Open the live market in a browser, signed in"),
        "hosts": ("hosts", "List hosts with their prices"),
        "host": ("hosts", "Show a host's labels; label it, dedicate it or name its owner"),
        "drain": ("hosts", "Have a host take no new jobs"),
        "prices": ("market", "Show a host's recent prices"),
        "scheduler": ("market", "Count the work that placement has done and been spared"),
        "simulate": ("simulate", "Replay a job trace through the market and other schedulers"),
    },
    "Money": {
        "balance": ("money", "Show your credits and income"),
        "transfer": ("money", "Give credits to another account"),
        "statement": ("money", "List what you earned and spent"),
        "audit": ("money", "Recompute every balance from the journal"),
        "usage": ("usage", "Report use and cost by user, team and period"),
        "currency": ("money", "Show the rules for income, savings and earnings"),
    },
    "Accounts": {
        "account": ("accounts", "Add, change, close, list, export or import accounts"),
        "team": ("teams", "List teams with their incomes and limits; change them, or apply a file"),
        "login": ("joining", "Get an account here with an invitation"),
        "invite": ("invitations", "Invite a person or a server; list or withdraw invitations"),
        "revoke": ("invitations", "Revoke the key of a person or a server"),
        "token": ("accounts", "Print a bearer token for the REST API"),
    },
    "This machine": {
        "up": ("cluster", "Start a cluster in the background"),
        "join": ("joining", "Add this machine to a cluster with an invitation"),
        "down": ("cluster", "Stop its services"),
        "status": ("cluster", "Show its services"),
        "standby": ("backups", "Run a second bank and broker here, which take over if the head fails"),
        "backup": ("backups", "Save the cluster's books, jobs and keys in one file"),
        "restore": ("backups", "Bring a cluster back from such a file"),
        "systemd": ("units", "Have systemd bring its services back after a crash or a reboot"),
        "doctor": ("doctor", "Check that this machine can run them"),
        "demo": ("demo", "Watch three accounts compete in a throwaway cluster"),
        "completion": (
            "completion",
            "Print a script that has your shell complete commands, options and jobs",
        ),
    },
}
_COMMANDS = {name: entry for group in _GROUPS.values() for name, entry in group.items()}
_ANY_WIDTH = partial(argparse.HelpFormatter, width=80)
"""argparse tries each argument on a formatter, which without a width would import `shutil` to find one."""


class _Parser(argparse.ArgumentParser):
    """Takes `--as` at every level, and no abbreviations, which a new option would break."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_ANY_WIDTH, **options)
        # Otherwise `-1e3` and `-5G` pass for unknown options, and never reach the check that explains them.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)
        self.add_argument(
            "--as", dest="account", metavar="NAME", default=argparse.SUPPRESS, help="use this saved identity"
        )

    def format_help(self) -> str:
        from tycoon_cli.examples import EXAMPLES

        if self.formatter_class is _ANY_WIDTH:
            self.formatter_class = argparse.HelpFormatter
        examples = EXAMPLES.get(self.prog.removeprefix("tycoon "), [])
        title = f"\nexample{'s' * (len(examples) > 1)}:\n" * bool(examples)
        return super().format_help() + title + "".join(f"  tycoon {line}\n" for line in examples)

    def error(self, message: str) -> NoReturn:
        display.note(f"{self.prog}: {message}")
        display.note(f"See `{self.prog} --help`.")
        sys.exit(exits.TYCOON_FAILED if self.prog == "tycoon run" else exits.USAGE)


def _overview() -> str:
    lines = ["usage: tycoon [--as NAME] COMMAND [options]", "", "Share CPUs and GPUs by bidding for them."]
    for title, group in _GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<11}{summary}" for name, (_, summary) in group.items())]
    return "\n".join(
        [*lines, "", "`tycoon COMMAND --help` lists its options; `--version` prints the version."]
    )


def _split(words: list[str]) -> tuple[str, list[str]]:
    """The command's name, and the words for its parser."""
    first = words[0] if words else ""
    at = 2 if first == "--as" else int(first.startswith("--as="))
    name, rest = words[at] if at < len(words) else "--help", words[:at] + words[at + 1 :]
    if name == "help":
        return (words[at + 1], ["--help"]) if words[at + 1 :] else ("--help", [])
    return name, rest


def _unknown(name: str) -> int:
    import difflib

    near = difflib.get_close_matches(name, _COMMANDS, n=1)
    display.note(f"tycoon: {name!r} is not a command.")
    display.note(f"Did you mean `tycoon {near[0]}`?" if near else "See `tycoon --help`.")
    return exits.USAGE


def _load(name: str, parser: argparse.ArgumentParser) -> Callable[[argparse.Namespace], int | None]:
    """Give the parser the command's options, and return the command."""
    module_name, summary = _COMMANDS[name]
    module = importlib.import_module(f"tycoon_cli.commands.{module_name}")
    parser.description = f"{summary}."
    getattr(module, f"{name}_options")(parser)
    return getattr(module, name)  # type: ignore[no-any-return]


def whole_parser() -> argparse.ArgumentParser:
    """Of all commands at once, which takes longer to make than most of them take to run."""
    parser = _Parser(prog="tycoon")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers()
    for name, (_, summary) in _COMMANDS.items():
        _load(name, commands.add_parser(name, prog=f"tycoon {name}", help=summary))
    return parser


def _dispatch(name: str, words: list[str]) -> int:
    if name in ("-h", "--help", "--version"):
        print(f"tycoon {__version__}" if name == "--version" else _overview())
        return 0
    if name not in _COMMANDS:
        return _unknown(name)
    with status_line.shown(name, words):
        command = _load(name, parser := _Parser(prog=f"tycoon {name}"))
        return command(parser.parse_args(words, argparse.Namespace(account=None))) or 0


def main(argv: Sequence[str] | None = None) -> int:
    # If stdout was closed, a connection would get its number, and with it a job's output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    name, words = _split(list(sys.argv[1:] if argv is None else argv))
    try:
        code = _dispatch(name, words)
        print(end="", flush=True)
        return code
    except KeyboardInterrupt:
        return exits.CANCELLED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes stdout once more as it exits.
        return exits.PIPE_CLOSED
    except TycoonError as error:
        display.refusal(error)
    except OSError as error:
        display.note(f"tycoon: {error}")
    except UnicodeEncodeError as error:
        display.note(f"tycoon: '{printable(error.object[:80])}' is not valid {error.encoding} text.")
    return exits.TYCOON_FAILED if name == "run" else exits.FAILED
