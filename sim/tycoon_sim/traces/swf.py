"""The Standard Workload Format: 18 numbers for each job, with -1 for unknown, under `;` comments."""

import re
from collections.abc import Sequence
from itertools import dropwhile, islice

from tycoon_core.errors import InvalidInput
from tycoon_sim.model import Job
from tycoon_sim.traces import text
from tycoon_sim.traces.text import MAX_DURATION_S, MAX_MOMENT_S, Line
from tycoon_sim.traces.trace import MAX_CORES, Pool, Trace, Unusable, pooled, sift

_FIELDS = 18
_FIELD = re.compile(r'[^\s,;|"]+')
_COMMENT = re.compile(r'[\s"]*[;#]')
_STARTS_WITH_NUMBER = re.compile(r'[\s"]*-?\d')
_PARTS_OF_A_JOB = ("2", "3", "4")


def _rows(lines: Sequence[Line]) -> list[Line]:
    """Words above the first job are a title."""
    rows = (line for line in lines if not _COMMENT.match(line[1]))
    return list(dropwhile(lambda line: not _STARTS_WITH_NUMBER.match(line[1]), rows))


def recognises(lines: Sequence[Line]) -> bool:
    return any(
        len(fields := _FIELD.findall(line)) == _FIELDS and all(map(_STARTS_WITH_NUMBER.match, fields[:5]))
        for _, line in islice(_rows(lines), text.HEAD_LINES)
    )


def read(file: str, lines: Sequence[Line], pool: Pool) -> Trace:
    seen: set[object] = set()

    def parse(line: str) -> tuple[float, Job]:
        fields = _FIELD.findall(line)
        if len(fields) != _FIELDS:
            raise Unusable(f"it does not have {_FIELDS} fields", line.strip())
        if fields[10] in _PARTS_OF_A_JOB:
            raise Unusable("it is one stretch of a job that has a row of its own")
        submit_s = text.number(fields[1], "the submit time", MAX_MOMENT_S)
        wait_s = text.number(fields[2], "the wait time", MAX_DURATION_S, -MAX_DURATION_S)
        run_s = text.number(fields[3], "the run time", MAX_DURATION_S, -1)
        given, asked = (text.number(fields[at], "the number of processors", MAX_CORES, -1) for at in (4, 7))
        limit_s = text.number(fields[8], "the requested time", MAX_MOMENT_S, -1)
        if run_s <= 0:
            raise Unusable("the job has no run time")
        if (cpus := given if given >= 1 else asked) < 1:
            raise Unusable("the job has no processors")
        text.once(seen, (fields[0], submit_s))
        user = "" if fields[11] == "-1" else f"user{fields[11]}"
        job = Job(user, submit_s, run_s, cpus, max(limit_s, run_s) if limit_s > 0 else None)
        return submit_s + max(0, wait_s), job

    started, skipped = sift(file, _rows(lines), parse)
    host, notes = pooled(pool._replace(cores=pool.cores or _stated_cores(file, lines)), [*started.values()])
    jobs = {line: job for line, (_, job) in started.items()}
    return Trace(file, "Standard Workload Format", [host], jobs, skipped, notes)


def _stated_cores(file: str, lines: Sequence[Line]) -> int | None:
    for number, line in lines:
        if stated := re.match(r'[\s";#]+MaxProcs\s*:\s*([^\s;"]*[^\s;",])', line, re.IGNORECASE):
            try:
                return text.whole(stated[1], "MaxProcs", MAX_CORES, 1)
            except Unusable as error:
                raise InvalidInput(
                    f"On line {number} of {file}, {error.cause}: {error.value!r}.",
                    "Give the number of cores with --cores.",
                    code="bad_trace",
                ) from None
    return None
