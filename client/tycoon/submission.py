"""Turns the options that a user passes into a JobSpec, or into the part of one that a call needs."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Protocol, TypedDict

import msgspec

from tycoon import inheritance
from tycoon.amounts import Duration, Moment, moment, plain, seconds, size_bytes
from tycoon.lines import read_lines
from tycoon.requests import make_node
from tycoon.scripts import read_script
from tycoon_core.errors import InvalidInput
from tycoon_core.market import Urgency
from tycoon_core.messages.inputs import Window
from tycoon_core.messages.specs import BidRequest, JobSpec, Needs, Wants, check_urgency
from tycoon_core.ranges import MAX_PIECES, format_ids
from tycoon_core.requests import Node
from tycoon_core.selectors import parse_selector
from tycoon_core.text import OsText, pack_text, printable, text_bytes

Word = str | bytes | os.PathLike[str]
Stdin = bytes | Literal["pipe", "withheld"] | None

_CARD_MASK = "CUDA_VISIBLE_DEVICES"
_Table = dict[str, tuple[str, Callable[[Any], object]]]
"""For each option, the field that it sets and what converts its value."""


class HasId(Protocol):
    @property
    def id(self) -> int: ...


class Size(TypedDict, total=False):
    cpus: float
    mem: int | str | None
    time: Duration | None
    bid: float | None
    require: str | Iterable[str] | None
    prefer: str | Iterable[str] | Mapping[str, int] | None
    tolerate: str | Iterable[str] | None
    array: str | Iterable[int] | None
    throttle: int | None
    gpus: int
    gpu_mem: int | str | None
    nodes: int
    preemptible: bool
    team: str | None


class Aim(TypedDict, total=False):
    deadline: Moment | None
    share: float | None
    max_price: float | None


class Asked(Size, total=False):
    """What a quote takes."""

    request: Mapping[str, Any] | None
    on: Mapping[str, Duration] | Iterable[tuple[str, Duration]] | None
    same: str | None
    spread: str | None
    deadline: Moment | None
    fade: Duration | None


class Options(Asked, Aim, total=False):
    """See the library's documentation for each."""

    urgency: str | None
    budget: float | None
    name: str | None
    cwd: Word | None
    env: Mapping[str, Word] | None
    inherit_env: bool
    script: Word | None
    idempotency_key: str | None
    each_line: Word | Iterable[Word] | None
    max_failures: int | None
    retries: int
    after: int | str | HasId | Iterable[int | str | HasId] | None
    output: Word | None
    error: Word | None
    append: bool
    sbatch: bool
    stdin: Stdin | Callable[[bool], Stdin]
    """A function chooses once it is known whether the job runs once."""
    pty: bool | tuple[int, int] | None
    upload: bool


def check_options(options: Mapping[str, object], known: type[Size] | type[Aim]) -> None:
    if not options.keys() <= (names := known.__annotations__.keys()):
        unknown, choices = min(options.keys() - names), ", ".join(sorted(names))
        raise TypeError(f"unknown option {unknown!r}; the options are {choices}")


def make_needs(size: Size) -> Needs:
    return Needs(**_fields(size, _OF_NEEDS))


def make_wants(asked: Asked) -> Wants:
    return Wants(**_fields(asked, _OF_WANTS), request=_request(asked))


def _fields(options: Mapping[str, Any], table: _Table) -> dict[str, Any]:
    """Only the options that were given take any time."""
    fields = {}
    for option, value in options.items():
        if value is not None and option in table:
            field, convert = table[option]
            fields[field] = convert(value)
    return fields


def _request(asked: Asked) -> Node | None:
    request, on = asked.get("request"), asked.get("on")
    if request is not None and on:
        raise InvalidInput("Give either a request or --on, not both.")
    if on:
        pairs = on.items() if isinstance(on, Mapping) else on
        request = {"one_of": [_alternative(*pair) for pair in pairs]}
    node = None if request is None else make_node(request)
    if (same := asked.get("same")) or (asked.get("fade") is not None and node is None):
        if node and node.same:
            raise InvalidInput("Give `same` either in the request or beside it, not both.")
        node = msgspec.structs.replace(node or make_node({}), same=same or "")
    return node


