"""Traces read the same however they were saved, and what cannot be used is named."""

import gzip
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pytest

from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_sim import traces
from tycoon_sim.model import Host, Job
from tycoon_sim.traces import Pool, Trace, text
from tycoon_sim.workload import offered_load, prepare

GIB = 1 << 30
SACCT = """\
JobID|User|Submit|Start|End|Elapsed|Timelimit|AllocTRES
7|ana|2025-03-01T09:00:00|2025-03-01T09:00:10|2025-03-02T11:00:10|1-02:00:00|2-00:00:00|cpu=8,gres/gpu=1,mem=32G
7.batch||2025-03-01T09:00:10|2025-03-01T09:00:10|2025-03-02T11:00:10|1-02:00:00||cpu=8,mem=32G
8_1|bo|2025-03-01T10:00:00|2025-03-01T10:00:00|2025-03-01T10:30:05|30:05|00:30:00|cpu=2,mem=1024M
8_2|bo|2025-03-01T10:00:00|2025-03-01T10:30:05|2025-03-01T11:10:05|00:40:00|UNLIMITED|cpu=2,mem=1G
"""
PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time
a,4000,1024,2,1000,,0,510,10
b,2500,2048,1,250,T4,100,400,100
c,1000,0,0,0,,200,300,200
"""
NODES = "sn,cpu_milli,memory_mib,gpu,model\nn0,32000,4096,2,T4\n"


def swf_row(job: int, submit: object = 0, run: object = 10, cpus: object = 1, limit: object = -1) -> str:
    return f"{job} {submit} 0 {run} {cpus} -1 -1 {cpus} {limit} -1 1 3 1 -1 -1 -1 -1 -1\n"


SWF = "; MaxProcs: 16\n" + swf_row(1, 50, 100, 4, 600) + swf_row(2, 80, 90, 8, 60)
Read = Callable[..., Trace]


@pytest.fixture
def read(tmp_path: Path) -> Read:
    def read(content: str | bytes, name: str = "trace", pool: Pool | None = None) -> Trace:
        (tmp_path / "my_node_list.csv").write_text(NODES)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return traces.read(tmp_path / name, pool=pool)

    return read


def causes(trace: Trace) -> dict[str, list[int]]:
    return {skipped.cause: skipped.lines for skipped in trace.skipped}


def test_swf_is_one_host_with_limits_raised_to_run_times(read: Read) -> None:
    trace = read(SWF)
    assert [host.cores for host in trace.hosts] == [16]
    assert trace.jobs == {2: Job("user3", 50, 100, 4, 600), 3: Job("user3", 80, 90, 8, 90)}


def test_sacct_has_a_job_for_each_task_and_none_for_a_step(read: Read) -> None:
    trace = read(SACCT)
    assert [job._replace(submit_s=0) for job in trace.jobs.values()] == [
        Job("ana", 0, 26 * 3600, 8, 48 * 3600, 32 * GIB, 1),
        Job("bo", 0, 1805, 2, 1805, GIB),
        Job("bo", 0, 2400, 2, None, GIB),
    ]
    assert not trace.skipped


def test_pool_is_the_peak_unless_its_size_is_given(read: Read) -> None:
    assert read(SACCT).hosts == [Host("pool", 10, 33 * GIB, 1)]
    assert "--cores, --mem, --gpus" in read(SACCT).notes[0]
    sized = read(SACCT, pool=Pool(64, 100 * GIB, 4))
    assert (sized.hosts, sized.notes) == ([Host("pool", 64, 100 * GIB, 4)], [])


@pytest.mark.parametrize(
    ("columns", "cells", "size"),
    [
        ("NCPUS|ReqMem", "4|512Mc", (4, 2 * GIB, 0)),
        ("AllocCPUS|ReqMem|NNodes", "4|3Gn|2", (4, 6 * GIB, 0)),
        ("AllocCPUS|ReqMem", "4|0?", (4, 0, 0)),
        ("AllocTRES|ReqTRES", "|cpu=2,mem=1.50G,gres/gpu:a100=2,gres/gpu:t4=1", (2, 3 * GIB // 2, 3)),
        ("AllocTRES", "cpu=1,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G,mem=1024", (1, GIB, 2)),
    ],
)
def test_sacct_sizes_come_from_whichever_columns_there_are(
    read: Read, columns: str, cells: str, size: tuple[int, int, int]
) -> None:
    [job] = read(
        f"{columns}|End|Start|Submit|UID|JobIDRaw\n{cells}|1700000060|1700000000|1700000000|501|9\n"
    ).jobs.values()
    assert (job.cpus, job.mem_bytes, job.gpus, job.run_s) == (*size, 60)


def test_missing_sacct_column_is_named_with_the_command_to_run(read: Read) -> None:
    with pytest.raises(InvalidInput, match=r"no column Submit.*sacct .*--format JobID,User,Submit"):
        read(SACCT.replace("Submit", "Eligible"))


def test_pods_find_their_nodes_and_keep_their_fractions(read: Read) -> None:
    trace = read(PODS)
    assert trace.hosts == [Host("n0", 32, 4 * GIB, 2, "T4")]
    assert [*trace.jobs.values()] == [
        Job("", 0, 500, 4, None, GIB, 2),
        Job("", 100, 300, 2.5, None, 2 * GIB, 1, 0.25, frozenset(["T4"])),
        Job("", 200, 100, 1),
    ]


def test_pods_with_no_single_node_list_ask_for_one(read: Read, tmp_path: Path) -> None:
    (tmp_path / "other_node_list.csv").write_text(NODES)
    with pytest.raises(InvalidInput, match=r"several.*second path"):
        read(PODS)
    assert traces.read(tmp_path / "trace", tmp_path / "other_node_list.csv").jobs


SAVED: dict[str, Callable[[str, str], str]] = {
    "crlf and bom": lambda clean, _: "\ufeff" + clean.replace("\n", "\r\n"),
    "blank rows": lambda clean, separator: clean.replace("\n", f"\n\n{separator * 5}\n"),
    "tabs": lambda clean, separator: clean.replace(separator, "\t"),
    "semicolons": lambda clean, separator: clean.replace(separator, ";").replace(":;", ": "),
    "upper case": lambda clean, _: clean.upper(),
    "title": lambda clean, _: "Jobs of March, all users\n" + clean,
    "trailing separator": lambda clean, separator: clean.replace("\n", f"{separator}\n"),
    "header again": lambda clean, _: clean + clean.partition("\n")[0],
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("clean", "separator"), [(SACCT, "|"), (PODS, ","), (SWF, " ")], ids=range(3))
def test_files_as_people_save_them_read_like_clean_ones(
    read: Read, clean: str, separator: str, saved: str
) -> None:
    expected, trace = read(clean), read(SAVED[saved](clean, separator))
    assert [job._replace(user=job.user.lower()) for job in trace.jobs.values()] == [*expected.jobs.values()]
    assert (trace.hosts, trace.skipped) == (expected.hosts, [])


def test_gzip_is_read_and_a_damaged_one_refused(read: Read) -> None:
    packed = gzip.compress(SWF.encode())
    assert read(packed, "a.swf.gz").jobs == read(SWF).jobs
    with pytest.raises(InvalidInput, match="cannot be read"):
        read(packed[:-20], "a.swf.gz")


def test_unusable_swf_rows_are_named_with_their_lines(read: Read) -> None:
    bad = [swf_row(3, run=run) for run in ("nan", "inf", "1e30", "soon", -1)]
    trace = read(SWF + "".join(bad) + swf_row(1, 50) + "9 9 9\n")
    assert causes(trace) == {
        "the run time is not between -1 and 315,360,000": [4, 5, 6],
        "the run time is not a number": [7],
        "the job has no run time": [8],
        "it repeats an earlier row": [9],
        "it does not have 18 fields": [10],
    }
    assert len(trace.jobs) == 2


def test_unusable_sacct_rows_are_named_with_their_lines(read: Read) -> None:
    at = "2025-03-01T12:00:00"
    rows = [
        f"9_[1-5]|bo|{at}|Unknown|Unknown|00:00:00|01:00:00|",
        f"10|bo|{at}|{at}|Unknown|00:10:00|01:00:00|cpu=1",
        f"11|bo|01/03/2025 12:00|{at}|{at}|00:10:00|01:00:00|cpu=1",
        f"12|bo|{at}|{at}|{at}|00:10:00|01:00:00|cpu=1,mem=lots",
        f"13.0||{at}|{at}|{at}|00:10:00||cpu=1",
        f"14|bo|{at}",
    ]
    assert causes(read(SACCT + "\n".join(rows))) == {
        "the job never started": [6],
        "the job had not ended": [7],
        "Submit is not a time like 2025-01-31T09:30:00": [8],
        "the memory is not a size like 8G or 4000Mc": [9],
        "it is a step with no job above it": [10],
        "it does not have the header's 8 cells": [11],
    }


def test_totals_and_ambiguous_numbers_are_not_taken_for_pods(read: Read) -> None:
    trace = read(PODS + "d,12.000,1,0,0,,1,9,1\nTotal,7500,3072,3,1250,,300,1210,310\ne,1,1,0,0,,1,9,\n")
    assert [*causes(trace).values()] == [[5], [6], [7]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Dear diary\n", "no header"),
        (SACCT.encode("utf-16"), "not UTF-8"),
        (SWF.replace("16", "nan"), "MaxProcs"),
        (swf_row(1, run=0), r"no usable rows.*line 1.*no run time"),
        (NODES, "list of nodes"),
        (PODS.replace("gpu_milli", "other"), "no column gpu_milli"),
    ],
)
def test_what_is_no_trace_is_refused_with_its_cause(read: Read, content: str | bytes, cause: str) -> None:
    with pytest.raises(InvalidInput, match=cause):
        read(content)


@pytest.mark.parametrize("content", [b"\n" * (text.MAX_LINES + 1), b"x" * 200_000], ids=["lines", "line"])
def test_huge_files_are_refused_against_a_stated_limit(read: Read, content: bytes) -> None:
    with pytest.raises(TooLarge, match="0,000"):
        read(gzip.compress(content), "a.gz")


def test_load_scales_arrivals_and_nothing_else() -> None:
    trace = traces.generate(3, 500)
    plain, scaled = prepare(trace), prepare(trace, load=0.5)
    assert offered_load(scaled.hosts, scaled.jobs) == pytest.approx(0.5)
    assert scaled.jobs[0].submit_s == 0
    assert [job[2:] for job in scaled.jobs] == [job[2:] for job in plain.jobs]


def test_urgencies_follow_the_seed_and_their_odds() -> None:
    scenario = prepare(traces.generate(1, 5000))
    assert scenario.draw(1) == scenario.draw(1) != scenario.draw(2)
    counts = Counter(job.urgency for job in scenario.draw(1).jobs)
    assert counts == pytest.approx({"low": 2500, "normal": 1750, "high": 600, "critical": 150}, rel=0.2)


def test_shrinking_keeps_the_mix_and_names_what_no_longer_fits() -> None:
    hosts = [Host(f"n{at}", 8, GIB, 2 if at < 60 else 1 if at < 99 else 8) for at in range(100)]
    jobs = {line: Job("", line, 100, 1, gpus=8 if line == 5 else 1) for line in range(1, 21)}
    trace = Trace("pods", "", hosts, jobs)
    scenario = prepare(trace, hosts=5)
    assert Counter(host.gpus for host in scenario.hosts) == {2: 3, 1: 2}
    assert [(skipped.count, skipped.lines) for skipped in scenario.skipped] == [(1, [5])]
    assert all(job.user for job in scenario.draw(1).jobs)
    assert any("no users" in note for note in scenario.notes)
    assert sum(host.gpus for host in prepare(trace).hosts) < 20
