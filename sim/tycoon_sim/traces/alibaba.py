"""Alibaba's cluster-trace-gpu-v2023: a list of pods and a list of nodes. It names no users and no limits."""

from collections.abc import Sequence
from pathlib import Path

from tycoon_core.errors import InvalidInput
from tycoon_sim.model import Host, Job
from tycoon_sim.traces import text
from tycoon_sim.traces.text import MAX_MOMENT_S, Cells, Table
from tycoon_sim.traces.trace import MAX_CORES, MAX_GPUS, MAX_MEM_BYTES, Trace, Unusable

POD_COLUMNS = (
    "cpu_milli",
    "memory_mib",
    "num_gpu",
    "gpu_milli",
    "creation_time",
    "deletion_time",
    "scheduled_time",
)
NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
_MOST_NODE_GPUS = 1024
_LEAST_CPU_MILLI = 10
"""A pod that requests no CPU still needs some to run."""
_NO_VALUE = ("", "nan", "na", "n/a", "null", "none")


def read(path: Path, pods: Table, nodes_path: Path | None) -> Trace:
    if not pods.missing(NODE_COLUMNS):
        raise InvalidInput(f"{path} is a list of nodes.", "Name the list of pods first.", code="bad_trace")
    _require(pods, POD_COLUMNS)
    nodes_path = nodes_path or _nodes_beside(path)
    nodes = text.find_table(nodes_path.name, text.read_lines(nodes_path), NODE_COLUMNS)
    if nodes is None:
        raise InvalidInput(
            f"{nodes_path} is not a list of nodes.",
            f"It needs the columns {', '.join(NODE_COLUMNS)}.",
            code="bad_trace",
        )
    _require(nodes, NODE_COLUMNS)
    seen: set[object] = set()
    hosts, bad_nodes = nodes.parse(lambda cells: _node(cells, seen))
    jobs, bad_pods = pods.parse(lambda cells: _pod(cells, seen))
    return Trace(pods.file, "Alibaba GPU trace", [*hosts.values()], jobs, [*bad_pods, *bad_nodes])


def _require(table: Table, columns: Sequence[str]) -> None:
    if missing := table.missing(columns):
        raise InvalidInput(f"{table.file} has no column {', '.join(missing)}.", code="bad_trace")


def _nodes_beside(pods: Path) -> Path:
    found = sorted(path for path in pods.parent.iterdir() if "nodelist" in text.key(path.name))
    if len(found) != 1:
        seen = f"several: {', '.join(path.name for path in found[:5])}" if found else "none"
        raise InvalidInput(
            f"{pods} needs one *node_list* file beside it, and there are {seen}.",
            "Name it as the second path: tycoon simulate PODS NODES",
            code="bad_trace",
        )
    return found[0]


def _mem_bytes(cells: Cells) -> int:
    return text.whole(cells["memorymib"], "memory_mib", MAX_MEM_BYTES >> 20) << 20


def _node(cells: Cells, seen: set[object]) -> Host:
    cores = text.whole(cells["cpumilli"], "cpu_milli", MAX_CORES * 1000, 1000) // 1000
    gpus = text.whole(cells["gpu"], "gpu", _MOST_NODE_GPUS)
    host = Host(cells["sn"], cores, _mem_bytes(cells), gpus, cells.get("model", "").upper())
    text.once(seen, host.name)
    return host


def _pod(cells: Cells, seen: set[object]) -> Job:
    if cells["scheduledtime"].lower() in _NO_VALUE:
        raise Unusable("the pod never started")
    created, started, deleted = (
        text.whole(cells[text.key(name)], name, MAX_MOMENT_S)
        for name in ("creation_time", "scheduled_time", "deletion_time")
    )
    if deleted <= started:
        raise Unusable("the pod has no run time")
    cpu_milli = text.whole(cells["cpumilli"], "cpu_milli", MAX_CORES * 1000)
    gpus = text.whole(cells["numgpu"], "num_gpu", MAX_GPUS)
    gpu_milli = text.whole(cells["gpumilli"], "gpu_milli", 1000, 1) if gpus == 1 else 1000
    models = (model.strip() for model in cells.get("gpuspec", "").split("|"))
    job = Job(
        "",
        created,
        deleted - started,
        max(cpu_milli, _LEAST_CPU_MILLI) / 1000,
        mem_bytes=_mem_bytes(cells),
        gpus=gpus,
        gpu_part=gpu_milli / 1000,
        gpu_models=frozenset(model.upper() for model in models if gpus and model.lower() not in _NO_VALUE),
    )
    if name := cells.get("name"):
        text.once(seen, (name, created))
    return job
