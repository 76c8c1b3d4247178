"""The patterns of gitignore(5), for a walk that never enters a folder that is left out.

So a pattern is matched against a path alone, never its parents, which is what makes `!` work as in git.
"""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

_CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z"}


class Rule(NamedTuple):
    """`steps` has a pattern for each part of a path below `depth`, or `**` for any number of parts."""

    depth: int
    steps: list[str]
    only_folders: bool
    takes_back: bool

    def matches(self, parts: Sequence[str], is_folder: bool) -> bool:
        if (self.only_folders and not is_folder) or not fnmatchcase(parts[-1], self.steps[-1]):
            return False
        reached = [self.depth]
        for step in self.steps:
            if step == "**":
                reached = list(range(min(reached, default=len(parts)), len(parts)))
            else:
                reached = [at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], step)]
        return len(parts) in reached


def parse(text: str, depth: int) -> Iterator[Rule]:
    """`depth` counts the parts in the path of the folder that the rules hold for."""
    for line in text.removeprefix("\ufeff").replace("\r\n", "\n").split("\n"):
        pattern = line.rstrip(" ")
        pattern += " " * (pattern.endswith("\\") and pattern != line)
        body = pattern.removeprefix("!").removesuffix("/")
        if not body or pattern.startswith("#"):
            continue
        steps = [_for_fnmatch(step) for step in body.removeprefix("/").split("/")]
        steps = ["**"] * ("/" not in body) + steps + ["*"] * (steps[-1] == "**")
        yield Rule(depth, steps, pattern.endswith("/"), pattern.startswith("!"))


def is_ignored(rules: Sequence[Rule], parts: Sequence[str], is_folder: bool) -> bool:
    """The last rule that matches decides."""
    return next((not rule.takes_back for rule in reversed(rules) if rule.matches(parts, is_folder)), False)


def _for_fnmatch(step: str) -> str:
    step = re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), step.replace("[^", "[!"))
    return re.sub(r"\\(.)", lambda found: f"[{found[1]}]" if found[1] in "*?[" else found[1], step)
