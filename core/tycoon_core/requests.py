"""The request language: which hosts would do for a job, and how long it would take on them.

A request is a tree, and stands for a short list of alternatives. A refusal names the place in the tree.
"""

import itertools
import math
import re
from typing import NamedTuple

import msgspec

from tycoon_core.errors import InvalidInput
from tycoon_core.selectors import LABEL_WORD, MAX_LABEL_CHARS, parse_selector, parse_spread
from tycoon_core.units import format_duration

MAX_DEPTH = 8
MAX_BRANCHES = 64
"""Of one node, and of the alternatives, and their parts, that a request comes to."""
MAX_PARTS = 16
MAX_NODES = 1024
RANGES = {
    "hosts": (1, MAX_NODES),
    "time_s": (0.1, 10 * 365 * 86400),
    "cpus": (0.1, 4096),
    "mem_bytes": (1, 1 << 50),
    "gpus": (0, 256),
}
_WHOLE = ("hosts", "mem_bytes", "gpus")


class Node(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """So many `hosts` that meet `require`; or any `one_of` other nodes; or `all_of` them at once.

    What a node sets holds for those beneath it, and selectors add up. `time_s` is the estimated run time.
    With `same`, the hosts share a value of that label; with `spread`, at most one (or `LABEL=N`) does.
    """

    hosts: int | None = None
    require: str = ""
    time_s: float | None = None
    same: str = ""
    spread: str = ""
    cpus: float | None = None
    mem_bytes: int | None = None
    gpus: int | None = None
    one_of: "list[Node] | None" = None
    all_of: "list[Node] | None" = None


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    hosts: int
    require: str = ""
    spread: str = ""
    is_bound: bool = False
    """By its alternative's `same`."""


class Alternative(msgspec.Struct, frozen=True, omit_defaults=True):
    """One way to run the job: a rank of this size on each host of each part."""

    parts: tuple[Part, ...]
    time_s: float
    cpus: float
    mem_bytes: int | None
    gpus: int
    same: str = ""

    @property
    def nodes(self) -> int:
        return sum(part.hosts for part in self.parts)

    def __str__(self) -> str:
        cards = f" with {self.gpus} GPU{'s' * (self.gpus > 1)}" * bool(self.gpus)
        return f"{format_duration(self.time_s)}{cards} on {' and '.join(map(self._words, self.parts))}"

    def _words(self, part: Part) -> str:
        notes = [
            part.require,
            f"in one {self.same}" * part.is_bound,
            part.spread and f"spread by {part.spread}",
        ]
        note = "; ".join(filter(None, notes))
        return f"{part.hosts} host{'s' * (part.hosts > 1)}" + f" ({note})" * bool(note)


class _Draft(NamedTuple):
    way: Alternative
    same_at: str
    """The place of the node that set `same`."""


def fault(place: str, problem: str, hint: str = "") -> InvalidInput:
    return InvalidInput(f"At {place}: {problem}", hint, code="bad_request")


def _counted_combination(place: str) -> InvalidInput:
    return fault(place, "all_of cannot take a number of hosts or a spread.", "Give each part its own.")


def check_depth(place: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise fault(place, f"a request is nested at most {MAX_DEPTH} deep.")


def alternatives(request: Node, job: Node) -> list[Alternative]:
    """`job` has the job's own settings, which hold where the request gives none."""
    ways = list(dict.fromkeys(draft.way for draft in _expand(request, job, "request", "", 1)))
    if sum(len(way.parts) for way in ways) > MAX_BRANCHES:
        raise fault("request", f"its alternatives have more than {MAX_BRANCHES} parts between them.")
    return ways


def _expand(node: Node, above: Node, place: str, same_at: str, depth: int) -> list[_Draft]:
    check_depth(place, depth)
    _check(node, place)
    if node.same and same_at:
        raise fault(place, f"same is set already, at {same_at}.")
    own = {
        key: value for key in (*RANGES, "same", "spread") if (value := getattr(node, key)) not in (None, "")
    }
    require = ",".join(filter(None, (above.require, node.require.strip())))
    here = msgspec.structs.replace(above, **own, require=require)
    same_at = place if node.same else same_at
    if (branches := node.one_of or node.all_of) is None:
        return [_Draft(_leaf(here, place), same_at)]
    key, found = "one_of" if node.one_of else "all_of", list[list[_Draft]]()
    if node.all_of:
        here = msgspec.structs.replace(here, hosts=1, spread="")
    for at, branch in enumerate(branches):
        found.append(_expand(branch, here, f"{place}.{key}[{at}]", same_at, depth + 1))
        if (sum if node.one_of else math.prod)(map(len, found)) > MAX_BRANCHES:
            raise fault(place, f"this comes to more than {MAX_BRANCHES} alternatives.")
    if node.one_of:
        return list(itertools.chain(*found))
    if above.spread or (above.hosts or 1) > 1:
        raise _counted_combination(place)
    return [_combine(drafts, place) for drafts in itertools.product(*found)]


def _check(node: Node, place: str) -> None:
    for key, (low, high) in RANGES.items():
        value, kind = getattr(node, key), int if key in _WHOLE else int | float
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high
        ):
            whole = "a whole number " * (key in _WHOLE)
            raise fault(f"{place}.{key}", f"it must be {whole}from {low:,} to {high:,}, not {value!r:.40}.")
    for key, parse in (("require", parse_selector), ("spread", parse_spread)):
        try:
            if text := getattr(node, key):
                parse(text)
        except InvalidInput as error:
            raise fault(f"{place}.{key}", error.detail, error.hint) from None
    if node.same and not (len(node.same) <= MAX_LABEL_CHARS and re.fullmatch(LABEL_WORD, node.same)):
        raise fault(f"{place}.same", "it is a label's name alone, such as rack.")
    if node.one_of is not None and node.all_of is not None:
        raise fault(place, "there is both one_of and all_of.", "Put one inside the other.")
    if node.all_of and (node.hosts or node.spread):
        raise _counted_combination(place)
    for key, branches in (("one_of", node.one_of), ("all_of", node.all_of)):
        if branches is not None and not 1 <= len(branches) <= MAX_BRANCHES:
            raise fault(
                f"{place}.{key}", f"it must list 1 to {MAX_BRANCHES} requests, not {len(branches):,}."
            )


def _leaf(node: Node, place: str) -> Alternative:
    if node.time_s is None:
        raise fault(place, "there is no run time.", "Give it a time, or give the job one with --time.")
    try:
        parse_selector(node.require)
    except InvalidInput as error:  # Each was sound alone, but together they pass a limit.
        raise fault(place, error.detail, error.hint) from None
    same = node.same.lower()
    part = Part(node.hosts or 1, node.require, node.spread.strip(), bool(same))
    return Alternative((part,), node.time_s, node.cpus or 1, node.mem_bytes, node.gpus or 0, same)


def _combine(drafts: tuple[_Draft, ...], place: str) -> _Draft:
    """The ranks end together, so the slowest part sets the time."""
    ways, same_ats = [draft.way for draft in drafts], {draft.same_at for draft in drafts} - {""}
    if len({(way.cpus, way.mem_bytes, way.gpus) for way in ways}) > 1:
        raise fault(place, "the parts differ in cpus, mem or gpus, and a job's ranks are all of one size.")
    if len(same_ats) > 1:
        raise fault(place, "more than one part sets same.", "To keep them all together, set it here instead.")
    way = msgspec.structs.replace(
        ways[0],
        parts=tuple(part for way in ways for part in way.parts),
        time_s=max(way.time_s for way in ways),
        same=max(way.same for way in ways),
    )
    if len(way.parts) > MAX_PARTS or way.nodes > MAX_NODES:
        raise fault(place, f"a combination has at most {MAX_PARTS} parts and {MAX_NODES:,} hosts.")
    return _Draft(way, max(same_ats, default=""))
