"""The solver's own process: a problem on each line of its input, and a plan on each line of its output."""

import os
import sys
import time

import msgspec

from tycoon_broker.solver.problem import Problem
from tycoon_broker.solver.solving import solve

_NICENESS = 5
"""So that the broker and the agent, which share its machine, come first."""

os.nice(_NICENESS)
for line in sys.stdin.buffer:
    plan = solve(msgspec.json.decode(line, type=Problem), time.monotonic)
    sys.stdout.buffer.write(msgspec.json.encode(plan) + b"\n")
    sys.stdout.buffer.flush()
