"""Turns what a user passes, and the process they pass it from, into a JobSpec."""

import codecs
import os
import threading
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TypedDict, TypeVar

from tycoon_core.errors import InvalidInput
from tycoon_core.market import Urgency
from tycoon_core.messages.jobs import MAX_SCRIPT_BYTES, BidRequest, JobSpec, Needs, check_urgency
from tycoon_core.text import OsText, pack_text, printable, text_bytes
from tycoon_core.units import parse_duration, parse_size

Word = str | bytes | os.PathLike[str]
N = TypeVar("N")
Duration = float | str | timedelta

_NOT_INHERITED = frozenset(
    # The host sets these for the user that the job runs as, and for the job itself.
    b"HOME USER LOGNAME PWD OLDPWD TYCOON_JOB_ID TYCOON_TASK_ID TYCOON_ATTEMPT TYCOON_CPUS".split()
)
_UMASK_LOCK = threading.Lock()


class Size(TypedDict, total=False):
    cpus: float
    mem: int | str | None
    time: Duration | None
    bid: float | None


class Options(Size, total=False):
    """See the library's documentation for each."""

    urgency: str | None
    budget: float | None
    name: str | None
    cwd: Word | None
    env: Mapping[str, Word] | None
    inherit_env: bool
    script: Word | None
    idempotency_key: str | None


def check_options(options: Mapping[str, object], known: type[Size]) -> None:
    if unknown := options.keys() - known.__annotations__:
        choices = ", ".join(sorted(known.__annotations__))
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {choices}")


def plain(number: N) -> N:
    """The Python number in a NumPy or PyTorch scalar."""
    return getattr(number, "item", lambda: number)()


def make_needs(size: Size) -> Needs:
    mem, time = size.get("mem"), size.get("time")
    return Needs(
        cpus=plain(size.get("cpus", 1)),
        mem_bytes=parse_size(mem) if isinstance(mem, str) else plain(mem),
        time_s=None if time is None else seconds(time),
        bid=plain(size.get("bid")),
    )


def seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return parse_duration(duration) if isinstance(duration, str) else plain(duration)


def make_bid_request(bid: float | str) -> BidRequest:
    return BidRequest(urgency=_urgency(bid)) if isinstance(bid, str) else BidRequest(bid=plain(bid))


def make_spec(command: Sequence[Word], options: Options) -> JobSpec:
    if isinstance(command, str | bytes):
        raise InvalidInput(
            "The command must be a list of arguments, not one string.",
            'For shell syntax use ["sh", "-c", ...].',
        )
    needs = make_needs(options)
    script, name, urgency = options.get("script"), options.get("name"), options.get("urgency")
    env = _inherited_env() if options.get("inherit_env", True) else {}
    env.update((key, _text(value)) for key, value in (options.get("env") or {}).items())
    text = None if script is None else read_script(script)
    if script and text and text.startswith(b"#!") and b"python" in text.partition(b"\n")[0]:
        # A copy is what runs, and Python would look for the script's modules beside that.
        folder = os.path.dirname(os.path.realpath(os.fsencode(script)))
        env["PYTHONPATH"] = pack_text(
            b":".join(filter(None, (folder, text_bytes(env.get("PYTHONPATH", "")))))
        )
    return JobSpec(
        command=[_text(word) for word in (command if script is None else (script, *command))],
        script=text,
        name=name if name is None or isinstance(_text(name), str) else printable(_text(name)),
        cwd=_working_folder(options.get("cwd")),
        env=env,
        umask=_umask(),
        cpus=needs.cpus,
        mem_bytes=needs.mem_bytes,
        time_s=needs.time_s,
        bid=needs.bid,
        urgency=None if urgency is None else _urgency(urgency),
        budget=plain(options.get("budget")),
    )


def read_script(path: Word) -> bytes:
    """The script as it is now, without what editors add and interpreters choke on."""
    shown = printable(_text(path))
    try:
        with open(path, "rb") as file:
            script = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read the script {shown}: {error.strerror}.") from None
    if len(script) > MAX_SCRIPT_BYTES:
        raise InvalidInput(
            f"The script {shown} is over {MAX_SCRIPT_BYTES >> 20} MiB.", "Run it as a command."
        )
    script = script.removeprefix(codecs.BOM_UTF8)
    if script.lstrip().startswith(b"#!"):
        script = script.lstrip()
    if b"\0" in script:
        if script.startswith(b"#!"):
            return script  # It carries a binary payload, which must keep every byte.
        raise InvalidInput(
            f"{shown} is not UTF-8 text.", "Save a script as UTF-8; put `--` before a program to run it."
        )
    if not script.strip():
        raise InvalidInput(f"The script {shown} is empty.")
    script = script.replace(b"\r\n", b"\n")
    if b"\n" not in script:
        script = script.replace(b"\r", b"\n")
    if not script.startswith(b"#!") and shown.lower().endswith((".py", ".r", ".pl", ".rb", ".jl", ".js")):
        raise InvalidInput(
            f"{shown} has no #! line to say what runs it.",
            f"Add one, or name the program: `-- PROGRAM {shown}`.",
        )
    return script


def _urgency(text: str) -> Urgency:
    return check_urgency(text.strip().lower())


def _text(word: Word) -> OsText:
    if not isinstance(word, str | bytes | os.PathLike):
        raise InvalidInput(f"Arguments and variables must be strings, bytes or paths, not {word!r}.")
    return pack_text(os.fsencode(word))


def _working_folder(cwd: Word | None) -> OsText:
    try:
        return _text(os.path.abspath(os.fsencode(cwd or ".")))
    except FileNotFoundError:
        raise InvalidInput("The current folder no longer exists.", "Change to one that does.") from None


def _umask() -> int:
    # Reading the mask means setting it, so two threads could each take the other's stand-in for the real one.
    with _UMASK_LOCK:
        umask = os.umask(0o077)
        os.umask(umask)
    return umask


def _inherited_env() -> dict[str, OsText]:
    env = {
        name.decode(errors="replace"): pack_text(value)
        for name, value in os.environb.items()
        if name and name not in _NOT_INHERITED
    }
    # Inside a job, this thread count was the host's choice for that job rather than the user's.
    if env.get("OMP_NUM_THREADS", "") == os.environ.get("TYCOON_CPUS"):
        del env["OMP_NUM_THREADS"]
    return env
