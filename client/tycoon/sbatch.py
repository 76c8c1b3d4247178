"""What a Slurm script asks for, as options of `submit`. Each directive is honoured, noted or refused."""

import difflib
import math
import os
import re
import socket
import warnings
from collections.abc import Callable
from typing import Any, cast

from tycoon import sbatch_values as values
from tycoon.sbatch_lines import Directive, needs_value, read_directives
from tycoon.sbatch_values import Cards
from tycoon.submission import Options, make_needs
from tycoon_core.errors import InvalidInput
from tycoon_core.file_patterns import check_pattern
from tycoon_core.ranges import parse_array

_HONOURED: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("job-name", "chdir", "export", "open-mode"), str),
    **dict.fromkeys(("output", "error"), check_pattern),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "mincpus"), values.whole),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), values.size_bytes),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), values.cards),
    **dict.fromkeys(("constraint", "prefer"), values.features),
    **dict.fromkeys(("nodelist", "exclude"), values.node_names),
    **dict.fromkeys(("parsable", "quiet", "no-requeue", "oversubscribe"), str),  # So it is anyway.
    "gres": values.generic_cards,
    "nodes": values.fewest_nodes,
    "time": values.time_s,
    "array": values.array,
    "dependency": values.dependencies,
}
_ALIASES = {"tasks": "ntasks", "tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
_NOTED = {
    name: advice
    for names, advice in {
        "partition reservation clusters cluster-constraint": "Choose hosts with --require.",
        "account wckey": "Choose a team with --team.",
        "qos nice priority": "Use --urgency.",
        "mail-type mail-user": "Tycoon sends no mail; see `tycoon wait`.",
        "exclusive": "Ask for all of a host's cores and memory.",
        "requeue": "Use --retries or --preemptible.",
        "deadline": "Tycoon's own --deadline bids to meet one.",
        "signal": "A job gets SIGTERM at its time limit, and SIGKILL 5 s later.",
        "acctg-freq comment contiguous core-spec cores-per-socket cpu-freq delay-boot distribution "
        "extra-node-info get-user-env gpu-bind gpu-freq gres-flags hint ignore-pbs kill-on-invalid-dep "
        "mem-bind network no-kill ntasks-per-core ntasks-per-socket overcommit profile propagate reboot "
        "sockets-per-node spread-job switches thread-spec threads-per-core time-min tmp use-min-nodes "
        "verbose wait-all-nodes": "",
    }.items()
    for name in names.split()
}
_REFUSED = (
    *("bb", "bbf", "begin", "container", "export-file", "gid", "gpus-per-socket", "hold", "input"),
    *("licenses", "nodefile", "ntasks-per-gpu", "test-only", "uid", "wait", "wrap"),
)
"""Without these the job would run when, where or as it should not."""
_WITHOUT = "Remove it, or pass over all directives with --no-sbatch."
_SHELLS = re.compile(rb"#!.*[/ ](ba|da|k|z|)sh\b")
_SRUN_OF_ALL_TASKS = re.compile(rb"^[ \t]*srun (?!.*(-n|--ntasks))", re.MULTILINE)


def apply(script: bytes, given: Options) -> tuple[bytes, Options, bool]:
    """The script to run, the options with those that it asks for, and whether it was written for Slurm."""
    slurm, options = _Script(script), given
    if slurm.is_for_slurm:
        merged = slurm.options | {name: value for name, value in given.items() if value is not None}
        needs = make_needs(cast(Options, merged))
        also = slurm.options["require"] if given.get("require") else []
        merged["require"] = [part for part in (needs.require, *also) if part]
        cpus = math.ceil(needs.cpus)
        named = {
            "SLURM_SUBMIT_DIR": os.path.abspath("."),
            "SLURM_SUBMIT_HOST": socket.gethostname(),
            "SLURM_CPUS_ON_NODE": cpus,
            "SLURM_JOB_CPUS_PER_NODE": cpus,
            "SLURM_CPUS_PER_TASK": max(1, cpus // slurm.tasks),
            "TYCOON_TASKS_PER_NODE": slurm.tasks,
            **_array_variables(needs.array),
        }
        env = {name: str(value) for name, value in named.items()}
        merged["env"] = {**env, **slurm.options["env"], **(given.get("env") or {})}
        script, options = slurm.runnable(needs.nodes), cast(Options, merged)
    for note in slurm.notes:
        warnings.warn(note, stacklevel=2)
    return script, options, slurm.is_for_slurm


def _full_name(name: str) -> str:
    """As in sbatch, a name may be cut short as long as it is the start of only one."""
    longer = [each for each in (*_HONOURED, *_NOTED, *_REFUSED) if each.startswith(name)]
    return _ALIASES.get(name) or (longer[0] if len(longer) == 1 else name)


def _array_variables(array: str | None) -> dict[str, int]:
    if array is None:
        return {}
    tasks = parse_array(array)
    step = tasks[1] - tasks[0] if len(tasks) > 1 and "," not in array else 1
    named = {"COUNT": len(tasks), "MIN": tasks.lowest, "MAX": tasks.highest, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": value for name, value in named.items()}


class _Script:
    """`options` are for `submit`, and `notes` name what is not applied."""

    def __init__(self, script: bytes) -> None:
        self._script = script
        directives, self.notes = read_directives(script)
        self._given: dict[str, Directive] = {}
        self._values: dict[str, Any] = {}
        for directive in directives:
            self._take(directive._replace(name=_full_name(directive.name)))
        self.is_for_slurm = bool(directives) or b"SLURM_" in script
        self._nodes = self._values.get("nodes", len(self._values.get("nodelist", "x")))
        self.tasks = self._count_per_node()
        self.options = {name: value for name, value in self._options().items() if value is not None}

    def _take(self, directive: Directive) -> None:
        name = directive.name
        if name in _NOTED:
            self.notes.append(
                f"Line {directive.line}, #SBATCH {directive}, is not applied. {_NOTED[name]}".strip()
            )
        elif name in _REFUSED:
            raise directive.fault("Tycoon cannot honour that.", _WITHOUT)
        elif name not in _HONOURED:
            near = difflib.get_close_matches(name, [*_HONOURED, *_NOTED], 1)
            raise directive.fault("Tycoon knows no such option.", f"Is it --{near[0]}?" if near else _WITHOUT)
        elif needs_value(name) and not directive.value:
            raise directive.fault("its value is missing.")
        else:
            try:
                self._given[name], self._values[name] = directive, _HONOURED[name](directive.value)
            except InvalidInput as error:
                raise directive.fault(error.detail, error.hint) from None

    def _one_of(self, *names: str) -> str | None:
        found = [name for name in self._given if name in names]
        if len(found) > 1:
            raise self._given[found[1]].fault(f"it cannot go with --{found[0]}.")
        return next(iter(found), None)

    def _per_node(self, name: str, total: int) -> int:
        if total % self._nodes:
            raise self._given[name].fault(f"that cannot be divided evenly among {self._nodes} nodes.")
        return int(total // self._nodes)

    def _count_per_node(self) -> int:
        total, each = self._values.get("ntasks"), self._values.get("ntasks-per-node")
        if total and each and "nodes" not in self._values:
            self._nodes = -(-total // each)
        return self._per_node("ntasks", total) if total else each or 1

    def _cards(self) -> Cards:
        name = self._one_of("gres", "gpus", "gpus-per-node", "gpus-per-task")
        number, model = self._values.get(name or "", Cards(0))
        if name == "gpus":
            number = self._per_node(name, number)
        return Cards(number * self.tasks if name == "gpus-per-task" else number, model)

    def _options(self) -> dict[str, Any]:
        get, cards = self._values.get, self._cards()
        for name in self._given.keys() & {"cpus-per-gpu", "mem-per-gpu"} if not cards.number else ():
            raise self._given[name].fault("the script asks for no GPU.")
        self._one_of("cpus-per-task", "cpus-per-gpu")
        cpus = get("cpus-per-gpu", 0) * cards.number or get("cpus-per-task", 1) * self.tasks
        cpus = max(cpus, get("mincpus", 1))
        memory = self._one_of("mem", "mem-per-cpu", "mem-per-gpu")
        require = [
            get("constraint"),
            cards.model and f"gpu.model={cards.model}",
            get("nodelist") and f"host in ({','.join(self._values['nodelist'])})",
            get("exclude") and f"host notin ({','.join(self._values['exclude'])})",
        ]
        if get("open-mode", "append").lower() not in ("append", "truncate"):
            raise self._given["open-mode"].fault("that is neither append nor truncate.")
        return {
            "name": get("job-name"),
            "cwd": get("chdir"),
            "cpus": cpus,
            "mem": memory
            and get(memory, 0) * {"mem-per-cpu": cpus, "mem-per-gpu": cards.number}.get(memory, 1),
            "gpus": cards.number,
            "nodes": self._nodes,
            "time": get("time"),
            "array": get("array"),
            "after": get("dependency"),
            "require": list(filter(None, require)),
            "prefer": get("prefer"),
            "output": get("output"),
            "error": get("error"),
            "append": get("open-mode", "").lower() == "append",
            **self._exports(),
        }

    def _exports(self) -> dict[str, Any]:
        words = [word.partition("=") for word in self._values.get("export", "ALL").split(",")]
        named = {name: value if equals else os.environ.get(name) for name, equals, value in words}
        env = {
            name: value for name, value in named.items() if value is not None and name not in ("ALL", "NONE")
        }
        return {"inherit_env": "ALL" in map(str.upper, named), "env": env}

    def runnable(self, nodes: int) -> bytes:
        """The script, with SLURM_NTASKS for its shell alone. No line changes its number.

        Exported, that variable would make Lightning take the job for one that srun has started.
        """
        script, prelude = self._script, b""
        if nodes > 1:
            self.notes.append(
                f"The whole script runs on each of {nodes} hosts; SLURM_NODEID tells them apart."
            )
        is_shell = not script.startswith(b"#!") or bool(_SHELLS.match(script))
        if b"SLURM_NTASKS" in script and is_shell:
            prelude += b"SLURM_NTASKS=%d SLURM_NTASKS_PER_NODE=%d; " % (self.tasks * nodes, self.tasks)
        if self.tasks > 1 and is_shell and _SRUN_OF_ALL_TASKS.search(script):
            tasks = self._given.get("ntasks") or self._given["ntasks-per-node"]
            hint = "Ask for one task with --cpus-per-task, and let mpirun or torchrun start the processes."
            raise tasks.fault("Tycoon's srun starts one task on each node, not several.", hint)
        at = script.find(b"\n") + 1 if script.startswith(b"#!") else 0
        return script[:at] + prelude + script[at:] if at or not script.startswith(b"#!") else script
