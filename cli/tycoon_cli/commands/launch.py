"""run and submit. An interrupted `run` stops its job, or says that it could not."""

import argparse
import contextlib
import os
import warnings

from tycoon import Client, Job
from tycoon.submission import Options
from tycoon_cli import arguments, display, outcomes
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.market import URGENCIES
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import format_credits


def submit_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARG...]\n       %(prog)s [options] SCRIPT [ARG...]"
    add = parser.add_argument
    add("--urgency", metavar="LEVEL", help=f"{', '.join(URGENCIES)} (default: normal); instead of --bid")
    arguments.add_size(parser)
    add("--budget", type=arguments.number("budget"), metavar="CREDITS", help="the most to pay in all")
    arguments.add_aim(parser)
    add("--each-line", metavar="FILE", help="one task for each line, put in place of {} or else last")
    add(
        "--max-failures", type=arguments.whole("limit"), metavar="N", help="start no task after N have failed"
    )
    add("--retries", type=arguments.whole("number of retries"), metavar="N", help="after a failure")
    add("--after", action="append", metavar="JOB", help="start once it succeeds; also any:JOB, failed:JOB")
    add("--env", type=_variable, action="append", metavar="K=V", help="set a variable; may be repeated")
    add("--dependency", dest="after", type=_slurm_dependency, action="append", help=argparse.SUPPRESS)
    add("--parsable", action="store_true", help=argparse.SUPPRESS)
    add("--job-name", "-J", dest="name", help=argparse.SUPPRESS)
    add("--name", help="what everyone sees in `tycoon jobs`")
    add("--cwd", metavar="FOLDER", help="where to run (default: here)")
    add("--upload", action="store_true", default=None, help="run in a copy of that folder, sent to the host")
    add("--output", metavar="FILE", help="write to this file, not the log; %%j is the job, %%a the task")
    add("--error", metavar="FILE", help="the same for stderr (default: with --output)")
    add("--append", action="store_true", default=None, help="do not empty those files first")
    add("--no-sbatch", dest="sbatch", action="store_false", default=None, help="pass over #SBATCH lines")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run_options(parser: argparse.ArgumentParser) -> None:
    submit_options(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--pty", action="store_true", default=None, help="give it a terminal; with no command, run a shell")
    add("-n", "--no-stdin", action="store_true", help="do not read standard input; the job's is empty")


def submit(args: argparse.Namespace) -> None:
    with Client(account=args.account) as client:
        job = _start(client, args).first_info
    print(job.id, flush=True)
    budget = "" if job.budget is None else f", with a budget of {format_credits(job.budget)} credits"
    state = f"; {outcomes.state_words(job)}" if job.reason else ""
    display.note(
        f"Job {job.id}: {outcomes.size_words(job)}, bidding {outcomes.bid_words(job)}{budget}{state}."
    )
    _note_upload(job, args)


def run(args: argparse.Namespace) -> int:
    from tycoon_cli.interrupts import start_cancellable  # `submit` does without these.
    from tycoon_cli.relay import relay
    from tycoon_cli.stdin import StdinRelay

    stdin = StdinRelay(is_wanted=not (args.no_stdin or args.pty))
    args.stdin = stdin.choose
    with Client(account=args.account) as client:
        job = start_cancellable(
            lambda: _start(client, args), is_submitting=lambda: stdin.has_chosen, has_terminal=bool(args.pty)
        )
        stdin.pass_on(job)
        if job.first_info.reason not in (None, "planning") and job.first_info.state == "pending":
            outcomes.note_state(job.first_info)
        if job.first_info.reason in ("outbid", "held"):
            display.note(f"To start it sooner: `tycoon bid {job.id} RATE|LEVEL`; see `tycoon why {job.id}`.")
        try:
            with _terminal(job) if args.pty else contextlib.nullcontext():
                is_whole = relay(job.output(follow=True))
            info = job.wait()
        except BrokenPipeError:
            job.cancel()
            raise
        except OSError as error:
            hint = f"Job {job.id} goes on: see `tycoon logs {job.id}`."
            raise TycoonError(f"Cannot write the job's output: {error.strerror}.", hint) from None
        except TycoonError as error:
            hint = f"Job {job.id} may still run: see `tycoon show {job.id}`. {error.hint}"
            raise TycoonError(error.detail, hint.rstrip()) from None
    if info.state != "succeeded" and (info.reason != "exit_code" or info.nodes > 1):
        outcomes.note_state(info)
    if info.started_at:
        _note_upload(info, args)
    if not is_whole and info.state == "succeeded":  # Whatever reads this output must not take it for whole.
        raise TycoonError(
            f"Job {job.id} succeeded, but part of its output was dropped before it could be passed on.",
            "Write large results to a file, or have the host's --max-log raised.",
        )
    return outcomes.exit_code(info)


def _terminal(job: Job) -> contextlib.AbstractContextManager[None]:
    from tycoon_cli import terminal

    job.wait(until="started")  # Until then, Ctrl-C cancels it.
    return terminal.attached(job)


def _note_upload(job: JobInfo, args: argparse.Namespace) -> None:
    if args.upload:
        where = job.host or f"each host in `tycoon tasks {job.id}`"
        fetch = f"tycoon run -n --require host={job.host or 'HOST'} --cwd {job.cwd} -- tar c FILE... | tar x"
        display.note(f"What it writes stays in {job.cwd} on {where}, as long as its log. To fetch it:")
        display.note(f"  {fetch}")


def _start(client: Client, args: argparse.Namespace) -> Job:
    words, script = args.words, None
    if words[:1] == ["--"]:
        words = words[1:]
    elif words and _is_script(words[0]):
        script, *words = words
        if ours := [word for word in words if word.partition("=")[0] in _option_names(args)]:
            display.note(f"{ours[0]} goes to the script. Tycoon's own options come before {script}.")
    args.command, args.script = words or None, script
    options = arguments.options(args, {*Options.__annotations__, "command"})
    args.upload = options.get("upload")
    if options.get("pty"):
        from tycoon_cli import terminal  # Most jobs do without.

        options["pty"] = terminal.size()
        if not options.keys() & {"command", "script"}:
            options = {"command": terminal.SHELL, "name": "shell"} | options
    if not options.keys() & {"command", "script"}:
        raise InvalidInput("There is no command to run.", "Put it after `--`, as in `-- make -j4`.")
    if "deadline" in options and not options.keys() & {"time", "on", "request"}:
        display.note("Without --time, the broker can only guess at the work until the job reports progress.")
    warnings.showwarning = lambda message, *_, **__: display.note(str(message))
    job = client.submit(**options)
    for note in job.first_info.unusable:
        display.note(f"For now it cannot use {note}")
    return job


def _option_names(args: argparse.Namespace) -> set[str]:
    return {f"--{name.replace('_', '-')}" for name in vars(args).keys() - {"words", "account", "stdin"}}


def _is_script(path: str) -> bool:
    if not os.path.isfile(path):
        # A pipe, such as /dev/stdin, can be read only once, so it is not looked into.
        return os.path.exists(path) and not os.path.isdir(path)
    try:
        with open(path, "rb") as file:
            return file.read(4) != b"\x7fELF"
    except OSError:
        return not os.access(path, os.X_OK)


def _slurm_dependency(text: str) -> str:
    from tycoon import sbatch_values

    return ",".join(sbatch_values.dependencies(text))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidInput(
            f"--env takes NAME=VALUE, not {text!r}.", "Exported variables are passed on anyway."
        )
    return name, value
