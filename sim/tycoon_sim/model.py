"""What every policy is given and what it returns. All of them run the same jobs by the same rule of speed."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tycoon_core.market import Urgency

WORTH: Mapping[Urgency, int] = {"low": 1, "normal": 4, "high": 16, "critical": 64}
"""What a second of delay costs at each urgency."""


class Host(NamedTuple):
    name: str
    cores: int
    mem_bytes: int
    gpus: int = 0
    gpu_model: str = ""


class Job(NamedTuple):
    """A job runs on one host, and takes `run_s` at full speed. No policy may look at that.

    `limit_s` is the time that its user stated, never less than `run_s`. Memory and whole cards are held from
    start to end. With a `gpu_part` below 1 it needs that part of one card's memory and time. `gpu_models`
    is empty if any will do. `urgency` is the truth, and `claim` what its user says, if that differs.
    """

    user: str
    submit_s: float
    run_s: float
    cpus: float
    limit_s: float | None = None
    mem_bytes: int = 0
    gpus: int = 0
    gpu_part: float = 1.0
    gpu_models: frozenset[str] = frozenset()
    urgency: Urgency = "normal"
    claim: Urgency | None = None

    def speed(self, cores: float, card_share: float = 1.0) -> float:
        """The part of full speed that this many cores, and this part of its card's time, give."""
        return min(1.0, cores / self.cpus, card_share / self.gpu_part)


class Workload(NamedTuple):
    """`jobs` are in order of submission, from 0 s, and each fits some host. A user weighs 1 unless listed."""

    hosts: Sequence[Host]
    jobs: Sequence[Job]
    weights: Mapping[str, float] = {}


class Outcome(NamedTuple):
    start_s: float
    end_s: float
    spent: float = 0.0


Policy = Callable[[Workload, Callable[[int], None]], list[Outcome]]
"""Runs every job to its end, and gives the outcomes in the jobs' order. It reports how many have ended."""
