"""What one try of anything yields."""

import time
from typing import NamedTuple


class Timing(NamedTuple):
    """`silent_s` is the longest that a person saw nothing happen, and None for what only programs call."""

    seconds: float
    silent_s: float | None = None


def timed(call, *arguments, **options):
    began = time.perf_counter()
    call(*arguments, **options)
    return Timing(time.perf_counter() - began)