def _alternative(selector: str, time: Duration) -> dict[str, object]:
    """Checked here, since a refusal should not name a place in a tree that its user never wrote."""
    parse_selector(selector)
    return {"require": selector, "time": seconds(time)}


def _preemptible(answer: object) -> bool:
    if (answer := plain(answer)) not in (True, False):
        raise InvalidInput(f"preemptible must be True or False, not {answer!r}.")
    return bool(answer)


def _joined(parts: str | Iterable[str], separator: str = ",") -> str:
    return parts if isinstance(parts, str) else separator.join(parts or ())


def _preferences(prefer: str | Iterable[str] | Mapping[str, int]) -> str:
    if isinstance(prefer, Mapping):
        prefer = [f"{weight}:{selector}" for selector, weight in prefer.items()]
    return _joined(prefer, ";")


def _array(ids: str | Iterable[int]) -> str:
    if isinstance(ids, str):
        return ids
    if not isinstance(ids, Iterable):
        raise InvalidInput(
            f"array={ids!r} could be one task or that many.", f"Write range({ids!r}) or [{ids!r}]."
        )
    if isinstance(ids, range) and ids and ids.step > 0:
        return f"{ids[0]}-{ids[-1]}" + f":{ids.step}" * (ids.step > 1)
    if not (text := format_ids(map(plain, ids), MAX_PIECES + 1)):
        raise InvalidInput("The array has no task.")
    return text


def _lines(source: Word | Iterable[Word]) -> OsText:
    if isinstance(source, str | bytes | os.PathLike):
        return pack_text(read_lines(source))
    lines = [text_bytes(_text(line)).strip() for line in source]
    if bad := next((at for at, line in enumerate(lines, 1) if not line or b"\n" in line), None):
        raise InvalidInput(f"Item {bad} of each_line is blank or has a line break, so it is not one line.")
    return pack_text(b"\n".join(lines))


def _dependencies(after: int | str | HasId | Iterable[int | str | HasId]) -> list[int | str]:
    items = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
    return [item if isinstance(item, str) else str(getattr(item, "id", item)) for item in items]


def make_bid_request(bid: float | str | None, budget: float | None, aim: Aim) -> BidRequest:
    options = {"urgency" if isinstance(bid, str) else "bid": bid, "budget": budget, **aim}
    return BidRequest(**_fields(options, _OF_SPEC))


def make_spec(command: Sequence[Word], options: Options) -> JobSpec:
    if isinstance(command, str | bytes):
        raise InvalidInput(
            "The command must be a list of arguments, not one string.",
            'For shell syntax use ["sh", "-c", ...].',
        )
    script, is_for_slurm = options.get("script"), False
    text = None if script is None else read_script(script)
    if text and options.get("sbatch", True) and (b"SLURM_" in text or b"#SBATCH" in text.upper()):
        from tycoon import sbatch  # Most jobs do without.

        text, options, is_for_slurm = sbatch.apply(text, options)
    cwd, is_uploaded = inheritance.working_folder(options.get("cwd")), options.get("upload")
    env = _variables(options)
    if script and text and text.startswith(b"#!") and b"python" in text.partition(b"\n")[0]:
        _add_module_folder(env, script, cwd if is_uploaded else None)
    spec = JobSpec(
        **_fields(options, _OF_SPEC),
        request=_request(options),
        command=list(map(_text, command if script is None else (script, *command))),
        script=text,
        cwd=None if is_uploaded else pack_text(cwd),
        env=env,
        umask=inheritance.umask(),
        slurm=is_for_slurm,
    )
    if is_uploaded:
        from tycoon.packing import pack  # Slow to import.

        spec.upload = pack(os.fsdecode(cwd))
    if is_uploaded or "stdin" in options or "pty" in options:
        _add_input(spec, options)
        spec.check_inputs()
    return spec


