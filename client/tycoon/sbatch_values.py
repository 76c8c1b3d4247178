"""Slurm's ways to write times, sizes, lists of nodes, features and GPUs."""

import itertools
import math
import re
from typing import NamedTuple

from tycoon_core.dependencies import parse_dependencies
from tycoon_core.errors import InvalidInput
from tycoon_core.ranges import parse_array
from tycoon_core.selectors import FEATURE, parse_selector
from tycoon_core.units import parse_size

_TIME = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_GPUS = re.compile(r"(?:([^:]+):)?([0-9]{1,6})|([^:]+)")
_MAX_NODES_NAMED = 400


class Cards(NamedTuple):
    number: int
    model: str = ""


def whole(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not int(text):
        raise InvalidInput("that is not a whole number above 0.")
    return int(text)


def fewest_nodes(text: str) -> int:
    least, _, most = text.partition("-")
    if whole(most or least) < whole(least):
        raise InvalidInput("that range runs backwards.")
    return whole(least)


def time_s(text: str) -> float | None:
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise InvalidInput(
            "that is not one of Slurm's times.", "They are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."
        )
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(map(math.prod, zip(parts, units, strict=False))) or None


def size_bytes(text: str) -> int:
    if not (size := parse_size(text + "M" * text[-1].isdigit())):
        raise InvalidInput("Tycoon cannot hold all of a node's memory, whichever it is.", "Name a size.")
    return size


def array(text: str) -> str:
    parse_array(text)
    return text


def dependencies(text: str) -> list[str]:
    kinds = {piece.partition(":")[0].lower() for piece in text.split(",") if not piece.isdigit()}
    if "?" in text or not kinds <= {"afterok", "afterany", "afternotok"}:
        raise InvalidInput("Tycoon has only afterok, afterany and afternotok, joined by commas.")
    pieces = [f"afterany:{piece}" if piece.isdigit() else piece for piece in text.split(",")]
    parse_dependencies(pieces)
    return pieces


def cards(text: str) -> Cards:
    if not (match := _GPUS.fullmatch(text)):
        raise InvalidInput("that is not N or TYPE:N.")
    return Cards(int(match[2] or 1), match[1] or match[3] or "")


def generic_cards(text: str) -> Cards:
    name, _, rest = text.removeprefix("gres/").removeprefix("gres:").partition(":")
    if name.lower() not in ("gpu", "none") or "," in rest:
        raise InvalidInput("the only such resource here is one kind of gpu.")
    return cards(rest) if rest else Cards(int(name.lower() == "gpu"))


def features(text: str) -> str:
    """A selector for `a&b`, `a|b`, or `(a|b)&c`."""
    groups = re.split("[&,]", text)
    if re.search(r"[\[\]*]", text) or any(
        "|" in each and len(groups) > 1 and each[0] != "(" for each in groups
    ):
        raise InvalidInput("Tycoon takes features joined by &, and alternatives as (a|b)&c.")
    selector = ",".join(f"{FEATURE} in ({each.strip('()').replace('|', ',')})" for each in groups)
    parse_selector(selector)
    return selector


def node_names(text: str) -> list[str]:
    """With ranges such as `gpu[01-04,7]` written out."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\]|\[)+", text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        names += map("".join, itertools.islice(itertools.product(*choices), _MAX_NODES_NAMED + 1))
        if len(names) > _MAX_NODES_NAMED:
            raise InvalidInput(f"that names over {_MAX_NODES_NAMED} nodes.", "Label them, and use --require.")
    parse_selector(f"host in ({','.join(names)})")
    return names


def _numbers(text: str) -> list[str]:
    width = len(re.split("[-,]", text)[0])
    return [f"{number:0{width}}" for number in itertools.islice(parse_array(text), _MAX_NODES_NAMED + 1)]
