"""The two ends of a job's life as translations: what to exec, and what its exit means."""

import math
import signal

import msgspec
from msgspec.structs import replace

from tycoon_core import each_line
from tycoon_core.messages.inputs import Window
from tycoon_core.messages.link import Assign, Payload
from tycoon_core.messages.terms import Terms
from tycoon_core.text import text_bytes
from tycoon_hostagent import logfile, ranks, slurm_names, uploads
from tycoon_hostagent.keeper.protocol import Fate, Launch, Program, Step
from tycoon_hostagent.parts import Parts
from tycoon_hostagent.slots import Slot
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


def log_path(terms: Terms) -> str:
    return logfile.log_path(terms.id, terms.task, terms.attempt)


def order(parts: Parts, assign: Assign, payload: Payload, slot: Slot, interface: str | None) -> Launch:
    terms, window = assign.terms, payload.window or Window()
    return Launch(
        terms.key,
        slot.place,
        log_path(terms),
        payload.script is not None,
        msgspec.msgpack.encode(_program(parts, assign, payload, slot, interface)),
        pausable=terms.gpu_mem_bytes is not None,
        max_log_bytes=parts.bounds.max_log_bytes,
        is_fed=terms.feed is not None,
        window=(window.rows, window.columns) if terms.feed == "pty" else None,
        follower_logs=[logfile.log_path(terms.id, each.task, each.attempt) for each in assign.followers],
    )


def _program(parts: Parts, assign: Assign, payload: Payload, slot: Slot, interface: str | None) -> Program:
    terms, host = assign.terms, parts.session.name.partition(":")[2]
    unix_user, argv = parts.host.members[terms.owner].unix_user, list(map(text_bytes, terms.command))

    def step(task: Terms, line: bytes | None) -> Step:
        own = marks(task) | (slurm_names.variables(task, host) if payload.slurm else {})
        has_files = payload.output or payload.error
        files = slurm_names.output_files(task, payload, host, unix_user) if has_files else []
        if line is None:
            return Step(None, own, files)
        return Step(each_line.with_line(argv, line), own | {each_line.VARIABLE: line}, files)

    first = step(terms, assign.line)
    program = Program(
        terms.owner,
        unix_user,
        first.argv or argv,
        payload.script,
        _shared_variables(parts, terms, payload, slot, interface),
        None if terms.cwd is None else text_bytes(terms.cwd),
        payload.umask,
        expendable=terms.mem_bytes is None,
        most_for_user=parts.process_cap.most_for_user,
        output_files=first.output_files,
        stdin=payload.stdin,
        helpers=slurm_names.helpers(payload),
        archive=uploads.archive_path(terms) if terms.upload_bytes else "",
    )
    if not assign.followers:
        program.env |= first.env
        return program
    program.own_env, program.census_file = first.env, parts.driver.census_file(slot.place.slot)
    program.witness_files = [*parts.driver.witness_files(slot.place.slot), slot.progress_path]
    program.followers = [
        step(replace(terms, task=each.task, attempt=each.attempt), each.line) for each in assign.followers
    ]
    return program


def _shared_variables(
    parts: Parts, terms: Terms, payload: Payload, slot: Slot, interface: str | None
) -> dict[bytes, bytes]:
    """The submitter's override the defaults, but not what Tycoon has to tell the job."""
    threads = b"%d" % math.ceil(terms.cpus)
    return {
        b"OMP_NUM_THREADS": threads,
        **ranks.defaults(terms, interface),
        **{name.encode(): text_bytes(value) for name, value in payload.env.items()},
        b"TYCOON_CPUS": threads,
        b"TYCOON_PROGRESS": slot.progress_path.encode(),
        **ranks.variables(terms),
        **parts.holdings.gpus.environment(terms.cards),
    }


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
