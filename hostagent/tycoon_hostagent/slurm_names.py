"""An attempt as Slurm would name it: the variables that its scripts read, and the files for its output."""

from importlib import resources

from tycoon_core import file_patterns
from tycoon_core.messages.link import Payload
from tycoon_core.messages.terms import Terms
from tycoon_core.text import text_bytes
from tycoon_hostagent.keeper.protocol import OutputFile

_TASK_DIGITS = 8
_NO_TASK = 4294967294
"""What Slurm writes for %a outside an array."""


def helpers(payload: Payload) -> dict[bytes, bytes]:
    """The programs that its script needs on its PATH."""
    if not (payload.slurm and b"srun" in (payload.script or b"")):
        return {}
    return {b"srun": resources.files("tycoon_hostagent").joinpath("srun.sh").read_bytes()}


def _numbers(terms: Terms) -> tuple[int, int | None, int]:
    """The job's id, the array's task and the rank. Scripts count on each task having a job id of its own."""
    if terms.rendezvous or terms.task is None:
        return terms.id, None, terms.task or 0
    return int(f"{terms.id}{terms.task:0{_TASK_DIGITS}}"), terms.task, 0


def variables(terms: Terms, host: str) -> dict[bytes, bytes]:
    """Those that only the host knows. The rest come with the job."""
    job, task, rank = _numbers(terms)
    hosts = terms.rendezvous.hosts if terms.rendezvous else [host]
    named = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), job),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID"), rank),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), len(hosts)),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(hosts)),
        "SLURM_JOB_NAME": terms.name.replace("\0", ""),
        "SLURM_LOCALID": 0,
        "SLURM_SUBMIT_DIR": terms.cwd if terms.upload_bytes else None,
        "SLURMD_NODENAME": host,
        "SLURM_ARRAY_JOB_ID": None if task is None else terms.id,
        "SLURM_ARRAY_TASK_ID": task,
        "SLURM_RESTART_COUNT": terms.attempt - 1 or None,
        "SLURM_GPUS_ON_NODE": terms.gpus or None,
        "SLURM_MEM_PER_NODE": terms.mem_bytes and terms.mem_bytes >> 20,
    }
    return {name.encode(): str(value).encode() for name, value in named.items() if value is not None}


def output_files(terms: Terms, payload: Payload, host: str, unix_user: str) -> list[OutputFile]:
    """Only an attempt that has a file to itself empties it, so no task wipes out another's lines."""
    job, task, rank = _numbers(terms)
    values: dict[str, int | str] = {
        **dict.fromkeys("jJ", job),
        **dict.fromkeys("nt", rank),
        "A": terms.id,
        "a": _NO_TASK if task is None else task,
        "N": host,
        "u": unix_user,
        "x": terms.name.replace("\0", ""),
    }
    telling = "ntN" if terms.rendezvous else "ajJ"
    streams: dict[str, list[int]] = {}
    for stream, pattern in enumerate((payload.output, payload.error or payload.output), 1):
        if pattern:
            streams.setdefault(text_bytes(pattern).decode(errors="surrogateescape"), []).append(stream)
    return [
        OutputFile(
            file_patterns.expand(pattern, values).encode(errors="surrogateescape"),
            descriptors,
            is_emptied=not payload.append
            and terms.attempt == 1
            and (terms.task is None or not file_patterns.letters_in(pattern).isdisjoint(telling)),
        )
        for pattern, descriptors in streams.items()
    ]