def _variables(options: Options) -> dict[str, OsText]:
    env = inheritance.variables() if options.get("inherit_env", True) else {}
    if options.get("pty"):
        env.setdefault("TERM", _text(os.environ.get("TERM", "xterm")))
    if given := options.get("env"):
        # A copy of this process's whole environment makes no choice of cards.
        is_copy = given.keys() >= os.environ.keys() and given.get(_CARD_MASK) == os.environ.get(_CARD_MASK)
        if _CARD_MASK in given and not is_copy:
            raise InvalidInput(
                f"{_CARD_MASK} cannot be set: the host sets it to the cards that the job is given.",
                "Leave it out, and ask for cards with --gpus N or --gpu-mem SIZE.",
            )
        env |= {name: _text(value) for name, value in given.items()}
    return env


def _add_module_folder(env: dict[str, OsText], script: Word, uploaded: bytes | None) -> None:
    """A copy of the script is what runs, and Python would look for its modules beside that."""
    folder = os.path.dirname(os.path.realpath(os.fsencode(script)))
    if uploaded and not (inner := os.path.relpath(folder, os.path.realpath(uploaded))).startswith(b".."):
        folder = inner
    env["PYTHONPATH"] = pack_text(b":".join(filter(None, (folder, text_bytes(env.get("PYTHONPATH", ""))))))


def _add_input(spec: JobSpec, options: Options) -> None:
    stdin, pty = options.get("stdin"), options.get("pty")
    if callable(stdin):
        stdin = stdin(spec.runs_once)
    if isinstance(stdin, bytes | bytearray | memoryview):
        spec.stdin = bytes(stdin)
    elif stdin in ("pipe", "withheld", None):
        spec.feed = stdin
    else:
        raise InvalidInput(f'stdin takes bytes or "pipe", not {stdin!r:.60}.', "Encode a text first.")
    if pty:
        spec.feed, spec.window = "pty", Window(*pty) if isinstance(pty, tuple | list) else Window()


def _urgency(text: str) -> Urgency:
    return check_urgency(text.strip().lower())


def _text(word: Word) -> OsText:
    if type(word) is str and word.isascii():
        return word
    if not isinstance(word, str | bytes | os.PathLike):
        raise InvalidInput(f"Arguments and variables must be strings, bytes or paths, not {word!r}.")
    return pack_text(os.fsencode(word))


def _name(name: str) -> str:
    return name if isinstance(text := _text(name), str) else printable(text)


def _as_given(value: object) -> object:
    return value


_OF_NEEDS: _Table = {
    **{name: (name, plain) for name in ("cpus", "bid", "throttle", "gpus", "nodes")},
    "mem": ("mem_bytes", partial(size_bytes, "mem")),
    "gpu_mem": ("gpu_mem_bytes", partial(size_bytes, "gpu_mem")),
    "time": ("time_s", seconds),
    "require": ("require", _joined),
    "prefer": ("prefer", _preferences),
    "tolerate": ("tolerate", _joined),
    "array": ("array", _array),
    "preemptible": ("preemptible", _preemptible),
    "team": ("team", _as_given),
}
_OF_WANTS: _Table = _OF_NEEDS | {
    "deadline": ("deadline", moment),
    "fade": ("fade_s", seconds),
    "spread": ("spread", _as_given),
}
_OF_SPEC: _Table = _OF_WANTS | {
    **{name: (name, plain) for name in ("budget", "share", "max_price", "max_failures", "retries")},
    "name": ("name", _name),
    "urgency": ("urgency", _urgency),
    "each_line": ("lines", _lines),
    "after": ("after", _dependencies),
    "output": ("output", _text),
    "error": ("error", _text),
    "append": ("append", bool),
}
