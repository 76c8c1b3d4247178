"""Finds a script's #SBATCH options, as sbatch does. What they mean is in `tycoon.sbatch`."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from tycoon_core.errors import InvalidInput

MAX_DIRECTIVES = 1000
_MAX_LINE_CHARS = 100_000
_LOOKS_LIKE_ONE = re.compile(r"\s*#(sbatch)(?=[\s-]|$)", re.IGNORECASE)
_SHORT = dict(
    re.findall(
        r"(\w)=(\S+)",
        """a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir
        e=error F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses m=distribution M=clusters
        n=ntasks N=nodes o=output O=overcommit p=partition q=qos Q=quiet s=oversubscribe S=core-spec t=time
        v=verbose w=nodelist W=wait x=exclude""",
    )
)
_WITHOUT_VALUE = (
    *("contiguous", "exclusive", "get-user-env", "hold", "ignore-pbs", "nice", "no-kill", "no-requeue"),
    *("overcommit", "oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job"),
    *("test-only", "use-min-nodes", "verbose", "wait"),
)
"""Some of these take one after `=`."""


class Directive(NamedTuple):
    line: int
    name: str
    value: str

    def __str__(self) -> str:
        return f"--{self.name[:40]}{'=' * bool(self.value)}{self.value[:80]}"

    def fault(self, problem: str, hint: str = "") -> InvalidInput:
        return _fault(self.line, f"{self}: {problem}", hint)


def _fault(line: int, problem: str, hint: str = "") -> InvalidInput:
    return InvalidInput(f"Line {line}, #SBATCH {problem}", hint, code="bad_directive")


def read_directives(script: bytes) -> tuple[list[Directive], list[str]]:
    """In order, and a note on each line that looks like one but that sbatch would pass over."""
    found: list[Directive] = []
    notes: list[str] = []
    in_header = True
    for number, line in enumerate(script.decode(errors="surrogateescape").split("\n"), 1):
        in_header &= line.lstrip()[:1] in ("", "#")
        if not (start := _LOOKS_LIKE_ONE.match(line)):
            continue
        if not in_header:
            notes.append(
                f"Line {number} is not applied: as in Slurm, #SBATCH counts only above the first command."
            )
        elif start[0] != "#SBATCH":
            notes.append(
                f"Line {number} is not applied: as in Slurm, a line must begin with exactly #SBATCH."
            )
        else:
            found += _options(number, line[start.end() :])
        if len(found) + len(notes) > MAX_DIRECTIVES:
            raise _fault(number, f"is over the limit of {MAX_DIRECTIVES:,} directives.")
    return found, notes


def _options(number: int, text: str) -> Iterator[Directive]:
    if len(text) > _MAX_LINE_CHARS:
        raise _fault(number, f"is over {_MAX_LINE_CHARS:,} characters long.")
    try:
        words = shlex.split(text.replace("\N{NO-BREAK SPACE}", " "), comments=True)[::-1]
    except ValueError as error:
        raise _fault(number, f"cannot be read: {str(error).lower()}.") from None
    while words:
        word = words.pop()
        if word.startswith("--") and word[2:3].isalpha():
            name, has_value, value = word[2:].partition("=")
            name = name.lower().replace("_", "-")
        elif word.startswith("-") and word[1:2] in _SHORT:
            name, has_value, value = _SHORT[word[1]], word[2:], word[2:]
        else:
            hint = "Write --name=value or --name value, with plain hyphens, and # before a comment."
            raise _fault(number, f"has {word[:40]!r}, which is not an option.", hint)
        if not has_value and name not in _WITHOUT_VALUE and words and not words[-1].startswith("--"):
            value = words.pop()
        directive = Directive(number, name, value)
        if value.startswith("="):
            raise directive.fault("its value begins with =.", f"Write --{name}=VALUE, without spaces.")
        yield directive


def needs_value(name: str) -> bool:
    return name not in _WITHOUT_VALUE
