"""Turns what a user passes, and the process they pass it from, into a JobSpec."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

import msgspec

from tycoon.amounts import Duration, Moment, moment, plain, seconds, size_bytes
from tycoon.lines import read_lines
from tycoon.requests import make_node
from tycoon.scripts import read_script
from tycoon_core.errors import InvalidInput
from tycoon_core.market import Urgency
from tycoon_core.messages.inputs import Window
from tycoon_core.messages.specs import BidRequest, JobSpec, Needs, Wants, check_urgency
from tycoon_core.ranges import MAX_PIECES, format_ids
from tycoon_core.selectors import parse_selector
from tycoon_core.text import OsText, pack_text, printable, text_bytes

Word = str | bytes | os.PathLike[str]
Stdin = bytes | Literal["pipe", "withheld"] | None

_CARD_MASK = "CUDA_VISIBLE_DEVICES"
_NOT_INHERITED = frozenset(
    # The host sets these for the user that the job runs as, and for the job itself.
    b"HOME USER LOGNAME PWD OLDPWD TYCOON_JOB_ID TYCOON_TASK_ID TYCOON_ATTEMPT TYCOON_CPUS TYCOON_LINE "
    b"TYCOON_PROGRESS TYCOON_RANK TYCOON_NODES TYCOON_HOSTS".split()
)
_OF_A_RANK = (b"MASTER_ADDR", b"MASTER_PORT", b"NODE_RANK", b"PET_", b"GLOO_SOCKET_IFNAME")
_UMASK_LOCK = threading.Lock()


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
    if unknown := options.keys() - known.__annotations__:
        choices = ", ".join(sorted(known.__annotations__))
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {choices}")


def make_needs(size: Size) -> Needs:
    limit, prefer = size.get("time"), size.get("prefer")
    if isinstance(prefer, Mapping):
        prefer = [f"{weight}:{selector}" for selector, weight in prefer.items()]
    return Needs(
        cpus=plain(size.get("cpus", 1)),
        mem_bytes=size_bytes("mem", size.get("mem")),
        time_s=None if limit is None else seconds(limit),
        bid=plain(size.get("bid")),
        require=_joined(size.get("require"), ","),
        prefer=_joined(prefer, ";"),
        tolerate=_joined(size.get("tolerate"), ","),
        array=_array(size.get("array")),
        throttle=plain(size.get("throttle")),
        gpus=plain(size.get("gpus", 0)),
        gpu_mem_bytes=size_bytes("gpu_mem", size.get("gpu_mem")),
        nodes=plain(size.get("nodes", 1)),
        preemptible=_preemptible(plain(size.get("preemptible"))),
        team=size.get("team"),
    )


def make_wants(asked: Asked) -> Wants:
    request, on, fade = asked.get("request"), asked.get("on"), asked.get("fade")
    if request is not None and on:
        raise InvalidInput("Give either a request or --on, not both.")
    if on:
        pairs = on.items() if isinstance(on, Mapping) else on
        request = {"one_of": [_alternative(*pair) for pair in pairs]}
    node = None if request is None else make_node(request)
    if (same := asked.get("same")) or (fade is not None and node is None):
        if node and node.same:
            raise InvalidInput("Give `same` either in the request or beside it, not both.")
        node = msgspec.structs.replace(node or make_node({}), same=same or "")
    return Wants(
        **msgspec.structs.asdict(make_needs(asked)),
        request=node,
        deadline=moment(asked.get("deadline")),
        fade_s=None if fade is None else seconds(fade),
        spread=asked.get("spread") or "",
    )


def _alternative(selector: str, time: Duration) -> dict[str, object]:
    """Checked here, since a refusal should not name a place in a tree that its user never wrote."""
    parse_selector(selector)
    return {"require": selector, "time": seconds(time)}


def _preemptible(answer: object) -> bool:
    if answer not in (True, False, None):
        raise InvalidInput(f"preemptible must be True or False, not {answer!r}.")
    return bool(answer)


def _joined(parts: str | Iterable[str] | None, separator: str) -> str:
    return parts if isinstance(parts, str) else separator.join(parts or ())


def _array(ids: str | Iterable[int] | None) -> str | None:
    if ids is None or isinstance(ids, str):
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


def _lines(source: Word | Iterable[Word] | None) -> OsText | None:
    if source is None:
        return None
    if isinstance(source, str | bytes | os.PathLike):
        return pack_text(read_lines(source))
    lines = [text_bytes(_text(line)).strip() for line in source]
    if bad := next((at for at, line in enumerate(lines, 1) if not line or b"\n" in line), None):
        raise InvalidInput(f"Item {bad} of each_line is blank or has a line break, so it is not one line.")
    return pack_text(b"\n".join(lines))


def _dependencies(after: int | str | HasId | Iterable[int | str | HasId] | None) -> list[int | str]:
    if after is None:
        return []
    items = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
    return [item if isinstance(item, str) else str(getattr(item, "id", item)) for item in items]


def make_bid_request(bid: float | str | None, budget: float | None, aim: Aim) -> BidRequest:
    return BidRequest(
        bid=None if isinstance(bid, str) else plain(bid),
        urgency=_urgency(bid) if isinstance(bid, str) else None,
        budget=plain(budget),
        deadline=moment(aim.get("deadline")),
        share=plain(aim.get("share")),
        max_price=plain(aim.get("max_price")),
    )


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
    wants, name, urgency = make_wants(options), options.get("name"), options.get("urgency")
    env = _inherited_env() if options.get("inherit_env", True) else {}
    if options.get("pty"):
        env.setdefault("TERM", _text(os.environ.get("TERM", "xterm")))
    env.update(_given_env(options.get("env") or {}))
    cwd, is_uploaded = _working_folder(options.get("cwd")), options.get("upload")
    if script and text and text.startswith(b"#!") and b"python" in text.partition(b"\n")[0]:
        # A copy is what runs, and Python would look for the script's modules beside that.
        folder = os.path.dirname(os.path.realpath(os.fsencode(script)))
        if is_uploaded and not (
            inner := os.path.relpath(folder, os.path.realpath(text_bytes(cwd)))
        ).startswith(b".."):
            folder = inner
        env["PYTHONPATH"] = pack_text(
            b":".join(filter(None, (folder, text_bytes(env.get("PYTHONPATH", "")))))
        )
    spec = JobSpec(
        command=[_text(word) for word in (command if script is None else (script, *command))],
        script=text,
        name=name if name is None or isinstance(_text(name), str) else printable(_text(name)),
        cwd=None if is_uploaded else cwd,
        env=env,
        umask=_umask(),
        **msgspec.structs.asdict(wants),
        urgency=None if urgency is None else _urgency(urgency),
        budget=plain(options.get("budget")),
        share=plain(options.get("share")),
        max_price=plain(options.get("max_price")),
        lines=_lines(options.get("each_line")),
        max_failures=plain(options.get("max_failures")),
        retries=plain(options.get("retries", 0)),
        after=_dependencies(options.get("after")),
        output=_optional_text(options.get("output")),
        error=_optional_text(options.get("error")),
        append=bool(options.get("append")),
        slurm=is_for_slurm,
    )
    if is_uploaded:
        from tycoon.packing import pack  # Slow to import.

        spec.upload = pack(os.fsdecode(text_bytes(cwd)))
    _add_input(spec, options)
    spec.check_inputs()
    return spec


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
    if not isinstance(word, str | bytes | os.PathLike):
        raise InvalidInput(f"Arguments and variables must be strings, bytes or paths, not {word!r}.")
    return pack_text(os.fsencode(word))


def _optional_text(word: Word | None) -> OsText | None:
    return None if word is None else _text(word)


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


def _given_env(env: Mapping[str, Word]) -> dict[str, OsText]:
    # A copy of this process's whole environment makes no choice of cards.
    is_copy = env.keys() >= os.environ.keys() and env.get(_CARD_MASK) == os.environ.get(_CARD_MASK)
    if _CARD_MASK in env and not is_copy:
        raise InvalidInput(
            f"{_CARD_MASK} cannot be set: the host sets it to the cards that the job is given.",
            "Leave it out, and ask for cards with --gpus N or --gpu-mem SIZE.",
        )
    return {key: _text(value) for key, value in env.items()}


def _inherited_env() -> dict[str, OsText]:
    of_this_job = _OF_A_RANK * ("TYCOON_RANK" in os.environ) + (b"SLURM",) * ("TYCOON_JOB_ID" in os.environ)
    env = {
        name.decode(errors="replace"): pack_text(value)
        for name, value in os.environb.items()
        if name and name not in _NOT_INHERITED and not name.startswith(of_this_job)
    }
    # Inside a job, this thread count was the host's choice for that job rather than the user's.
    if env.get("OMP_NUM_THREADS", "") == os.environ.get("TYCOON_CPUS"):
        del env["OMP_NUM_THREADS"]
    return env
