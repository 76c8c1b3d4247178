"""Reads a job trace in whichever format its content shows."""

from os import PathLike
from pathlib import Path

from tycoon_core.errors import InvalidInput
from tycoon_sim.traces import alibaba, sacct, swf, text
from tycoon_sim.traces.generated import generate
from tycoon_sim.traces.trace import Pool, Skipped, Trace

__all__ = ["Pool", "Skipped", "Trace", "generate", "read"]


def read(
    path: str | PathLike[str], nodes: str | PathLike[str] | None = None, pool: Pool | None = None
) -> Trace:
    """`nodes` goes with a list of pods, and `pool` with the other formats."""
    path, pool = Path(path), (pool or Pool()).checked()
    lines = text.read_lines(path)
    if pods := text.find_table(path.name, lines, alibaba.POD_COLUMNS):
        if pool != Pool():
            raise InvalidInput(
                "--cores, --mem and --gpus do not apply to a trace with a list of nodes.", "Use --hosts."
            )
        return alibaba.read(path, pods, None if nodes is None else Path(nodes))
    if nodes is not None:
        raise InvalidInput(f"{path} is not a list of pods, so it takes no second file.")
    if table := text.find_table(path.name, lines, sacct.COLUMNS):
        return sacct.read(table, pool)
    if swf.recognises(lines):
        return swf.read(path.name, lines, pool)
    raise InvalidInput(
        f"{path} has no header of sacct --parsable2 or of Alibaba's list of pods, and no row of 18 numbers "
        "as in the Standard Workload Format.",
        f"From Slurm, export a trace with: {sacct.COMMAND}",
        code="bad_trace",
    )
