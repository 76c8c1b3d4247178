"""The two ends of a job's life as pure translations: what to exec, and what its exit means."""

import math
import signal

import msgspec

from tycoon_core import each_line
from tycoon_core.messages.inputs import Window
from tycoon_core.messages.link import Payload, Terms
from tycoon_core.text import text_bytes
from tycoon_hostagent import logfile, slurm_names, uploads
from tycoon_hostagent.keeper.protocol import Fate, Launch, Prepare, Program
from tycoon_hostagent.state import Outcome

OLD_KEEPER = (
    "Until the jobs from before its upgrade have ended, this host cannot give a job standard input "
    "(see --no-stdin), a terminal, an upload, output files or srun."
)


def marks(terms: Terms) -> dict[bytes, bytes]:
    """The variables that tell this attempt's processes from any other's."""
    numbers = {b"TYCOON_JOB_ID": terms.id, b"TYCOON_TASK_ID": terms.task, b"TYCOON_ATTEMPT": terms.attempt}
    return {name: b"%d" % number for name, number in numbers.items() if number is not None}


def least_edition(terms: Terms, payload: Payload) -> int:
    """Of a keeper that can run the job."""
    has_files = payload.output or payload.error or slurm_names.helpers(payload)
    return int(bool(terms.feed or terms.upload_bytes or payload.stdin or has_files))


def encode_program(
    terms: Terms,
    payload: Payload,
    line: bytes | None,
    host: str,
    unix_user: str,
    given: dict[bytes, bytes],
    defaults: dict[bytes, bytes],
    most_for_user: int = 0,
) -> bytes:
    """The submitter's variables override `defaults`, and `given` overrides those."""
    threads = b"%d" % math.ceil(terms.cpus)
    env = {b"OMP_NUM_THREADS": threads, **defaults}
    env.update((name.encode(), text_bytes(value)) for name, value in payload.env.items())
    env |= {b"TYCOON_CPUS": threads, **given, **marks(terms)}
    if payload.slurm:
        env |= slurm_names.variables(terms, host)
    has_files = payload.output or payload.error
    argv = [text_bytes(word) for word in terms.command]
    if line is not None:
        env[each_line.VARIABLE], argv = line, each_line.with_line(argv, line)
    cwd = None if terms.cwd is None else text_bytes(terms.cwd)
    return msgspec.msgpack.encode(
        Program(
            terms.owner,
            unix_user,
            argv,
            payload.script,
            env,
            cwd,
            payload.umask,
            expendable=terms.mem_bytes is None,
            most_for_user=most_for_user,
            output_files=slurm_names.output_files(terms, payload, host, unix_user) if has_files else [],
            stdin=payload.stdin,
            helpers=slurm_names.helpers(payload),
            archive=uploads.archive_path(terms) if terms.upload_bytes else "",
        )
    )


def log_path(terms: Terms) -> str:
    return logfile.log_path(terms.id, terms.task, terms.attempt)


def order(terms: Terms, payload: Payload, place: Prepare, program: bytes, max_log_bytes: int) -> Launch:
    window = payload.window or Window()
    return Launch(
        terms.key,
        place,
        log_path(terms),
        payload.script is not None,
        program,
        pausable=terms.gpu_mem_bytes is not None,
        max_log_bytes=max_log_bytes,
        is_fed=terms.feed is not None,
        window=(window.rows, window.columns) if terms.feed == "pty" else None,
    )


def judge(fate: Fate | None, stop: Outcome | None) -> tuple[Outcome, int | None]:
    """How the job ended, and its exit code as a shell would give it."""
    if fate and fate.failure:
        return Outcome("failed", "launch_failed", fate.failure.detail), None
    if fate is None or fate.exit is None:
        return stop or Outcome(
            "failed", "host_lost", "The host rebooted, or its job keeper was killed."
        ), None
    code = fate.exit.code
    if stop:
        outcome = stop
    elif code < 0:
        outcome = Outcome("failed", "signal", f"It was killed by signal {-code} ({signal.strsignal(-code)}).")
    elif code:
        outcome = Outcome("failed", "exit_code", f"It exited with code {code}.")
    else:
        outcome = Outcome("succeeded", None, None)
    return outcome, 128 - code if code < 0 else code
