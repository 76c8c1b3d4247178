"""Slurm's accounting, as `sacct --parsable2` prints it. Each task of an array is a job; a step is not."""

import re
from datetime import UTC, datetime

from tycoon_core.errors import InvalidInput
from tycoon_core.units import parse_duration, parse_size
from tycoon_sim.model import Job
from tycoon_sim.traces import text
from tycoon_sim.traces.text import MAX_DURATION_S, MAX_MOMENT_S, Cells, Table
from tycoon_sim.traces.trace import MAX_CORES, MAX_GPUS, MAX_MEM_BYTES, Pool, Trace, Unusable, pooled

COMMAND = (
    "sacct --allusers --allocations --parsable2 --starttime now-90days "
    "--format JobID,User,Submit,Start,End,Elapsed,Timelimit,AllocTRES > jobs.txt"
)
_NEEDED = (
    "JobID or JobIDRaw",
    "User or UID",
    "Submit",
    "Start",
    "End or Elapsed or ElapsedRaw",
    "AllocTRES or AllocCPUS or NCPUS or ReqTRES or ReqCPUS",
)
COLUMNS = (*(name for names in _NEEDED for name in names.split(" or ")), "JobName", "State", "Timelimit")
_NO_VALUE = ("", "unknown", "none", "unlimited", "partition_limit", "invalid", "n/a", "(null)")
_UNFINISHED = ("running", "suspended")
_STEP = re.compile(r"(\d[\d_+]*)\.\w+")
_MEMORY = re.compile(r"([\d.]+)([kmgtp]?)([cn?]?)")


def read(table: Table, pool: Pool) -> Trace:
    if missing := table.missing(_NEEDED):
        raise InvalidInput(
            f"{table.file} has no column {'; no column '.join(missing)}.",
            f"Export it again with: {COMMAND}",
            code="bad_trace",
        )
    ids: set[str] = set()
    seen: set[object] = set()

    def parse(cells: Cells) -> tuple[float, Job] | None:
        job_id = _first(cells, "jobid", "jobidraw")
        if step := _STEP.fullmatch(job_id):
            if step[1] not in ids:
                raise Unusable("it is a step with no job above it", job_id)
            return None
        ids.add(job_id)
        start_s, job = _job(cells)
        if job_id:
            text.once(seen, (job_id, start_s))
        return start_s, job

    started, skipped = table.parse(parse)
    host, notes = pooled(pool, [*started.values()])
    jobs = {line: job for line, (_, job) in started.items()}
    return Trace(table.file, "Slurm accounting", [host], jobs, skipped, notes)


def _first(cells: Cells, *columns: str) -> str:
    """The first of these that has a value, in lower case."""
    return next((value for name in columns if (value := cells.get(name, "").lower()) not in _NO_VALUE), "")


def _job(cells: Cells) -> tuple[float, Job]:
    if not _first(cells, "start"):
        raise Unusable("the job never started")
    if _first(cells, "state") in _UNFINISHED or ("end" in cells and not _first(cells, "end")):
        raise Unusable("the job had not ended")
    submit_s, start_s = _moment(cells, "Submit"), _moment(cells, "Start")
    # Elapsed comes first: it leaves out suspensions, and a change of the clocks does not touch it.
    run_s = _duration(cells, "Elapsed", 1)
    if run_s is None:
        run_s = text.within(_moment(cells, "End") - start_s, "End less Start", MAX_DURATION_S, cells["end"])
    if not run_s:
        raise Unusable("the job has no run time")
    if not (user := cells.get("user") or cells.get("uid")):
        raise Unusable("the job has no user")
    limit_s = _duration(cells, "Timelimit", 60)
    cpus, mem_bytes, gpus = _size(cells)
    return start_s, Job(
        user, submit_s, run_s, cpus, max(limit_s, run_s) if limit_s else None, mem_bytes, gpus
    )


def _moment(cells: Cells, column: str) -> float:
    value = cells.get(column.lower(), "")
    if value.isdigit():
        return text.number(value, column, MAX_MOMENT_S, 100_000_000)
    try:
        moment = datetime.fromisoformat(value.upper())
    except ValueError:
        moment = None
    if moment is None or ":" not in value:
        raise Unusable(f"{column} is not a time like 2025-01-31T09:30:00", value)
    if not 1990 <= moment.year <= 2100:
        raise Unusable(f"{column} is not between 1990 and 2100", value)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _duration(cells: Cells, column: str, raw_unit_s: int) -> float | None:
    if raw := _first(cells, f"{column.lower()}raw"):
        return text.whole(raw, f"{column}Raw", MAX_DURATION_S // raw_unit_s) * raw_unit_s
    if not (value := _first(cells, column.lower())):
        return None
    try:
        seconds = parse_duration(f"0:{value}" if value.count(":") == 1 else value)
    except InvalidInput:
        raise Unusable(f"{column} is not a duration like 1-02:30:00", value) from None
    return text.within(seconds, f"{column} in seconds", MAX_DURATION_S, value)


def _size(cells: Cells) -> tuple[int, int, int]:
    """Cores, bytes and cards: what the job was given, or else what it asked for."""
    given, asked = _tres(cells, "alloctres"), _tres(cells, "reqtres")
    cpus_text = given.get("cpu") or _first(cells, "alloccpus", "ncpus", "reqcpus") or asked.get("cpu", "")
    cpus = text.whole(cpus_text, "the number of CPUs", MAX_CORES, 1)
    tres = given or asked
    # Slurm lists typed cards beside their total, and older versions without it.
    cards = [count for name, count in tres.items() if name.startswith("gres/gpu:")]
    gpus = sum(
        text.whole(count, "the number of GPUs", MAX_GPUS)
        for count in ([tres["gres/gpu"]] if "gres/gpu" in tres else cards)
    )
    memory = given.get("mem") or asked.get("mem") or _first(cells, "reqmem")
    nodes = tres.get("node") or _first(cells, "nnodes", "allocnodes", "reqnodes") or "1"
    return cpus, _mem_bytes(memory, cpus, nodes) if memory else 0, gpus


def _tres(cells: Cells, column: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in _first(cells, column).split(",") if part]
    if not all(equals for _, equals, _ in pairs):
        raise Unusable("a TRES is not a list like cpu=4,mem=8G", cells[column])
    return {name.strip(): amount.strip() for name, _, amount in pairs}


def _mem_bytes(value: str, cpus: int, nodes: str) -> int:
    """Slurm's unit is MiB unless it says otherwise. A last `c` means for each core, and `n` for each node."""
    unusable = Unusable("the memory is not a size like 8G or 4000Mc", value)
    if not (match := _MEMORY.fullmatch(value)):
        raise unusable
    amount, unit, each = match.groups()
    try:
        size = parse_size(f"{amount}t") << 10 if unit == "p" else parse_size(amount + (unit or "m"))
    except InvalidInput:
        raise unusable from None
    count = cpus if each == "c" else text.whole(nodes, "the number of nodes", MAX_CORES) if each == "n" else 1
    return int(text.within(size * count, "the memory in bytes", MAX_MEM_BYTES, value))
