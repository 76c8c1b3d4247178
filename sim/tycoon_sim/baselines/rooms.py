"""What is free on a host. Memory and cards are never given twice, nor cores where they are held."""

from dataclasses import dataclass, field, replace

from tycoon_sim.model import Host, Job
from tycoon_sim.workload import fits

ROUNDING = 1e-6


@dataclass(slots=True)
class Room:
    host: Host
    holds_cores: bool
    cores: float
    """Below zero where jobs want more than there is, and share it."""
    mem_bytes: int
    cards: int
    shared: dict[int, float] = field(default_factory=dict)
    """What is left of each card that is held in parts, by the job that first took it."""

    def copy(self) -> "Room":
        return replace(self, shared=dict(self.shared))

    def admits(self, job: Job) -> bool:
        return (
            job.mem_bytes <= self.mem_bytes
            and (job.cpus <= self.cores + ROUNDING or not self.holds_cores)
            and (job.gpus <= self.cards or self.tightest_card(job) is not None)
            and fits(job, self.host)
        )

    def tightest_card(self, job: Job) -> int | None:
        """The fullest shared card that has room for this job's part."""
        if job.gpu_part == 1:
            return None
        roomy = [card for card, left in self.shared.items() if job.gpu_part <= left + ROUNDING]
        return min(roomy, key=self.shared.__getitem__) if roomy else None

    def waste(self, job: Job) -> tuple[float, ...]:
        """Lower is better: first where the job runs at full speed, then where it leaves the least unused."""
        crowding = max(0.0, job.cpus - self.cores - ROUNDING) / self.host.cores
        card = self.tightest_card(job)
        return crowding, 1 if card is None else self.shared[card], self.cards, self.mem_bytes

    def take(self, job: Job, card: int) -> None:
        """`card` names the shared card, which is begun if it is new. Other jobs ignore it."""
        self.cores -= job.cpus
        self.mem_bytes -= job.mem_bytes
        if card not in self.shared:
            self.cards -= job.gpus
        if job.gpu_part < 1:
            self.shared[card] = self.shared.get(card, 1) - job.gpu_part

    def release(self, job: Job, card: int) -> None:
        self.cores += job.cpus
        self.mem_bytes += job.mem_bytes
        if job.gpu_part < 1:
            self.shared[card] += job.gpu_part
            if self.shared[card] < 1 - ROUNDING:
                return
            del self.shared[card]
        self.cards += job.gpus
