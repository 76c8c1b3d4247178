"""The two ends of a job's life as pure translations: what to exec, and what its exit means."""

import math
import signal

import msgspec

from tycoon_core.messages.link import Payload, Terms
from tycoon_core.text import text_bytes
from tycoon_hostagent.keeper.protocol import Fate, Program
from tycoon_hostagent.state import Outcome

ATTEMPT = 1
"""Every job has one attempt: nothing is ever run again."""


def encode_program(terms: Terms, payload: Payload, unix_user: str) -> bytes:
    threads = b"%d" % math.ceil(terms.cpus)
    env = {b"OMP_NUM_THREADS": threads}
    env.update((name.encode(), text_bytes(value)) for name, value in payload.env.items())
    env.update(
        {b"TYCOON_JOB_ID": b"%d" % terms.id, b"TYCOON_ATTEMPT": b"%d" % ATTEMPT, b"TYCOON_CPUS": threads}
    )
    argv = [text_bytes(word) for word in terms.command]
    cwd = None if terms.cwd is None else text_bytes(terms.cwd)
    return msgspec.msgpack.encode(
        Program(terms.owner, unix_user, argv, payload.script, env, cwd, payload.umask)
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
