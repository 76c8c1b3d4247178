"""A parser as a function of bytes, with samples of what it takes. It may return or refuse, and no more."""

import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tycoon_core.errors import TycoonError

ROOT = Path(__file__).parents[2]
NOW = 1_800_000_000


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    samples: list[bytes]
    is_msgpack: bool

    def __call__(self, data):
        try:
            self.parse(data)
        except TycoonError as refusal:
            if refusal.code == "internal":
                raise


TARGETS: dict[str, Target] = {}


def target(*samples, is_msgpack=False):
    def register(parse):
        encoded = [sample.encode() if isinstance(sample, str) else sample for sample in samples]
        TARGETS[parse.__name__] = Target(parse, encoded, is_msgpack)

    return register


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="tycoon-fuzz-")


def saved(data, name="input"):
    (path := Path(_folder().name, name)).write_bytes(data)
    return path


def typed(data):
    """As a word of a command line arrives."""
    return os.fsdecode(data)
