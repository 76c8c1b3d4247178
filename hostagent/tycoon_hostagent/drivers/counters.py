"""Reads the kernel's files of named numbers, in /proc and in cgroups. What is missing or gone counts as 0."""

import re
from collections import Counter

from tycoon_hostagent import procfs

_LINE = re.compile(rb"^(\w+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def read_counters(path: str) -> Counter[bytes]:
    """Sizes are in bytes."""
    lines = _LINE.findall(procfs.read(path))
    return Counter({name: int(number) * (1024 if unit else 1) for name, number, unit in lines})
